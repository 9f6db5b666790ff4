"""Saves each checkpoint with logits.npy: transformers' logits on its dequantised weights."""

import collections
import contextlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from scripts.quantized_fixtures.dequantizers import BY_METHOD
from scripts.quantized_fixtures.source import TOKENS, make_source
from scripts.quantized_fixtures.writers import auto_round, gptqmodel, llmcompressor, modelopt

WRITTEN = Path(__file__).parents[2] / "tests/quantized/written"
KEPT_FILES = ("config.json", "hf_quant_config.json", "model.safetensors")

FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": torch.float8_e4m3fn,
}


def group(target, **weights):
    return {"targets": [target], "weights": weights}


def everywhere(**weights):
    return partial(llmcompressor, config_groups={"group_0": group("Linear", **weights)})


RECIPES = {
    "block-fp8": partial(auto_round, file_format="fp8", scheme="FP8_BLOCK", group_size=(32, 32)),
    "compressed-fp8-tensor": partial(
        llmcompressor, scheme="FP8", kv_cache_scheme={**FP8, "strategy": "tensor"}
    ),
    "compressed-fp8-channel": partial(llmcompressor, scheme="FP8_DYNAMIC"),
    # No size of the model is a multiple of these.
    "compressed-fp8-block": everywhere(**FP8, strategy="block", block_structure=[24, 40]),
    "compressed-w4a16": everywhere(**INT4),
    "compressed-w4a16-asymmetric": everywhere(**INT4, symmetric=False),
    "compressed-nvfp4": partial(llmcompressor, scheme="NVFP4"),
    "compressed-mxfp4": partial(llmcompressor, scheme="MXFP4A16"),
    "compressed-mixed": partial(
        llmcompressor,
        ignore=[],
        config_groups={
            "group_0": group("re:.*(q_proj|lm_head)", **FP8, strategy="channel"),
            "group_1": group("re:.*(v_proj|gate_proj)", **INT4),
            "group_2": group("re:.*(o_proj|up_proj)", num_bits=4, type="int", strategy="channel"),
            "group_3": group("re:.*down_proj", **NVFP4),
        },
    ),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "awq": partial(auto_round, file_format="auto_awq", group_size=32, sym=False),
    "gptq": partial(auto_round, file_format="auto_gptq", group_size=32, sym=True),
    "gptq-asymmetric": partial(gptqmodel, group_size=32, sym=False, format="gptq"),
    "gptq-v2": partial(gptqmodel, group_size=32, sym=False, format="gptq_v2"),
}


def reference_logits(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    modules = collections.defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, word = name.rsplit(".", 1)
        modules[module][word] = tensor.float() if tensor.element_size() == 2 else tensor
    model = make_source(torch.float32)
    for name, parameter in model.named_parameters():
        module = name.removesuffix(".weight")
        weight = modules[module].get("weight")
        if weight is None or weight.dtype != torch.float32:
            weight = BY_METHOD[config["quant_method"]](module, modules[module], config)
        assert weight.dtype == torch.float32
        assert (weight - parameter).norm() < 0.25 * parameter.norm(), name
        parameter.data.copy_(weight)
    return model(torch.tensor([TOKENS])).logits[0].detach().numpy()


for name in sys.argv[1:] or RECIPES:
    target = WRITTEN / name
    target.mkdir(parents=True, exist_ok=True)
    # Some writers leave logs in the current folder.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        RECIPES[name](Path(scratch))
        for file in Path(scratch).iterdir():
            if file.name in KEPT_FILES:
                shutil.copyfile(file, target / file.name)
    np.save(target / "logits.npy", reference_logits(target))
