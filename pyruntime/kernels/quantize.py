"""Launches cuda_src/linear/quantize_hopper.cu, which rounds activations to FP8."""

import numpy as np

from pyruntime.dtypes import FLOAT32, Array, ceil_div
from pyruntime.kernels.arguments import Norm
from pyruntime.kernels.loader import KernelSpec, load, spec
from pyruntime.memory.cuda import cupy

GROUP_SIZE = 128
_MAX_VECTORS = 4  # of eight values, that a thread holds
MAX_FEATURES = 1024 * _MAX_VECTORS * 8


def specs(dtype: np.dtype, features: int, normed: bool, grouped: bool) -> list[KernelSpec]:
    arguments = (dtype, normed, grouped, _vectors(features))
    return [spec("linear/quantize_hopper.cu", "quantize", *arguments)]


def quantize(x: Array, norm: Norm | None, grouped: bool, padded_tokens: int) -> tuple[Array, Array]:
    """norm(x) as codes [padded_tokens, features] and scales [groups, padded_tokens].

    A group is a whole token or, if `grouped`, GROUP_SIZE columns of it. Padding is finite.
    """
    tokens, features = x.shape
    codes = cupy.empty((padded_tokens, features), np.uint8)
    scales = cupy.empty((ceil_div(features, GROUP_SIZE) if grouped else 1, padded_tokens), FLOAT32)
    (kernel,) = specs(x.dtype, features, norm is not None, grouped)
    norm = norm or Norm(None, 0.0)
    settings = (norm.weight, norm.bias, features, float(norm.eps), float(norm.unit_offset))
    # The same for any number of tokens, so that the norm's sums keep their order.
    threads = 32 * ceil_div(features, 32 * 8 * _vectors(features))
    load(kernel)(padded_tokens, threads, codes, scales, x, tokens, *settings)
    return codes, scales


def _vectors(features: int) -> int:
    return min(_MAX_VECTORS, ceil_div(features, 256 * 8))
