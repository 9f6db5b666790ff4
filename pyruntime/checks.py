"""Checks of the values that callers give. Each refusal starts with the argument's name."""

import difflib
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from pyruntime.errors import InvalidArgument

INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_REQUEST_BYTES = 8 << 30  # of one tensor, or of a serialised request

# What vLLM, transformers and OpenAI's API call our options and settings.
_SYNONYMS = {
    "bad_words": ("bad_words_ids",),
    "beam_width": ("num_beams", "use_beam_search"),
    "dtype": ("torch_dtype",),
    "device": ("device_map",),
    "embedding_bias": ("logit_bias", "sequence_bias"),
    "kv_cache_bytes": ("gpu_memory_utilization", "kv_cache_memory_bytes"),
    "lora": ("lora_request", "adapter"),
    "max_adapters": ("max_loras",),
    "max_batch_size": ("max_num_seqs",),
    "max_new_tokens": ("max_tokens", "max_completion_tokens", "max_length"),
    "max_sequence_length": ("max_model_len", "max_seq_len"),
    "max_step_tokens": ("max_num_batched_tokens",),
    "max_thinking_tokens": ("thinking_token_budget", "thinking_budget", "budget_tokens"),
    "min_length": ("min_tokens", "min_new_tokens"),
    "n": ("num_return_sequences", "best_of"),
    "json_schema": ("response_format", "structured_outputs", "guided_json"),
    "top_log_probs": ("top_logprobs",),
    "prompt_lookup": ("prompt_lookup_num_tokens",),
    "random_seed": ("seed",),
    "return_log_probs": ("logprobs", "output_scores"),
    "stop": ("stop_strings", "stop_sequences"),
    "temperature": ("do_sample",),
    "template_args": ("chat_template_kwargs",),
}


class Names(dict[str, str]):
    """What a caller calls the arguments that it spells differently, for use in refusals."""

    def __missing__(self, name: str) -> str:
        return name


OWN_NAMES = Names()


def nearest_name(name: str, known: Collection[str]) -> str | None:
    """Which of `known` was probably meant."""
    meanings = {other: each for each in known for other in _SYNONYMS.get(each, ())}
    meanings |= {each: each for each in known}
    similar = difflib.get_close_matches(name[:60].lower(), meanings, n=1, cutoff=0.65)
    return meanings[similar[0]] if similar else None


def unknown_name(name: str, kind: str, known: Collection[str]) -> InvalidArgument:
    nearest = nearest_name(name, known)
    hint = f"did you mean {nearest}?" if nearest else f"use {', '.join(known)}"
    return InvalidArgument(f"{name:.60}: no such {kind}; {hint}")


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgument(f"{name}: expected true or false, got {value!r:.40}")
    return bool(value)


def finite_number(value: Any, name: str) -> float:
    """A number that stays finite in a kernel's float32."""
    number = value.item() if isinstance(value, np.generic) else value
    is_real = isinstance(number, numbers.Real)
    if not (is_real and -FLOAT32_MAX <= number <= FLOAT32_MAX):
        raise InvalidArgument(f"{name}: expected a finite number, got {value!r:.40}")
    return float(value)


def whole_number(value: Any, name: str, low: int, high: int = INT32_MAX) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not low <= int(value) <= high
    ):
        raise InvalidArgument(
            f"{name}: expected an integer from {low} to {high}, got {value!r:.40}"
        )
    return int(value)


def finite_copy(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """A contiguous copy in the model's `dtype`, where a large value may have overflowed."""
    with np.errstate(all="ignore"):
        copy = values.astype(dtype, order="C")
        if not np.isfinite(copy).all():
            value = values[~np.isfinite(copy)][0]
            raise InvalidArgument(
                f"{name}: expected values that are finite in {dtype}, got {value}"
            )
    return copy
