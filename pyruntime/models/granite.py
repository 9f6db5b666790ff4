"""Granite, dense or with experts: scales for embeddings, scores, residual terms and logits."""

from dataclasses import replace

from pyruntime.kernels.arguments import Routing
from pyruntime.layers.attention import Attention
from pyruntime.layers.block import Block, Sublayer
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.experts import Experts
from pyruntime.layers.mlp import Mlp
from pyruntime.layers.model import Model
from pyruntime.layers.norms import rms_norm
from pyruntime.models.config import Config
from pyruntime.models.family import Family
from pyruntime.models.llama import LLAMA


def declare(config: Config, has_experts: bool = False) -> Model:
    sizes, rotary, bias = config.sizes, config.rotary(), config.flag("attention_bias")
    residual_scale = config.number("residual_multiplier", 1)

    def feed_forward(at: str) -> Sublayer:
        norm = rms_norm(f"{at}.post_attention_layernorm", sizes)
        if has_experts:
            experts = config.expert_sizes
            routing, module = Routing(experts.top_k, scale=residual_scale), f"{at}.block_sparse_moe"
            return Experts.declare(module, sizes, norm, experts, routing, router="router.layer")
        mlp_bias = config.flag("mlp_bias")
        return Mlp.declare(f"{at}.mlp", sizes, norm, output_scale=residual_scale, bias=mlp_bias)

    def block(at: str) -> Block:
        return Block(
            Attention.declare(
                f"{at}.self_attn",
                sizes,
                rms_norm(f"{at}.input_layernorm", sizes),
                rotary=rotary,
                score_scale=config.number("attention_multiplier", 1),
                output_scale=residual_scale,
                qkv_bias=bias,
                output_bias=bias,
            ),
            feed_forward(at),
        )

    scale = config.number("embedding_multiplier", 1)
    return Model.declare(
        Embedding.declare("embed_tokens", sizes, scale=scale, virtual_scale=scale),
        [block(f"layers.{layer}") for layer in range(sizes.layers)],
        rms_norm("norm", sizes),
        logits_scale=1 / config.number("logits_scaling", 1),
    )


def declare_moe(config: Config) -> Model:
    return declare(config, has_experts=True)


GRANITE = Family(
    declare,
    LLAMA.defaults,
    tokenizer_class="TokenizersBackend",
    forces_tokenizer_class=True,
)
GRANITE_MOE = replace(
    GRANITE,
    declare=declare_moe,
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    spellings={"moe_intermediate_size": "intermediate_size"},
    renames={
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.weight": ".router.layer.weight",
    },
)
