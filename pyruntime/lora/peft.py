"""A LoRA folder saved by peft, as the lora_weights and lora_config of a request."""

import math
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from pyruntime.checkpoints.files import Settings, exists, read_json
from pyruntime.checkpoints.tensors import StoredTensor, map_tensors
from pyruntime.checks import MAX_REQUEST_BYTES
from pyruntime.dtypes import FLOAT32
from pyruntime.errors import InvalidArgument
from pyruntime.layers.lora_targets import LoraTarget
from pyruntime.lora.adapter import MAX_RANK
from pyruntime.models.stored_model import StoredModel

OPTIONS_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."

# peft turns each LoRA variant on with a flag, a list or a dictionary, and keeps adding variants.
# So any such option is refused, except these: they are followed here, or act only in training.
KNOWN_SWITCHES = {
    "alpha_pattern",
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "rank_pattern",
    "runtime_config",
    "target_modules",
    "use_rslora",
    "velora_config",
}
_MEANINGS = {"use_dora": " (DoRA)", "target_parameters": " (an adapter on experts or routers)"}
# The others (PiSSA, OLoRA, LoftQ...) also change the base model's weights.
PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def load_peft_folder(
    folder: str | os.PathLike[str], stored: StoredModel
) -> tuple[np.ndarray, np.ndarray]:
    """float32 lora_weights [1, rows, width], with the scale in B, and lora_config [1, rows, 3]."""
    if not isinstance(folder, str | os.PathLike):
        raise InvalidArgument(f"lora: expected a folder, got {type(folder).__name__}")
    folder = Path(folder).expanduser()
    try:
        if not exists(folder / OPTIONS_FILE):
            raise InvalidArgument(f"expected a folder with an {OPTIONS_FILE}")
        options = Settings(read_json(folder / OPTIONS_FILE), OPTIONS_FILE)
        _refuse_variants(options)
        if not exists(folder / WEIGHTS_FILE):
            raise InvalidArgument(
                f"{WEIGHTS_FILE} is missing (a .bin file is a pickle and is never read: "
                "save the adapter with safe_serialization=True)"
            )
        return _convert(map_tensors(folder / WEIGHTS_FILE), options, stored)
    except re.error as error:
        raise InvalidArgument(f"lora: {folder}: bad pattern {error.pattern!r}: {error}") from error
    except (InvalidArgument, OSError) as error:
        raise InvalidArgument(f"lora: {folder}: {error}") from None


def _refuse_variants(options: Settings) -> None:
    options.choice("peft_type", ["LORA"])
    for name, value in options.values.items():
        if value and isinstance(value, (bool, list, dict)) and name not in KNOWN_SWITCHES:
            raise InvalidArgument(f"the option {name}{_MEANINGS.get(name, '')} is not supported")
    start = str(options.get("init_lora_weights", True)).lower()
    if start not in PLAIN_INITIALISATIONS:
        raise InvalidArgument(
            f"init_lora_weights {start!r} changes the base model: convert the adapter to plain "
            "LoRA with peft's path_initial_model_for_weight_conversion"
        )


def _convert(
    tensors: dict[str, StoredTensor], options: Settings, stored: StoredModel
) -> tuple[np.ndarray, np.ndarray]:
    table, sources = [], []
    for module, targets in _adapted_modules(tensors, stored).items():
        for module_id, layer, target in targets:
            if _is_targeted(module, layer, options):
                rank, scale = _rank_and_scale(module, options)
                table.append((module_id, layer, rank))
                sources.append((*_matrices(tensors, module, rank, target), scale))
    if not table:
        raise InvalidArgument(f"{WEIGHTS_FILE} holds no matrices for any of target_modules")

    width = max(a.size + b.size for a, b, _ in sources)
    if (size := len(table) * width * FLOAT32.itemsize) > MAX_REQUEST_BYTES:
        raise InvalidArgument(f"expected at most {MAX_REQUEST_BYTES:,} bytes, got {size:,}")
    weights = np.zeros((1, len(table), width), FLOAT32)
    for row, (a, b, scale) in zip(weights[0], sources, strict=True):
        row[: a.size] = a.ravel()
        row[a.size : a.size + b.size] = b.ravel().astype(FLOAT32) * scale
    return weights, np.array([table], np.int32)


def _adapted_modules(
    tensors: dict[str, StoredTensor], stored: StoredModel
) -> dict[str, list[tuple[int, int, LoraTarget]]]:
    """For each module with matrices, its (module id, layer, target). A fused one has several."""
    architecture, known = stored.architecture, defaultdict(list)
    for layer, targets in enumerate(architecture.lora_targets):
        for module_id, target in targets.items():
            known[target.module].append((module_id, layer, target))
    modules = {}
    for name in sorted(tensors):
        inner = name.removeprefix(_PREFIX)
        module = re.sub(r"\.lora_[AB]\.weight$", "", inner)
        if inner != name and architecture.short_name(module) in known:
            modules[module] = known[architecture.short_name(module)]
        elif not (
            architecture.is_unused(inner) or _is_unchanged_table(inner, tensors[name], stored)
        ):
            raise InvalidArgument(
                f"{name} is not a LoRA matrix for the attention or MLP of this "
                f"{architecture.sizes.layers}-layer {architecture.model_type} model (trained "
                "biases, embeddings, output heads, experts and their routers are not supported)"
            )
    return dict(sorted(modules.items(), key=lambda item: (item[1][0][1], item[1][0][0])))


def _is_unchanged_table(name: str, tensor: StoredTensor, stored: StoredModel) -> bool:
    """With save_embedding_layers, peft stores the embedding and the head, trained or not."""
    architecture = stored.architecture
    declared, running = architecture.untied_model, architecture.model
    tables = {
        declared.embedding.table.parts[0].name: running.embedding.table.parts[0],
        declared.head.weight.parts[0].name: running.head.weight.parts[0],
    }
    part = tables.get(architecture.short_name(name))
    if part and not tensor.equals(stored.tensor(part), rounding=True):
        raise InvalidArgument(
            f"{tensor.name} differs from the model's own: an adapter that changes the embedding "
            "or the output head is not supported, so merge it into the model"
        )
    return part is not None


def _is_targeted(module: str, layer: int, options: Settings) -> bool:
    """As in peft, stored matrices count only where the options put an adapter."""
    targets = options.get("target_modules", "all-linear")
    if _is_named(module, options, "exclude_modules"):
        return False
    if targets == "all-linear":
        return True
    if not _is_named(module, options, "target_modules"):
        return False
    layers = options.get("layers_to_transform", [])
    if layers == [] or isinstance(targets, str) or module in targets:
        return True
    return layer in layers if isinstance(layers, list) else layer == layers


def _is_named(module: str, options: Settings, key: str) -> bool:
    names = options.get(key, [])
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    if not isinstance(names, list):
        options.refuse(key, "a pattern or a list of names")
    return any(f".{module}".endswith(f".{name}") for name in names)


def _rank_and_scale(module: str, options: Settings) -> tuple[int, float]:
    ranks, key = _source(module, options, "rank_pattern", "r")
    rank = ranks.count(key, most=MAX_RANK)
    alphas, key = _source(module, options, "alpha_pattern", "lora_alpha")
    alpha = alphas.number(key, above=-1e30)
    return rank, alpha / (math.sqrt(rank) if options.flag("use_rslora") else rank)


def _source(module: str, options: Settings, section: str, default: str) -> tuple[Settings, str]:
    """Where a module's value is: under the first pattern that its name ends with, if any."""
    patterns = options.section(section)
    for pattern in patterns:
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return Settings(patterns, f"{options.source}: {section}"), pattern
    return options, default


def _matrices(
    tensors: dict[str, StoredTensor], module: str, rank: int, target: LoraTarget
) -> tuple[np.ndarray, np.ndarray]:
    """A, and the target's rows of B. They lie so even where the module's weight is transposed."""
    a, b = (f"{_PREFIX}{module}.lora_{matrix}.weight" for matrix in "AB")
    for name, shape in (a, [rank, target.in_features]), (b, [target.module_height, rank]):
        found = list(tensors[name].shape) if name in tensors else "no such tensor"
        if found != shape:
            raise InvalidArgument(
                f"expected {name} of shape {shape} for this model and rank {rank}, got {found}"
            )
    rows = target.module_rows
    return tensors[a].view(), tensors[b].view()[rows.start : rows.stop]
