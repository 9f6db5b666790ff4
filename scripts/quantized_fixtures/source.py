"""The model that every writer quantises."""

import torch

from tests.tiny import make_model, save_tokenizer

TOKENS = list(range(32))


def make_source(dtype=torch.bfloat16):
    sizes = {"vocab_size": len(TOKENS), "intermediate_size": 96, "head_dim": 16}
    model = make_model("llama", num_hidden_layers=1, **sizes)
    layer = model.model.layers[0]
    with torch.no_grad():
        # Projections that are fused at load must not have the same scale.
        layer.self_attn.v_proj.weight *= 3
        layer.mlp.up_proj.weight /= 4
        # Groups of one sign have zero points of 0 and 15.
        layer.mlp.down_proj.weight[2, :32].abs_()
        layer.mlp.down_proj.weight[12, :32].abs_().neg_()
    return model.to(dtype)


def save_source(folder, dtype=torch.bfloat16):
    make_source(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def calibration_samples():
    tokens = torch.randint(3, len(TOKENS), (8, 32), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
