"""The model families: how each one spells its configuration and names its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class WeightNames:
    """Module names, without ".weight" or ".bias". A tuple's rows are joined at load."""

    prefix: str  # before all but the head; a checkpoint of the bare model leaves it out
    embedding: str
    position_embedding: str | None  # None in a family with rotary positions
    final_norm: str
    layer: str  # formatted with the layer's index, and put before the names below
    attention_norm: str
    qkv: tuple[str, ...]
    output: str
    mlp_norm: str
    up: tuple[str, ...]  # gate and up, or up alone
    down: str
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    head: str = "lm_head"
    transposed: bool = False  # a layer's matrices are stored as [in, out]


@dataclass(frozen=True)
class Family:
    names: WeightNames
    # What transformers assumes when config.json leaves a key out.
    defaults: Mapping[str, Any]
    # Llama's key -> this family's, where they differ.
    spellings: Mapping[str, str] = field(default_factory=dict)
    # Llama's keys that transformers also takes for this family, and then prefers.
    aliases: tuple[str, ...] = ()
    # Each is fixed, or the key in config.json that decides it.
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    sliding: bool | str = False
    # The key that counts the leading layers that have no window.
    full_layers_key: str | None = None
    norm_bias: bool = False  # LayerNorm instead of RMSNorm
    qk_norm: bool = False


_LLAMA_NAMES = WeightNames(
    prefix="model.",
    embedding="embed_tokens",
    position_embedding=None,
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
)
_GPT2_NAMES = WeightNames(
    prefix="transformer.",
    embedding="wte",
    position_embedding="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
)

_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "eos_token_id": 2,
}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "eos_token_id": None,
}
_GPT2_DEFAULTS = {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": 50256,
}
_GPT2_SPELLINGS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "hidden_act": "activation_function",
    "rms_norm_eps": "layer_norm_epsilon",
}

_MISTRAL = Family(_LLAMA_NAMES, _MISTRAL_DEFAULTS, sliding=True)

# By config.json's model_type.
FAMILIES = {
    "llama": Family(
        _LLAMA_NAMES,
        _LLAMA_DEFAULTS,
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        mlp_bias="mlp_bias",
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,  # what transformers saves for a Mistral with layer_types
    "qwen2": Family(
        _LLAMA_NAMES,
        _QWEN_DEFAULTS,
        qkv_bias=True,
        sliding="use_sliding_window",
        full_layers_key="max_window_layers",
    ),
    "qwen3": Family(
        _LLAMA_NAMES,
        _QWEN_DEFAULTS | {"head_dim": 128},
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        sliding="use_sliding_window",
        full_layers_key="max_window_layers",
        qk_norm=True,
    ),
    "gpt2": Family(
        _GPT2_NAMES,
        _GPT2_DEFAULTS,
        _GPT2_SPELLINGS,
        aliases=(
            "hidden_size",
            "num_hidden_layers",
            "num_attention_heads",
            "max_position_embeddings",
        ),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        norm_bias=True,
    ),
}
