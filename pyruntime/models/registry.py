"""The families, by config.json's model_type."""

from pyruntime.models import (
    deepseek,
    gemma3,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen,
    qwen3_moe,
    smollm3,
)
from pyruntime.models.family import Family, Multimodal

FAMILIES: dict[str, Family | Multimodal] = {
    "llama": llama.LLAMA,
    "deepseek_v2": deepseek.DEEPSEEK_V2,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "glm4_moe_lite": glm4_moe.GLM4_MOE_LITE,
    "gpt2": gpt2.GPT2,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "ministral": mistral.MISTRAL,  # what transformers saves for a Mistral with layer_types
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mistral3": mistral.MISTRAL3,
    "mixtral": mixtral.MIXTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "qwen3_vl": qwen.QWEN3_VL,
    "qwen3_vl_moe": qwen3_moe.QWEN3_VL_MOE,
    "qwen3_vl_moe_text": qwen3_moe.QWEN3_VL_MOE_TEXT,
    "qwen3_vl_text": qwen.QWEN3_VL_TEXT,
    "smollm3": smollm3.SMOLLM3,
}
