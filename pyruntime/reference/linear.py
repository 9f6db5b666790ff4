"""The twin of kernels/linear.py."""

import math
from collections.abc import Callable

import numpy as np

from pyruntime.kernels.arguments import Linear
from pyruntime.reference.norm import normalize
from pyruntime.reference.packed import multiply

_erfc = np.vectorize(math.erfc, otypes=[np.float32])
ACTIVATIONS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda x: x,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: (
        x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
    ),
    "relu": lambda x: np.maximum(x, 0),
}


def linear(
    x: np.ndarray,
    layer: Linear,
    residual: np.ndarray | None = None,
    delta: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    if layer.norm:
        x = normalize(x, layer.norm)
    values = multiply(_wide(x), layer.weight)
    for addend in (layer.bias, delta):
        if addend is not None:
            values += _wide(addend)
    activated = activate(values, layer)
    activated *= np.float32(layer.scale)
    if layer.cap:
        activated = layer.cap * np.tanh(activated / layer.cap)
    if residual is not None:
        activated += _wide(residual)
    if out is None:
        return activated.astype(layer.out_dtype, copy=False)
    out[...] = activated
    return out


def activate(values: np.ndarray, layer: Linear) -> np.ndarray:
    if not layer.gated:
        return ACTIVATIONS[layer.activation](values)
    gate, up = np.split(values, 2, axis=1)
    if layer.clamp is None:
        return ACTIVATIONS[layer.activation](gate) * up
    limit, alpha = layer.clamp.limit, layer.clamp.alpha
    gate = np.minimum(gate, limit)
    return (np.clip(up, -limit, limit) + 1) * gate / (1 + np.exp(-alpha * gate))


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False)
