"""Four-bit codes along the last axis, the lowest nibble first."""

import numpy as np


def unpack(words: np.ndarray) -> np.ndarray:
    """A byte for each nibble of `words`, which are of any integer type."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), 2 * pairs.shape[1])


def pack(codes: np.ndarray) -> np.ndarray:
    pairs = codes[:, ::2].copy()
    pairs[:, : codes.shape[1] // 2] |= codes[:, 1::2] << 4
    return pairs
