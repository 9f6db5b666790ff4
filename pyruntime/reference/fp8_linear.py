"""The twin of kernels/fp8_linear.py."""

import numpy as np

from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.packed import Fp8Matrix
from pyruntime.reference import linear as unrounded
from pyruntime.reference.packed import dequantize
from pyruntime.reference.quantize import quantize


def linear(
    x: np.ndarray,
    layer: Linear,
    residual: np.ndarray | None = None,
    delta: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    weight = layer.weight
    codes, scales = quantize(x, layer.norm, grouped=weight.scales.shape[1] > 1)
    rounded = dequantize(Fp8Matrix(codes, scales.T, weight.group_size))
    return unrounded.linear(rounded, layer.without_norm, residual, delta, out)
