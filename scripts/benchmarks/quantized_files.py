"""The 8B shape in quantised formats: their configurations, and files whose values mean nothing."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from pyruntime.dtypes import BFLOAT16, E4M3, FLOAT16, FLOAT32
from scripts.benchmarks.shapes import SHAPES

Tensors = dict[str, tuple[tuple[int, ...], Any]]  # the shape and dtype of each

_GROUP = 128


def _compressed(layout: str, **weights: Any) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


CONFIGS: dict[str, dict[str, Any] | None] = {
    "16-bit": None,
    "fp8": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]},
    "int4": _compressed("pack-quantized", num_bits=4, type="int", group_size=_GROUP),
    "awq": {"quant_method": "awq", "group_size": _GROUP},
    "gptq": {"quant_method": "gptq", "group_size": _GROUP},
}


def config_of(form: str, **changes: int) -> dict[str, Any]:
    return {**SHAPES["8B"], "quantization_config": CONFIGS[form], **changes}


def file_bytes(form: str) -> int:
    tensors = _tensors(form, config_of(form)).values()
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in tensors)


def write_checkpoint(folder: Path, form: str, **changes: int) -> None:
    config = config_of(form, **changes)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: np.zeros(*each) for name, each in _tensors(form, config).items()}
    save_file(tensors, folder / "model.safetensors")


def _tensors(form: str, config: dict[str, Any]) -> Tensors:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    linears = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (kv_width, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
    }
    table, norm = ((config["vocab_size"], hidden), BFLOAT16), ((hidden,), BFLOAT16)
    tensors: Tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    tensors["model.norm.weight"] = norm
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = norm
        for module, shape in linears.items():
            for word, tensor in _linear(form, *shape).items():
                tensors[f"model.layers.{layer}.{module}.{word}"] = tensor
    return tensors


def _linear(form: str, rows: int, columns: int) -> Tensors:
    groups = columns // _GROUP
    fp8: Tensors = {"weight": ((rows, columns), E4M3)}
    transposed: Tensors = {
        "scales": ((groups, rows), FLOAT16),
        "qzeros": ((groups, rows // 8), np.int32),
    }
    by_form: dict[str, Tensors] = {
        "16-bit": {"weight": ((rows, columns), BFLOAT16)},
        "fp8": {**fp8, "weight_scale": ((rows, 1), BFLOAT16)},
        "fp8-block": {**fp8, "weight_scale_inv": ((rows // _GROUP, groups), FLOAT32)},
        "int4": {
            "weight_packed": ((rows, columns // 8), np.int32),
            "weight_scale": ((rows, groups), BFLOAT16),
        },
        "awq": {**transposed, "qweight": ((columns, rows // 8), np.int32)},
        "gptq": {**transposed, "qweight": ((columns // 8, rows), np.int32)},
    }
    return by_form[form]
