"""DeepSeek-V2, V3 and R1: latent attention, and routed experts beside shared ones."""

from collections.abc import Callable
from dataclasses import replace

from pyruntime.checkpoints.weights import Weight
from pyruntime.kernels.arguments import Routing
from pyruntime.layers.block import Block, Sublayer
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.experts import Experts
from pyruntime.layers.latent_attention import LatentAttention
from pyruntime.layers.mlp import Mlp
from pyruntime.layers.model import Model
from pyruntime.layers.norms import rms_norm
from pyruntime.layers.rotary import yarn_score_factor
from pyruntime.models.config import Config
from pyruntime.models.family import Family
from pyruntime.models.llama import LLAMA

Router = Callable[[Config, str], Routing]  # takes the module of a layer's experts


def declare(config: Config, router: Router, is_dense: Callable[[int], bool]) -> Model:
    config.require("attention_bias", False)
    sizes, rotary = config.sizes, config.rotary()

    def block(layer: int) -> Block:
        at = f"layers.{layer}"
        attention = LatentAttention.declare(
            f"{at}.self_attn",
            sizes,
            rms_norm(f"{at}.input_layernorm", sizes),
            config.latent_sizes,
            rotary=rotary,
            neighbour_pairs=config.flag("rope_interleave", True),
            score_factor=yarn_score_factor(config.rotary_settings()),
        )
        return Block(attention, declare_feed_forward(config, at, router, is_dense(layer)))

    blocks = map(block, range(sizes.layers))
    return Model.declare(Embedding.declare("embed_tokens", sizes), blocks, rms_norm("norm", sizes))


def declare_feed_forward(config: Config, at: str, router: Router, is_dense: bool) -> Sublayer:
    config.require("mlp_bias", False)
    config.require("moe_layer_freq", 1)
    sizes, module = config.sizes, f"{at}.mlp"
    norm = rms_norm(f"{at}.post_attention_layernorm", sizes)
    if is_dense:
        return Mlp.declare(module, sizes, norm)
    experts, shared = config.expert_sizes, None
    if width := experts.width * config.count("n_shared_experts", 0, least=0):
        shared = Mlp.declare(f"{module}.shared_experts", replace(sizes, intermediate=width), None)
    return Experts.declare(module, sizes, norm, experts, router(config, module), shared=shared)


def softmax_router(config: Config, module: str) -> Routing:
    config.require("scoring_func", "softmax")
    config.require("norm_topk_prob", False)  # DeepSeek's code and transformers differ on it
    method = config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy")
    groups = (1, 1) if method == "greedy" else config.expert_groups()
    scale = config.number("routed_scaling_factor")
    return Routing(config.expert_sizes.top_k, False, scale, None, *groups)


def sigmoid_router(config: Config, module: str) -> Routing:
    config.require("scoring_func", "sigmoid")
    experts, scale = config.expert_sizes, config.number("routed_scaling_factor")
    bias = Weight.whole(f"{module}.gate.e_score_correction_bias", experts.count)
    bias = replace(bias, float32=True)
    renormalize = config.flag("norm_topk_prob")
    return Routing(experts.top_k, renormalize, scale, bias, *config.expert_groups())


def first_layers(config: Config) -> Callable[[int], bool]:
    """Whether a layer is among the dense ones at the start."""
    return lambda layer: layer < config.count("first_k_dense_replace", 0, least=0)


def draft_layers(config: Config) -> list[str]:
    """They are numbered on from the model's own layers."""
    count, first = config.count("num_nextn_predict_layers", 0, 0, most=64), config.sizes.layers
    return [rf"layers\.{layer}\." for layer in range(first, first + count)]


def declare_v2(config: Config) -> Model:
    return declare(config, softmax_router, first_layers(config))


def declare_v3(config: Config) -> Model:
    return declare(config, sigmoid_router, first_layers(config))


DEEPSEEK_V2 = Family(
    declare_v2,
    defaults={
        **LLAMA.defaults,
        "vocab_size": 102400,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1407,
        "routed_scaling_factor": 1.0,
    },
    spellings={"head_dim": "qk_rope_head_dim"},  # as the width of the rotary table
    aliases={"num_local_experts": "n_routed_experts"},
    unused_by_config=draft_layers,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    declare=declare_v3,
    defaults={
        **DEEPSEEK_V2.defaults,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "eos_token_id": 1,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "first_k_dense_replace": 3,
        "num_nextn_predict_layers": 1,
    },
)
