"""The rounding of an FP8 cache, as cuda_src/fp8.cuh does it."""

import numpy as np

from pyruntime.dtypes import E4M3, FLOAT32
from pyruntime.kernels.arguments import FP8_CODES, CacheScales

_LARGEST = 448
_VALUES = np.arange(256, dtype=FP8_CODES).view(E4M3).astype(FLOAT32)


def encode(keys_and_values: np.ndarray, scales: CacheScales) -> np.ndarray:
    """The nearest codes to float32 [tokens, 2 or 1, kv_heads, head_size]. Large values saturate."""
    scaled = keys_and_values * (1 / _for_each_half(scales, keys_and_values))
    return np.clip(scaled, -_LARGEST, _LARGEST).astype(E4M3).view(FP8_CODES)


def decode(codes: np.ndarray, scales: CacheScales) -> np.ndarray:
    return _VALUES.take(codes) * _for_each_half(scales, codes)


def _for_each_half(scales: CacheScales, entries: np.ndarray) -> np.ndarray:
    """A latent cache has only the keys' half."""
    return np.array([scales.key, scales.value], FLOAT32)[: entries.shape[-3], None, None]
