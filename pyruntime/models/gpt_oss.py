"""gpt-oss: sink logits, a window in every other layer, and experts with biases and a clamp."""

from pyruntime.kernels.arguments import ClampedGlu, Routing
from pyruntime.layers.attention import Attention
from pyruntime.layers.block import Block
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.experts import Experts
from pyruntime.layers.model import Model
from pyruntime.layers.norms import rms_norm
from pyruntime.layers.rotary import TRAINED_LENGTH
from pyruntime.models.config import Config
from pyruntime.models.family import Family


def declare(config: Config) -> Model:
    sizes, rotary, experts = config.sizes, config.rotary(), config.expert_sizes
    bias = config.flag("attention_bias", True)
    clamp = ClampedGlu(config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702))

    def block(at: str, window: int | None) -> Block:
        return Block(
            Attention.declare(
                f"{at}.self_attn",
                sizes,
                rms_norm(f"{at}.input_layernorm", sizes),
                rotary=rotary,
                window=window,
                qkv_bias=bias,
                output_bias=bias,
                sink_logits="sinks",
            ),
            Experts.declare(
                f"{at}.mlp",
                sizes,
                rms_norm(f"{at}.post_attention_layernorm", sizes),
                experts,
                Routing(experts.top_k),
                router="router",
                bias=True,
                clamp=clamp,
                interleaved=True,
            ),
        )

    windows = config.windows(slides=lambda layer: layer % 2 == 0)
    blocks = [block(f"layers.{layer}", window) for layer, window in enumerate(windows)]
    return Model.declare(Embedding.declare("embed_tokens", sizes), blocks, rms_norm("norm", sizes))


GPT_OSS = Family(
    declare,
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            TRAINED_LENGTH: 4096,
        },
    },
    spellings={"moe_intermediate_size": "intermediate_size"},
)
