"""Launches cuda_src/linear/packed_hopper.cu, the fused quantised layer for larger batches."""

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels import linear_hopper
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.expert_tiles import ONE_TILE, ExpertTiles
from pyruntime.kernels.linear_hopper import Tiling
from pyruntime.kernels.loader import KernelSpec, Target, current_target, spec
from pyruntime.kernels.packed_matrix import code_bits, is_regular, matrix_struct, matrix_type
from pyruntime.kernels.tensor_map import Axis, tensor_map

_CAPACITIES, _ROWS = (16, 32, 64, 128, 256), 128
_MOST_SPLITS = 3  # larger clusters leave multiprocessors idle
_RING_BYTES = 220 << 10  # of all the blocks on one multiprocessor


def max_tokens(layer: Linear, target: Target) -> int:
    """Beyond this, unpacking the weights for cuBLAS is faster."""
    return 1024 if linear_hopper.suits(layer, target) and is_regular(layer.weight) else 0


def specs(layer: Linear, target: Target, most_tokens: int) -> list[KernelSpec]:
    most_tokens = min(most_tokens, max_tokens(layer, target))
    counts = {min(count, most_tokens) for count in (*_CAPACITIES, *range(128, most_tokens, 128))}
    return [
        _spec(layer, *_choose_tiling(count, layer, target.multiprocessors))
        for count in sorted((counts | {most_tokens}) - {0})
    ]


def linear(
    x: Array, layer: Linear, residual: Array | None, delta: Array | None, out: Array | None
) -> Array:
    """The whole of a `layer` that has no norm, for at most `max_tokens`."""
    tiling, neighbours = _choose_tiling(len(x), layer, current_target().multiprocessors)
    return _launch(tiling, neighbours, x, layer, residual, delta, out, ONE_TILE)


def expert_spec(layer: Linear, tokens: int, target: Target) -> KernelSpec:
    return _spec(layer, *_expert_tiling(tokens, layer), experts=True)


def expert_linear(x: Array, layer: Linear, out: Array, tiles: ExpertTiles) -> None:
    _launch(*_expert_tiling(tiles.tokens, layer), x, layer, None, None, out, tiles)


def _launch(
    tiling: Tiling,
    neighbours: int,
    x: Array,
    layer: Linear,
    residual: Array | None,
    delta: Array | None,
    out: Array | None,
    tiles: ExpertTiles,
) -> Array:
    codes, bits = layer.weight.codes, code_bits(layer.weight)
    row_bytes = codes.shape[1]
    weight_map = tensor_map(
        codes,
        *linear_hopper.row_axes(layer, row_bytes, tiling, tiles),
        Axis(1, codes.nbytes, 1),
        first=Axis(row_bytes // 2, 2, 64 * tiling.depth * bits // 16),
    )
    kernel = _spec(layer, tiling, neighbours, tiles is not ONE_TILE)
    return linear_hopper.launch(
        *(kernel, tiling, bits, x, layer, residual, delta, out, tiles),
        *(weight_map, matrix_struct(layer.weight)),
    )


def _choose_tiling(tokens: int, layer: Linear, multiprocessors: int) -> tuple[Tiling, int]:
    """And how many blocks share a multiprocessor."""
    capacity = next((count for count in _CAPACITIES if count >= tokens), _CAPACITIES[-1])
    tiles, bits = ceil_div(len(layer.weight), _ROWS), code_bits(layer.weight)
    if tokens > 128 and tiles * ceil_div(tokens, 128) <= multiprocessors:
        capacity = 128  # the larger would leave multiprocessors idle
    blocks = tiles * ceil_div(tokens, capacity)
    neighbours = 2 if blocks > multiprocessors and capacity <= 64 else 1
    depth = 4 if bits == 4 and capacity <= 64 and neighbours == 1 else 2
    splits = max(1, min(multiprocessors // blocks, _MOST_SPLITS))
    return _with_stages(Tiling(capacity, _ROWS, splits, depth, 0), bits, neighbours)


def _expert_tiling(tokens: int, layer: Linear) -> tuple[Tiling, int]:
    capacity = min(count for count in _CAPACITIES if count >= tokens)
    neighbours = 2 if capacity <= 64 else 1
    return _with_stages(Tiling(capacity, _ROWS, 1, 2, 0), code_bits(layer.weight), neighbours)


def _with_stages(tiling: Tiling, bits: int, neighbours: int) -> tuple[Tiling, int]:
    stages = _RING_BYTES // (neighbours * tiling.stage_bytes(bits))
    return tiling._replace(stages=min(stages, 8)), neighbours


def _spec(layer: Linear, tiling: Tiling, neighbours: int, experts: bool = False) -> KernelSpec:
    matrix = matrix_type(layer.weight)
    return spec("linear/packed_hopper.cu", "packed_hopper", matrix, *tiling, neighbours, experts)
