"""Launches cuda_src/linear/packed_linear.cu, the fused quantised layer for few tokens."""

from typing import NamedTuple

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels import packed_hopper
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.expert_tiles import ONE_TILE, ExpertTiles
from pyruntime.kernels.linear import epilogue_arguments
from pyruntime.kernels.loader import KernelSpec, Target, current_target, load, spec
from pyruntime.kernels.packed_matrix import is_regular, matrix_struct, matrix_type
from pyruntime.memory.cuda import cupy

_SLAB_BYTES, _TILE_ROWS = 128, 16
_MOST_TILES, _STAGES, _STATIC_BYTES = 16, 2, 3 << 10
_RESIDENT_WARPS = {8: 16, 16: 8, 32: 8}  # by tokens: as many as a multiprocessor has registers for


class Tiling(NamedTuple):
    """The kernel's template arguments."""

    tokens: int
    warps: int


def max_tokens(layer: Linear, target: Target) -> int:
    if not is_regular(layer.weight):
        return 0
    return 8 if packed_hopper.max_tokens(layer, target) else 64


def specs(layer: Linear, target: Target) -> list[KernelSpec]:
    counts = [count for count in _RESIDENT_WARPS if count <= max_tokens(layer, target)]
    return [_spec(layer, _choose_tiling(count, layer)) for count in counts]


def linear(
    x: Array, layer: Linear, residual: Array | None, delta: Array | None, out: Array | None
) -> Array:
    """The whole of `layer` for at most `max_tokens`. Its norm, if any, must fold."""
    if out is None:
        out = cupy.empty((len(x), layer.out_features), layer.out_dtype)
    _launch(x, layer, residual, delta, out, ONE_TILE)
    return out


def expert_spec(layer: Linear, tokens: int, target: Target) -> KernelSpec:
    return _spec(layer, _choose_tiling(tokens, layer), experts=True)


def expert_linear(x: Array, layer: Linear, out: Array, tiles: ExpertTiles) -> None:
    _launch(x, layer, None, None, out, tiles)


def _launch(
    x: Array,
    layer: Linear,
    residual: Array | None,
    delta: Array | None,
    out: Array,
    of_experts: ExpertTiles,
) -> None:
    tokens, norm = of_experts.tokens or len(x), layer.norm
    tiling, all_tiles = _choose_tiling(tokens, layer), ceil_div(len(layer.weight), _TILE_ROWS)
    tiles, shared_bytes = _choose_tiles(tokens, all_tiles, of_experts.blocks, tiling)
    load(_spec(layer, tiling, of_experts is not ONE_TILE))(
        (ceil_div(tokens, tiling.tokens), ceil_div(all_tiles, tiles), of_experts.blocks),
        32 * tiling.warps,
        *epilogue_arguments(layer, out, residual, delta),
        *(matrix_struct(layer.weight), x, tokens, tiles),
        *(norm and norm.weight, float(norm.eps if norm else 0), of_experts.struct),
        shared=shared_bytes,
    )


def _choose_tiling(tokens: int, layer: Linear) -> Tiling:
    """As many warps as share a row's slabs evenly."""
    capacity = next((count for count in _RESIDENT_WARPS if count >= tokens), max(_RESIDENT_WARPS))
    slabs = ceil_div(layer.weight.codes.shape[1], _SLAB_BYTES)
    return Tiling(capacity, ceil_div(slabs, ceil_div(slabs, _RESIDENT_WARPS[capacity])))


def _choose_tiles(tokens: int, all_tiles: int, matrices: int, tiling: Tiling) -> tuple[int, int]:
    """A block's tiles, for the fewest and most even waves, and the shared memory that they need."""
    target, neighbours = current_target(), _RESIDENT_WARPS[tiling.tokens] // tiling.warps
    ring_bytes = tiling.warps * _STAGES * _TILE_ROWS * _SLAB_BYTES
    sums_bytes = tiling.warps * min(tokens, tiling.tokens) * _TILE_ROWS * 4
    room = target.max_shared_bytes // neighbours - _STATIC_BYTES - ring_bytes
    most_tiles = min(max(room // sums_bytes, 1), _MOST_TILES)
    blocks = max(target.multiprocessors * neighbours // matrices, 1)
    tiles = ceil_div(all_tiles, blocks * ceil_div(all_tiles, most_tiles * blocks))
    return tiles, ring_bytes + tiles * sums_bytes


def _spec(layer: Linear, tiling: Tiling, experts: bool = False) -> KernelSpec:
    norm = (layer.norm is not None, layer.norm is not None and layer.norm.unit_offset)
    types = (matrix_type(layer.weight), layer.out_dtype)
    return spec("linear/packed_linear.cu", "packed_linear", *types, *norm, *tiling, experts)
