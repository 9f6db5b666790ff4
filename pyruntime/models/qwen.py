"""Qwen2, Qwen2.5, the dense Qwen3, and the text side of Qwen3-VL."""

from dataclasses import replace

from pyruntime.kernels.arguments import Rotary
from pyruntime.layers.attention import Attention
from pyruntime.layers.block import Block
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.mlp import Mlp
from pyruntime.layers.model import Model
from pyruntime.layers.norms import head_norm, rms_norm
from pyruntime.models.config import Config
from pyruntime.models.family import Family, Multimodal
from pyruntime.models.llama import LLAMA


def declare_attention(
    config: Config, at: str, rotary: Rotary, window: int | None, is_qwen3: bool
) -> Attention:
    """Qwen3 norms its queries and keys, where Qwen2 gives them biases."""
    sizes, bias = config.sizes, is_qwen3 and config.flag("attention_bias")
    return Attention.declare(
        f"{at}.self_attn",
        sizes,
        rms_norm(f"{at}.input_layernorm", sizes),
        rotary=rotary,
        window=window,
        qkv_bias=bias or not is_qwen3,
        output_bias=bias,
        query_norm=head_norm(f"{at}.self_attn.q_norm", sizes) if is_qwen3 else None,
        key_norm=head_norm(f"{at}.self_attn.k_norm", sizes) if is_qwen3 else None,
    )


def declare(config: Config, is_qwen3: bool) -> Model:
    sizes, rotary = config.sizes, config.rotary()

    def block(at: str, window: int | None) -> Block:
        return Block(
            declare_attention(config, at, rotary, window, is_qwen3),
            Mlp.declare(f"{at}.mlp", sizes, rms_norm(f"{at}.post_attention_layernorm", sizes)),
        )

    windows = config.windows(
        config.flag("use_sliding_window"),
        slides=lambda layer: layer >= config.count("max_window_layers", least=0),
    )
    blocks = [block(f"layers.{layer}", window) for layer, window in enumerate(windows)]
    return Model.declare(Embedding.declare("embed_tokens", sizes), blocks, rms_norm("norm", sizes))


def declare_qwen2(config: Config) -> Model:
    return declare(config, is_qwen3=False)


def declare_qwen3(config: Config) -> Model:
    return declare(config, is_qwen3=True)


QWEN2 = Family(
    declare_qwen2,
    defaults={
        **LLAMA.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "eos_token_id": None,
    },
    tokenizer_class="Qwen2Tokenizer",
    forces_tokenizer_class=True,
)
QWEN3 = replace(
    QWEN2,
    declare=declare_qwen3,
    defaults={**QWEN2.defaults, "head_dim": 128},
    forces_tokenizer_class=False,
)
# Its rotary table has sections for an image's axes. For text, all have the same position.
QWEN3_VL_TEXT = replace(
    QWEN3, defaults={**QWEN3.defaults, "max_position_embeddings": 128000, "rope_theta": 500000.0}
)
QWEN3_VL = Multimodal(
    {"qwen3_vl_text": QWEN3_VL_TEXT},
    prefix="model.language_model.",
    towers=(r"visual\.",),
    tied_by_default=False,
)
