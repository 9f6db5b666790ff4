"""Launches cuda_src/linear/linear_hopper.cu, the fused layer for the batches of a decode step."""

import functools
from typing import NamedTuple

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.linear import epilogue_arguments
from pyruntime.kernels.loader import KernelSpec, Target, current_target, load, spec
from pyruntime.kernels.tensor_map import Axis, tensor_map
from pyruntime.memory.cuda import cupy

_SLAB, _SLAB_ROW_BYTES = 64, 128
_RING_BYTES, _MOST_ROWS = 224 << 10, 256  # of all the blocks on one multiprocessor
_MOST_STAGES = 8


class Tiling(NamedTuple):
    """The kernel's template arguments."""

    tokens: int
    rows: int
    splits: int
    depth: int
    stages: int

    @property
    def groups(self) -> int:
        return ceil_div(self.rows, 64)

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * self.depth * (self.rows + self.tokens) * _SLAB_ROW_BYTES
        return max(ring, self.tokens * (64 * self.groups + 4) * 4) + 16 * self.stages


def max_tokens(layer: Linear, target: Target) -> int:
    """Beyond this cuBLAS is faster. A gated layer goes further: cuBLAS needs a second kernel."""
    if not target.hopper or layer.float32_output or layer.weight.shape[1] % _SLAB:
        return 0
    return 128 if layer.gated else 64


def specs(layer: Linear, target: Target) -> list[KernelSpec]:
    counts = range(64, max_tokens(layer, target) + 1, 64)
    return [
        _spec(layer, _choose_tiling(count, layer.weight.shape, layer.gated, target.multiprocessors))
        for count in counts
    ]


def linear(
    x: Array, layer: Linear, residual: Array | None, delta: Array | None, out: Array | None
) -> Array:
    """The whole of a `layer` that has no norm, for at most `max_tokens`."""
    (tokens, features), weight, columns = x.shape, layer.weight, layer.out_features
    if out is None:
        out = cupy.empty((tokens, columns), x.dtype)
    tiling = _choose_tiling(tokens, weight.shape, layer.gated, current_target().multiprocessors)
    row, halves = features * x.itemsize, 1 + layer.gated
    slabs = Axis(features // _SLAB, _SLAB_ROW_BYTES, tiling.depth)
    rows = Axis(columns, row, tiling.rows // halves), Axis(halves, columns * row, halves)
    load(_spec(layer, tiling))(
        (tiling.splits, ceil_div(len(weight), tiling.rows)),
        128 * tiling.groups + 32,
        *epilogue_arguments(layer, out, residual, delta),
        *(tokens, slabs.size),
        tensor_map(weight, *rows, slabs),
        tensor_map(x, Axis(tokens, row, tiling.tokens), Axis(1, x.nbytes, 1), slabs),
        shared=tiling.shared_bytes,
    )
    return out


@functools.cache
def _choose_tiling(
    tokens: int, shape: tuple[int, int], gated: bool, multiprocessors: int
) -> Tiling:
    """As many blocks as fill the GPU evenly."""
    (all_rows, features), (capacity, depth) = shape, (64, 2) if tokens <= 64 else (128, 1)
    # Two blocks on a multiprocessor hide each other's start and end, but read x twice as often.
    neighbours = 2 if capacity == 64 and features <= 2 * all_rows else 1
    splits = 1 if all_rows >= 96 * multiprocessors else 2
    tiles_a_wave = multiprocessors * neighbours // splits
    waves, step = ceil_div(all_rows, tiles_a_wave * _MOST_ROWS // neighbours), 16 if gated else 8
    rows = step * ceil_div(all_rows, step * tiles_a_wave * waves)
    stages = _RING_BYTES // (neighbours * depth * (rows + capacity) * _SLAB_ROW_BYTES)
    return Tiling(capacity, rows, splits, depth, min(stages, _MOST_STAGES))


def _spec(layer: Linear, tiling: Tiling) -> KernelSpec:
    return spec("linear/linear_hopper.cu", "linear_hopper", layer.weight.dtype, *tiling)
