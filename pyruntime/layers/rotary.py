"""From each spelling of the rotary settings to one table of frequencies.

The arithmetic is float32, as it was in training: a late position magnifies a frequency's last bit.
"""

import math
from dataclasses import dataclass

import numpy as np

from pyruntime.checkpoints.files import Settings
from pyruntime.checkpoints.weights import Constant
from pyruntime.kernels.arguments import UNLIMITED, Rotary

TRAINED_LENGTH = "original_max_position_embeddings"
_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


@dataclass(frozen=True, kw_only=True)
class RotaryTable(Rotary):
    context: int  # the positions that the model is meant for
    longest_context: int  # the most that these settings could be meant for


def read_rotary(
    rope: Settings, width: int, max_positions: int, max_sequence_length: int | None
) -> RotaryTable:
    """The table that turns the first `width` dimensions of a head."""
    kind = rope.choice("rope_type", _TYPES, rope.get("type", "default"))
    base = rope.number("rope_theta", 10000.0, above=1)
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    frequencies = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
    trained_length = (
        max_positions if kind == "default" else rope.count(TRAINED_LENGTH, max_positions)
    )
    scale, context, longest = 1.0, max_positions, max_positions

    if kind == "linear":
        frequencies /= rope.number("factor")
        # Nothing says whether max_position_embeddings has been scaled already.
        longest = int(max_positions * rope.number("factor"))
    elif kind == "proportional":  # the slower pairs stay still
        frequencies[int(rope.number("partial_rotary_factor", 1) * width // 2) :] = 0
        frequencies /= rope.number("factor", 1)
    elif kind == "llama3":
        kept = _llama3_kept(rope, frequencies, trained_length)
        frequencies = _blend(frequencies, rope.number("factor"), kept)
    elif kind == "yarn":
        factor = rope.number("factor", max_positions / trained_length)
        frequencies = _blend(frequencies, factor, _yarn_kept(rope, base, width, trained_length))
        scale = rope.number("attention_factor", _yarn_scale(rope, factor))
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings alone.
        longest = int(trained_length * factor)
        context = max(context, longest) if rope.get(TRAINED_LENGTH) else context
    elif kind == "longrope":
        # One choice for all sequences, so that cached keys stay valid as a sequence grows.
        is_long = (max_sequence_length or max_positions) > trained_length
        frequencies /= _factors(rope, "long_factor" if is_long else "short_factor", width // 2)
        growth = math.log(max(rope.number("factor", max_positions / trained_length), 1))
        scale = math.sqrt(1 + growth / math.log(max(trained_length, 2)))
        scale = rope.number("attention_factor", scale)
    return RotaryTable(
        Constant(tuple(frequencies.tolist())),
        scale,
        context=min(context, UNLIMITED),
        longest_context=min(max(context, longest), UNLIMITED),
    )


def yarn_score_factor(rope: Settings) -> float:
    """What latent attention's scores gain, since the table scales only a head's rotary part."""
    whole = _unless_zero(rope, "mscale_all_dim")
    if not whole or rope.get("rope_type", "default") == "default":
        return 1.0
    return (1 + _yarn_growth(rope.number("factor")) * whole) ** 2


def _factors(rope: Settings, key: str, count: int) -> np.ndarray:
    factors = rope.get(key)
    if not isinstance(factors, list) or len(factors) != count:
        rope.refuse(key, f"a list of {count} numbers for longrope")
    return np.array(
        [Settings({key: each}, rope.source).number(key) for each in factors], np.float32
    )


def _blend(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    """Slow each frequency by `factor`, but for the share of it that is `kept`."""
    return (1 - kept) * frequencies / factor + kept * frequencies


def _llama3_kept(rope: Settings, frequencies: np.ndarray, trained_length: int) -> np.ndarray:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    if high < low:
        rope.refuse("high_freq_factor", f"at least low_freq_factor ({low:g})")
    turns = trained_length / (2 * math.pi / frequencies)
    if high == low:
        return (turns > low).astype(np.float32)
    return np.clip((turns - low) / (high - low), 0, 1)


def _yarn_kept(rope: Settings, base: float, width: int, trained_length: int) -> np.ndarray:
    def pair_that_turns(turns: float) -> float:
        return width * math.log(trained_length / (turns * 2 * math.pi)) / (2 * math.log(base))

    first = pair_that_turns(_unless_zero(rope, "beta_fast") or 32)
    last = pair_that_turns(_unless_zero(rope, "beta_slow") or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    pairs = np.arange(width // 2, dtype=np.float32)
    return 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)


def _yarn_growth(factor: float) -> float:
    return 0.1 * math.log(max(factor, 1))


def _yarn_scale(rope: Settings, factor: float) -> float:
    growth = _yarn_growth(factor)
    rotated, whole = _unless_zero(rope, "mscale"), _unless_zero(rope, "mscale_all_dim")
    if rotated and whole:
        return (1 + growth * rotated) / (1 + growth * whole)
    return 1 + growth


def _unless_zero(rope: Settings, key: str) -> float | None:
    """A number for which 0, like null, means "not set"."""
    return rope.number(key) if rope.get(key) else None
