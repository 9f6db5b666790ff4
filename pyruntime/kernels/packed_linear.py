"""Launches cuda_src/linear/packed_linear.cu, the fused quantised layer for few tokens."""

from typing import NamedTuple

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels import packed_hopper
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.linear import epilogue_arguments
from pyruntime.kernels.loader import KernelSpec, Target, load, spec
from pyruntime.kernels.packed_matrix import is_regular, matrix_struct, matrix_type
from pyruntime.memory.cuda import cupy


class Tiling(NamedTuple):
    """The kernel's template arguments."""

    tokens: int
    tiles: int
    warps: int
    stages: int


def max_tokens(layer: Linear, target: Target) -> int:
    if not is_regular(layer.weight):
        return 0
    return 8 if packed_hopper.max_tokens(layer, target) else 64


def specs(layer: Linear, target: Target) -> list[KernelSpec]:
    counts = [count for count in (8, 16, 32) if count <= max_tokens(layer, target)]
    return [_spec(layer, _choose_tiling(count, layer)) for count in counts]


def linear(
    x: Array, layer: Linear, residual: Array | None, delta: Array | None, out: Array | None
) -> Array:
    """The whole of `layer` for at most `max_tokens`. Its norm, if any, must fold."""
    tokens, norm = len(x), layer.norm
    if out is None:
        out = cupy.empty((tokens, layer.out_features), layer.out_dtype)
    tiling = _choose_tiling(tokens, layer)
    load(_spec(layer, tiling))(
        (ceil_div(tokens, tiling.tokens), ceil_div(len(layer.weight), 16 * tiling.tiles)),
        32 * tiling.warps,
        *epilogue_arguments(layer, out, residual, delta),
        *(matrix_struct(layer.weight), x, tokens),
        *(norm and norm.weight, float(norm.eps if norm else 0)),
        shared=tiling.warps * tiling.stages * tiling.tiles * 16 * 128,
    )
    return out


def _choose_tiling(tokens: int, layer: Linear) -> Tiling:
    if tokens > 8:
        return Tiling(16 if tokens <= 16 else 32, 2, 8, 2)
    return Tiling(8, 2, 4, 2) if len(layer.weight) > 8192 else Tiling(8, 1, 8, 3)


def _spec(layer: Linear, tiling: Tiling) -> KernelSpec:
    norm = (layer.norm is not None, layer.norm is not None and layer.norm.unit_offset)
    types = (matrix_type(layer.weight), layer.out_dtype)
    return spec("linear/packed_linear.cu", "packed_linear", *types, *norm, *tiling)
