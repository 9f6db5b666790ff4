"""What a quantization_config says that tensors cannot, and the refusal of what is not read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, TypeAlias

from pyruntime.checkpoints.files import Settings
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.arguments import UNLIMITED

Kind: TypeAlias = Literal["fp8", "int4", "nvfp4", "mxfp4"]
Block: TypeAlias = tuple[int, int]  # the rows and columns that share a scale

PER_TENSOR: Block = (UNLIMITED, UNLIMITED)
PER_CHANNEL: Block = (1, UNLIMITED)
NVFP4_BLOCK: Block = (1, 16)
MXFP4_BLOCK: Block = (1, 32)
EVERY_LINEAR = "Linear"  # as a target
CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")


@dataclass(frozen=True)
class Scheme:
    """One way in which linear layers of a model are quantised."""

    kind: Kind
    block: Block
    symmetric: bool = True
    targets: tuple[str, ...] = (EVERY_LINEAR,)


@dataclass(frozen=True)
class Quantization:
    """Tensors decide each layer's format. `targets` and `ignored` count where there are none."""

    method: str  # a quant_method, "gptq_v2", or ON_LOAD
    schemes: tuple[Scheme, ...]
    ignored: tuple[str, ...] = ()
    by_gptqmodel: bool = False


ON_LOAD = "on load"
# The values of the `quantization` setting.
ON_LOAD_SCHEMES = {
    "fp8": Scheme("fp8", PER_CHANNEL),
    "int4": Scheme("int4", (1, 128), symmetric=False),
}


def refuse(source: str, what: str) -> NoReturn:
    raise InvalidArgument(
        f"{source}: {what} is not supported; use the 16-bit original, or a checkpoint that is "
        "quantised as FP8, W4A16, NVFP4, MXFP4, AWQ or GPTQ without act-order"
    )


def read_quantization(config: Settings) -> Quantization | None:
    """That of config.json; None if it quantises no weights."""
    key = next((key for key in CONFIG_KEYS if config.get(key)), None)
    if key is None:
        return None
    settings = _inner(config, key)
    implied = (method for flag, method in _IMPLIED_METHODS.items() if settings.get(flag))
    method = settings.get("quant_method", next(implied, None))
    if not isinstance(method, str):
        refuse(settings.source, "a format with no quant_method, such as MLX's,")
    if method.lower() not in _METHODS:
        refuse(settings.source, f"the quant_method {method:.40}")
    for transform in filter(settings.get, _TRANSFORM_KEYS):
        refuse(settings.source, f"a {transform} (rotated weights)")
    quantization = _METHODS[method.lower()](settings)
    meta = settings.get("meta")
    if isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")):
        quantization = replace(quantization, by_gptqmodel=True)
    return quantization if quantization.schemes else None


def quantization_on_load(setting: Any, stored: Quantization | None) -> Quantization:
    if not isinstance(setting, str) or setting not in ON_LOAD_SCHEMES:
        raise InvalidArgument(
            f"quantization: expected {' or '.join(ON_LOAD_SCHEMES)}, got {setting!r:.40}; "
            "a checkpoint that is already quantised needs no setting"
        )
    if stored:
        raise InvalidArgument(
            f"quantization: this checkpoint is already quantised ({stored.method}); "
            "leave the setting out, or use the 16-bit original"
        )
    return Quantization(ON_LOAD, (ON_LOAD_SCHEMES[setting],))


def _fp8(settings: Settings) -> Quantization:
    if (number_format := settings.get("fmt", "e4m3")) != "e4m3":
        refuse(settings.source, f"FP8 with the fmt {number_format!r:.40}")
    # GPTQModel's tensors have the usual names, but its weight_scale_inv divides.
    if semantics := settings.get("weight_scale_semantics"):
        refuse(settings.source, f"GPTQModel's FP8 (weight_scale_semantics {semantics!r:.40})")
    has_blocks = settings.get("weight_block_size") is not None
    block = _block(settings, "weight_block_size") if has_blocks else PER_TENSOR
    ignored = _names(settings, "modules_to_not_convert") + _names(settings, "ignored_layers")
    return Quantization("fp8", (Scheme("fp8", block),), ignored)


def _mxfp4(settings: Settings) -> Quantization:
    scheme = Scheme("mxfp4", MXFP4_BLOCK, targets=("experts",))
    return Quantization("mxfp4", (scheme,), _names(settings, "modules_to_not_convert"))


def _compressed_tensors(settings: Settings) -> Quantization:
    sparsity = settings.section("sparsity_config")
    if sparsity and sparsity.get("format") != "dense":  # which stores its zeros like any weight
        refuse(settings.source, "a sparsity_config")
    groups, schemes = _inner(settings, "config_groups"), []
    for name in groups.values:
        group = _inner(groups, name)
        if group.get("weights"):
            schemes.append(_compressed_scheme(_inner(group, "weights"), _names(group, "targets")))
            layout = group.get("format", settings.get("format"))
            if layout not in _COMPRESSED_FORMATS:
                refuse(group.source, f"the format {layout!r:.40}")
    return Quantization("compressed-tensors", tuple(schemes), _names(settings, "ignore"))


def _compressed_scheme(weights: Settings, targets: tuple[str, ...]) -> Scheme:
    bits, number = weights.count("num_bits", 8), weights.choice("type", ("int", "float"), "int")
    if (number, bits) not in (("float", 8), ("float", 4), ("int", 4)):
        refuse(weights.source, f"{'INT' if number == 'int' else 'FP'}{bits}")
    if weights.get("actorder") in (True, "group", "dynamic"):
        refuse(weights.source, "act-order (actorder)")
    symmetric = weights.flag("symmetric", True)
    if number == "int":
        by_group = weights.choice("strategy", ("group", "channel"), "group") == "group"
        return Scheme("int4", _group(weights) if by_group else PER_CHANNEL, symmetric, targets)
    if not symmetric:
        refuse(weights.source, f"asymmetric FP{bits}")
    if bits == 4:
        if (block := _group(weights)) not in (NVFP4_BLOCK, MXFP4_BLOCK):
            refuse(weights.source, f"FP4 with a group_size of {weights.get('group_size')}")
        return Scheme("nvfp4" if block == NVFP4_BLOCK else "mxfp4", block, targets=targets)
    strategy = weights.get("strategy", "tensor")
    if strategy == "block":
        return Scheme("fp8", _block(weights, "block_structure"), targets=targets)
    if strategy not in ("tensor", "channel"):
        refuse(weights.source, f"FP8 with the strategy {strategy!r:.40}")
    return Scheme("fp8", PER_TENSOR if strategy == "tensor" else PER_CHANNEL, targets=targets)


def _modelopt(settings: Settings) -> Quantization:
    if settings.get("quantization"):  # the form of hf_quant_config.json
        settings = _inner(settings, "quantization")
    by_target = {EVERY_LINEAR: settings}
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = _inner(settings, "quantized_layers")
        by_target = {name: _inner(layers, name) for name in layers.values}
    schemes = []
    for target, each in by_target.items():
        algorithm = each.get("quant_algo")
        if algorithm == "FP8":
            schemes.append(Scheme("fp8", PER_TENSOR, targets=(target,)))
        elif algorithm in ("NVFP4", "W4A16_NVFP4"):
            schemes.append(Scheme("nvfp4", NVFP4_BLOCK, targets=(target,)))
        elif algorithm is not None:  # there is none where only the cache is quantised
            refuse(each.source, f"the quant_algo {algorithm!r:.40}")
    ignored = _names(settings, "exclude_modules") + _names(settings, "ignore")
    return Quantization("modelopt", tuple(schemes), ignored)


def _awq(settings: Settings) -> Quantization:
    _require_four_bits(settings)
    version = str(settings.get("version", settings.get("format", "gemm"))).lower()
    if version != "gemm":
        refuse(settings.source, f"AWQ's version {version:.40}")
    scheme = Scheme("int4", _group(settings), symmetric=False)
    return Quantization("awq", (scheme,), _names(settings, "modules_to_not_convert"))


def _gptq(settings: Settings) -> Quantization:
    label = settings.get("checkpoint_format", settings.get("format", "gptq"))
    if label not in ("gptq", "gptq_v2"):
        refuse(settings.source, f"GPTQ's checkpoint_format {label!r:.40}")
    dynamic, schemes, ignored = _inner(settings, "dynamic"), [], []
    for rule in dynamic.values:  # "-:pattern" skips modules, and "+:pattern" overrides settings
        pattern = "re:" + re.sub(r"^[+-]:", "", rule)
        if rule.startswith("-:"):
            ignored.append(pattern)
        else:
            overridden = Settings({**settings.values, **dynamic.section(rule)}, dynamic.source)
            schemes.append(_gptq_scheme(overridden, pattern))
    return Quantization(label, (*schemes, _gptq_scheme(settings, EVERY_LINEAR)), tuple(ignored))


def _gptq_scheme(settings: Settings, target: str) -> Scheme:
    _require_four_bits(settings)
    block = _group(settings)
    # With one group, or with static ones, the order of quantising leaves no trace in the file.
    if settings.flag("desc_act") and block != PER_CHANNEL and not settings.flag("static_groups"):
        refuse(settings.source, "act-order (desc_act)")
    return Scheme("int4", block, settings.flag("sym", True), (target,))


_METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
}
# Keys by which older files, with no quant_method, are known.
_IMPLIED_METHODS = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
}
# Keys that ask for a transform of the activations, of which the tensors may show no trace.
_TRANSFORM_KEYS = ("transform_config", "rotation", "rotation_config", "spinquant_config")
_COMPRESSED_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)


def _require_four_bits(settings: Settings) -> None:
    if (bits := settings.count("bits", 4)) != 4:
        refuse(settings.source, f"INT{bits}")


def _group(settings: Settings) -> Block:
    if settings.get("group_size") == -1:
        return PER_CHANNEL
    return 1, settings.count("group_size", 128)


def _block(settings: Settings, key: str) -> Block:
    block = settings.get(key)
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(type(size) is int and size > 0 for size in block):
        settings.refuse(key, "the rows and columns of a block")
    return block[0], block[1]


def _names(settings: Settings, key: str) -> tuple[str, ...]:
    names = settings.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        settings.refuse(key, "a list of names")
    return tuple(names)


def _inner(settings: Settings, key: str) -> Settings:
    return Settings(settings.section(key), f"{settings.source}: {key}")
