"""Launches cuda_src/merge.cu."""

import functools
import math

import numpy as np

from pyruntime.kernels.launch import RepeatedLaunch
from pyruntime.kernels.loader import KernelSpec, load, spec
from pyruntime.memory.cuda import cupy
from pyruntime.operands import Array, ceil_div

_SMALL_GRID_THREADS = 16_384  # up to here, small blocks reach more multiprocessors
_FILLING_THREADS = 131_072  # about what it takes to keep memory busy
# (shards that a lane asks for at once, lanes that share a vector)
_LAYOUTS = ((4, 1), (4, 2), (4, 4), (4, 8), (8, 8))


def specs(in_dtype: np.dtype, out_dtype: np.dtype) -> list[KernelSpec]:
    return [spec("merge.cu", "merge", in_dtype, out_dtype, 2, *layout) for layout in _LAYOUTS]


def merge(
    outputs: Array,
    stats: Array,
    axis: int,
    merged: Array,
    merged_stats: Array | None = None,
    scale: float = 1.0,
) -> None:
    """Join the shards along `axis` of `stats`, which is [..., 2] or, as log-sum-exps, [..., 1]."""
    if merged.size:
        gpu, stream = merged.data.device_id, cupy.cuda.get_current_stream().ptr
        launch = plan(gpu, stream, outputs.dtype, merged.dtype, stats.shape, axis, merged.size)
        stats_address = 0 if merged_stats is None else merged_stats.data.ptr
        launch.queue(merged.data.ptr, stats_address, outputs.data.ptr, stats.data.ptr, scale)


@functools.lru_cache(maxsize=1024)
def plan(
    _gpu: int,
    stream: int,
    in_dtype: np.dtype,
    out_dtype: np.dtype,
    stats_shape: tuple[int, ...],
    axis: int,
    elements: int,
) -> RepeatedLaunch:
    """The launch for these shapes. It takes the addresses of `merge`'s four arrays, and `scale`."""
    shards, inner = stats_shape[axis], math.prod(stats_shape[axis + 1 : -1])
    heads, vectors = math.prod(stats_shape[:axis]) * inner, elements * in_dtype.itemsize // 16
    fitting = [each for each in _LAYOUTS if each[1] == 1 or vectors * each[1] <= _FILLING_THREADS]
    batch, ways = next((each for each in fitting if math.prod(each) >= shards), fitting[-1])
    kernel = load(spec("merge.cu", "merge", in_dtype, out_dtype, stats_shape[-1], batch, ways))
    is_small_grid = vectors * ways <= _SMALL_GRID_THREADS
    threads = 128 if is_small_grid else 256
    blocks = ceil_div(vectors * ways, threads)
    fixed = (shards, inner, vectors // heads, heads, is_small_grid)
    return RepeatedLaunch(kernel, stream, blocks, threads, (None, None, None, None, 1.0), fixed)
