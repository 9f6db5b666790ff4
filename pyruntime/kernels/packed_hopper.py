"""Launches cuda_src/linear/packed_hopper.cu, the fused quantised layer for larger batches."""

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels import linear_hopper
from pyruntime.kernels.arguments import Linear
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
    codes, bits = layer.weight.codes, code_bits(layer.weight)
    tiling, neighbours = _choose_tiling(len(x), layer, current_target().multiprocessors)
    row_bytes = codes.shape[1]
    weight_map = tensor_map(
        codes,
        *linear_hopper.row_axes(layer, row_bytes, tiling),
        Axis(1, codes.nbytes, 1),
        first=Axis(row_bytes // 2, 2, 64 * tiling.depth * bits // 16),
    )
    return linear_hopper.launch(
        *(_spec(layer, tiling, neighbours), tiling, bits, x, layer, residual, delta, out),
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
    tiling = Tiling(capacity, _ROWS, splits, depth, 0)
    stages = _RING_BYTES // (neighbours * tiling.stage_bytes(bits))
    return tiling._replace(stages=min(stages, 8)), neighbours


def _spec(layer: Linear, tiling: Tiling, neighbours: int) -> KernelSpec:
    matrix = matrix_type(layer.weight)
    return spec("linear/packed_hopper.cu", "packed_hopper", matrix, *tiling, neighbours)
