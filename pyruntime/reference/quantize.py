"""The twin of kernels/quantize.py."""

import numpy as np

from pyruntime.dtypes import E4M3, FLOAT32
from pyruntime.kernels.arguments import Norm
from pyruntime.kernels.quantize import GROUP_SIZE
from pyruntime.reference.norm import normalize

_LARGEST_CODE = 448
_LEAST_SCALE = np.float32(2.0**-100)  # for a group of zeros


def quantize(x: np.ndarray, norm: Norm | None, grouped: bool) -> tuple[np.ndarray, np.ndarray]:
    """norm(x) as codes [tokens, features] and scales [groups, tokens]."""
    values = (normalize(x, norm) if norm else x).astype(FLOAT32)
    features = x.shape[1]
    group_size = GROUP_SIZE if grouped else features
    largest = np.fmax.reduceat(np.abs(values), np.arange(0, features, group_size), axis=1)
    scales = np.fmax(largest * np.float32(1 / _LARGEST_CODE), _LEAST_SCALE)
    values *= np.reciprocal(scales).repeat(group_size, axis=1)[:, :features]
    codes = values.clip(-_LARGEST_CODE, _LARGEST_CODE).astype(E4M3)
    return codes.view(np.uint8), scales.T
