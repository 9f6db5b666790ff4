"""The models that the writers quantise. Each has one layer."""

import torch

from tests.tiny import make_config, make_model, save_tokenizer

TOKENS = list(range(32))

_SIZES = {"num_hidden_layers": 1, "vocab_size": len(TOKENS)}
_ROUTED = {"n_routed_experts": 3, "first_k_dense_replace": 0, "n_shared_experts": 1}
_UNGROUPED = {**_ROUTED, "n_group": 1, "topk_group": 1}
_LATENT = {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
}
_BY_FAMILY = {
    "qwen3-moe": {"num_experts": 3, "mlp_only_layers": []},
    "qwen3-vl-moe": {"num_experts": 3},
    "mixtral": {"num_local_experts": 3},
    "granite-moe": {"num_local_experts": 3},
    "gpt-oss": {"num_local_experts": 3, "swiglu_limit": 7.0},  # transformers 5.17 takes no other
    "glm4-moe": _UNGROUPED,
    "glm4-moe-lite": {**_UNGROUPED, **_LATENT, "mlp_layer_types": ["sparse"]},
    "deepseek-v2-lite": {**_ROUTED, **_LATENT, "q_lora_rank": None},
    "deepseek-v3": {**_UNGROUPED, **_LATENT},
}


def dense():
    model = make_model("llama", **_SIZES, intermediate_size=96, head_dim=16)
    layer = model.model.layers[0]
    with torch.no_grad():
        # Projections that are fused at load must not have the same scale.
        layer.self_attn.v_proj.weight *= 3
        layer.mlp.up_proj.weight /= 4
        # Groups of one sign have zero points of 0 and 15.
        layer.mlp.down_proj.weight[2, :32].abs_()
        layer.mlp.down_proj.weight[12, :32].abs_().neg_()
    return model


def with_experts(family, width=32):
    sizes = {"hidden_size": 32, "intermediate_size": width, "moe_intermediate_size": width}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    sizes |= {**_SIZES, "num_experts_per_tok": 2, **_BY_FAMILY[family]}
    if family == "qwen3-vl-moe":
        config = make_config(family)
        rotary = {**config.text_config.rope_parameters, "mrope_section": [4, 2, 2]}
        text = {**sizes, "rope_parameters": rotary, "pad_token_id": 0}
        sizes = {"text_config": text, "vision_config": config.vision_config.to_dict()}
    model = make_model(family, **sizes)
    for name, stack in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stack.data *= torch.linspace(0.5, 1.5, len(stack))[:, None, None]  # scales must differ
    return model


def save(model, folder):
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def calibration_samples():
    tokens = torch.randint(3, len(TOKENS), (8, 32), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
