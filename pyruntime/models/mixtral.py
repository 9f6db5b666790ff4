"""Mixtral: Mistral's attention, and a mixture of experts in every layer."""

from dataclasses import replace

from pyruntime.kernels.arguments import Routing
from pyruntime.layers.attention import Attention
from pyruntime.layers.block import Block
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.experts import Experts
from pyruntime.layers.model import Model
from pyruntime.layers.norms import rms_norm
from pyruntime.models.config import Config
from pyruntime.models.mistral import MISTRAL


def declare(config: Config) -> Model:
    sizes, rotary, experts = config.sizes, config.rotary(), config.expert_sizes

    def block(at: str, window: int | None) -> Block:
        norm = rms_norm(f"{at}.input_layernorm", sizes)
        return Block(
            Attention.declare(f"{at}.self_attn", sizes, norm, rotary=rotary, window=window),
            Experts.declare(
                f"{at}.block_sparse_moe",
                sizes,
                rms_norm(f"{at}.post_attention_layernorm", sizes),
                experts,
                Routing(experts.top_k),
                projections=("w1", "w3", "w2"),
            ),
        )

    blocks = [block(f"layers.{layer}", window) for layer, window in enumerate(config.windows())]
    return Model.declare(Embedding.declare("embed_tokens", sizes), blocks, rms_norm("norm", sizes))


MIXTRAL = replace(
    MISTRAL,
    declare=declare,
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    spellings={"moe_intermediate_size": "intermediate_size"},
    renames={
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".up_proj.": ".w3.",
        ".down_proj.": ".w2.",
    },
)
