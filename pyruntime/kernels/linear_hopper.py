"""Launches cuda_src/linear/linear_hopper.cu, the fused layer for the batches of a decode step."""

import functools
from typing import NamedTuple

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.expert_tiles import ONE_TILE, ExpertTiles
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

    def stage_bytes(self, weight_bits: int) -> int:
        weights = self.depth * self.rows * _SLAB * weight_bits // 8
        return 1024 * ceil_div(weights, 1024) + self.depth * self.tokens * _SLAB_ROW_BYTES

    def shared_bytes(self, weight_bits: int) -> int:
        sums = self.tokens * (64 * ceil_div(self.rows, 64) + 4) * 4
        return (
            max(self.stages * self.stage_bytes(weight_bits), 1024 * ceil_div(sums, 1024))
            + 16 * self.stages
        )


def suits(layer: Linear, target: Target) -> bool:
    return target.hopper and not layer.float32_output and layer.weight.shape[1] % _SLAB == 0


def max_tokens(layer: Linear, target: Target) -> int:
    """Beyond this cuBLAS is faster. A gated layer goes further: cuBLAS needs a second kernel."""
    return (128 if layer.gated else 64) if suits(layer, target) else 0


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
    shape, multiprocessors = layer.weight.shape, current_target().multiprocessors
    tiling = _choose_tiling(len(x), shape, layer.gated, multiprocessors)
    return _launch_plain(tiling, x, layer, residual, delta, out, ONE_TILE)


def expert_spec(layer: Linear, tokens: int, target: Target) -> KernelSpec:
    return _spec(layer, _expert_tiling(tokens), experts=True)


def expert_linear(x: Array, layer: Linear, out: Array, tiles: ExpertTiles) -> None:
    _launch_plain(_expert_tiling(tiles.tokens), x, layer, None, None, out, tiles)


def _launch_plain(
    tiling: Tiling,
    x: Array,
    layer: Linear,
    residual: Array | None,
    delta: Array | None,
    out: Array | None,
    tiles: ExpertTiles,
) -> Array:
    weight, slabs = layer.weight, Axis(x.shape[1] // _SLAB, _SLAB_ROW_BYTES, tiling.depth)
    weight_map = tensor_map(weight, *row_axes(layer, weight.strides[0], tiling, tiles), slabs)
    kernel = _spec(layer, tiling, tiles is not ONE_TILE)
    return launch(kernel, tiling, 16, x, layer, residual, delta, out, tiles, weight_map)


def row_axes(
    layer: Linear, row_bytes: int, tiling: Tiling, tiles: ExpertTiles
) -> tuple[Axis, Axis]:
    """The axes along which a tile takes its gates, and then their up projections."""
    columns, halves = layer.out_features, 1 + layer.gated
    across_halves = Axis(halves * tiles.experts, columns * row_bytes, halves)
    return Axis(columns, row_bytes, tiling.rows // halves), across_halves


def launch(
    kernel: KernelSpec,
    tiling: Tiling,
    weight_bits: int,
    x: Array,
    layer: Linear,
    residual: Array | None,
    delta: Array | None,
    out: Array | None,
    tiles: ExpertTiles,
    weight_map: tuple[int, ...],
    *further: tuple[object, ...],
) -> Array:
    """Any kernel that is built on linear_hopper.cuh."""
    tokens, features = x.shape
    if out is None:
        out = cupy.empty((tokens, layer.out_features), x.dtype)
    slabs = Axis(features // _SLAB, _SLAB_ROW_BYTES, tiling.depth)
    rows = Axis(tokens, features * x.itemsize, tiling.tokens)
    token_blocks = ceil_div(tiles.tokens or tokens, tiling.tokens)
    load(kernel)(
        (tiling.splits * token_blocks, ceil_div(len(layer.weight), tiling.rows), tiles.blocks),
        128 * ceil_div(tiling.rows, 64) + (128 if tiling.tokens > 128 else 32),
        *epilogue_arguments(layer, out, residual, delta),
        *(tokens, slabs.size, weight_map, tensor_map(x, rows, Axis(1, x.nbytes, 1), slabs)),
        *(tiles.struct, *further),
        shared=tiling.shared_bytes(weight_bits),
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


def _expert_tiling(tokens: int) -> Tiling:
    """Two blocks share a multiprocessor, since an expert's rows are short."""
    capacity, rows = 64 if tokens <= 64 else 128, 128
    return Tiling(capacity, rows, 1, 1, _RING_BYTES // (2 * (rows + capacity) * _SLAB_ROW_BYTES))


def _spec(layer: Linear, tiling: Tiling, experts: bool = False) -> KernelSpec:
    return spec("linear/linear_hopper.cu", "linear_hopper", layer.weight.dtype, *tiling, experts)
