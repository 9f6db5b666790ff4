"""GLM-4.5 to 4.7, which have DeepSeek-V3's experts. GLM-4.7-Flash has its attention too."""

from dataclasses import replace

from pyruntime.layers.attention import Attention
from pyruntime.layers.block import Block
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.model import Model
from pyruntime.layers.norms import head_norm, rms_norm
from pyruntime.models import deepseek
from pyruntime.models.config import Config
from pyruntime.models.family import Family


def declare(config: Config) -> Model:
    sizes, rotary = config.sizes, config.rotary(partial=True)
    has_norms, is_dense = config.flag("use_qk_norm"), deepseek.first_layers(config)

    def block(layer: int) -> Block:
        at = f"layers.{layer}"
        return Block(
            Attention.declare(
                f"{at}.self_attn",
                sizes,
                rms_norm(f"{at}.input_layernorm", sizes),
                rotary=rotary,
                qkv_bias=config.flag("attention_bias"),
                query_norm=head_norm(f"{at}.self_attn.q_norm", sizes) if has_norms else None,
                key_norm=head_norm(f"{at}.self_attn.k_norm", sizes) if has_norms else None,
            ),
            deepseek.declare_feed_forward(config, at, deepseek.sigmoid_router, is_dense(layer)),
        )

    blocks = map(block, range(sizes.layers))
    return Model.declare(Embedding.declare("embed_tokens", sizes), blocks, rms_norm("norm", sizes))


def declare_lite(config: Config) -> Model:
    kinds = config.layer_kinds("mlp_layer_types", ("dense", "sparse"))
    return deepseek.declare(
        config,
        deepseek.sigmoid_router,
        is_dense=lambda layer: kinds[layer] == "dense" if kinds else layer == 0,
    )


GLM4_MOE = Family(
    declare,
    defaults={
        "vocab_size": 151552,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
    },
    aliases={"num_local_experts": "n_routed_experts"},
    unused_by_config=deepseek.draft_layers,
    tokenizer_class="TokenizersBackend",
    forces_tokenizer_class=True,
)
GLM4_MOE_LITE = replace(
    GLM4_MOE,
    declare=declare_lite,
    defaults={
        **GLM4_MOE.defaults,
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "num_key_value_heads": None,
        "max_position_embeddings": 202752,
        "partial_rotary_factor": None,
        "eos_token_id": 1,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
    },
    spellings=deepseek.DEEPSEEK_V3.spellings,
)
