"""Tiny random checkpoints of every family, made by transformers."""

import copy
import json
from pathlib import Path

import tokenizers

SPECIAL_TOKENS = ["<|pad|>", "<|begin|>", "<|end|>"]
PAD_ID, BEGIN_ID, END_ID = range(3)
TOKENIZER_SIZE = 300
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "pad_token_id": PAD_ID,
    "bos_token_id": BEGIN_ID,
    "eos_token_id": END_ID,
}
_GATED = {**_COMMON, "intermediate_size": 136, "num_key_value_heads": 2}

# Variant: (model_type, settings). Heads are 16 wide unless head_dim says otherwise.
_VARIANTS = {
    "llama": ("llama", {**_GATED, "head_dim": 64}),
    "llama3": (
        "llama",
        {
            **_GATED,
            "hidden_size": 96,
            "num_attention_heads": 12,  # 2, 3 and 4 ranks divide it
            "num_key_value_heads": 3,
            "head_dim": 32,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "llama-biased": (
        "llama",
        {
            **_GATED,
            "vocab_size": 331,
            "num_key_value_heads": 4,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0},
        },
    ),
    "mistral": (
        "mistral",
        {**_GATED, "num_key_value_heads": 1, "head_dim": 48, "sliding_window": 21},
    ),
    "qwen2": (
        "qwen2",
        {
            **_GATED,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 24,
            "max_window_layers": 1,  # the first layer sees everything, the second a window
        },
    ),
    "qwen3": (
        "qwen3",
        {
            **_GATED,
            "head_dim": 128,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            },
        },
    ),
    "gpt2": ("gpt2", {**_COMMON, "vocab_size": 307, "hidden_size": 128}),
}
FAMILIES = tuple(_VARIANTS)


def make_config(name, **overrides):
    from transformers import AutoConfig

    model_type, settings = _VARIANTS[name]
    return AutoConfig.for_model(model_type, **copy.deepcopy({**settings, **overrides}))


def make_model(name, **overrides):
    """A seeded float32 model in which every weight, position and window changes the logits."""
    import torch
    from transformers import AutoModelForCausalLM

    config = make_config(name, **overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if key.endswith("bias"):
            values = 0.2 * noise
        elif config.tie_word_embeddings and key.endswith(("model.norm.weight", "ln_f.weight")):
            values = noise  # with gains of one sign, a tied model only repeats its last token
        elif parameter.ndim == 1:
            values = 1 + 0.2 * noise
        elif any(table in key for table in ("embed_tokens", "wte", "wpe", "lm_head")):
            values = 2 * noise / config.hidden_size**0.5  # logits spread by 2
        else:
            fan_in = parameter.shape[0 if config.model_type == "gpt2" else 1]
            values = noise / fan_in**0.5
        parameter.data.copy_(values)
    return model.eval()


def save_tokenizer(folder):
    """A byte-level tokenizer that puts <|begin|> before a text, and its chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [(vowel, consonant) for vowel in "aeiou" for consonant in "nrt"]
    tokens = SPECIAL_TOKENS + alphabet + ["".join(pair) for pair in merges]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    assert len(vocabulary) == TOKENIZER_SIZE

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", BEGIN_ID)]
    )
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": CHAT_TEMPLATE,
        **dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True)),
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def save_tiny(name, folder, **overrides):
    """Write a whole checkpoint into `folder`, and return its transformers model."""
    model = make_model(name, **overrides)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model
