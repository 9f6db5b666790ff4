"""The checkpoints, by the names of their folders."""

from functools import partial

import torch

from scripts.quantized_fixtures.writers import (
    auto_round,
    gptqmodel,
    llmcompressor,
    modelopt,
    transformers_fp8,
    transposed_fp8,
)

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


DENSE = {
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

# The family, an expert's width, and the writer. A width of 16 makes the gate and up stack square.
WITH_EXPERTS = {
    "deepseek-v3-block-fp8": (
        "deepseek-v3",
        32,
        partial(auto_round, file_format="fp8", scheme="FP8_BLOCK", group_size=(16, 16)),
    ),
    "qwen3-vl-moe-block-fp8": ("qwen3-vl-moe", 16, partial(transposed_fp8, block=(8, 8))),
    "granite-moe-block-fp8": ("granite-moe", 32, partial(transformers_fp8, block=(16, 16))),
    "mixtral-compressed-fp8": ("mixtral", 16, DENSE["compressed-fp8-channel"]),
    "glm4-moe-compressed-w4a16": (
        "glm4-moe",
        32,
        everywhere(**INT4 | {"group_size": 16}, symmetric=False),
    ),
    "glm4-moe-lite-compressed-mxfp4": ("glm4-moe-lite", 32, DENSE["compressed-mxfp4"]),
    "qwen3-moe-compressed-mixed": (
        "qwen3-moe",
        32,
        partial(
            llmcompressor,
            config_groups={  # the last expert's up and down projections stay in 16 bits
                "group_0": group("re:.*experts.0.*_proj", **NVFP4),
                "group_1": group("re:.*experts.[12].gate_proj", **FP8, strategy="tensor"),
                "group_2": group("re:.*experts.1.(up|down)_proj", **INT4),
            },
        ),
    ),
    "gpt-oss-modelopt-fp8": ("gpt-oss", 16, DENSE["modelopt-fp8"]),
    "gpt-oss-modelopt-nvfp4": ("gpt-oss", 64, DENSE["modelopt-nvfp4"]),
    "mixtral-modelopt-nvfp4": ("mixtral", 32, DENSE["modelopt-nvfp4"]),
    "gpt-oss-awq": ("gpt-oss", 64, DENSE["awq"]),
    "deepseek-v2-gptq": ("deepseek-v2-lite", 32, DENSE["gptq-asymmetric"]),
}
