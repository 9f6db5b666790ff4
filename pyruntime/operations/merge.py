"""Joining attention over shards of the keys into attention over all of them."""

import math
from typing import Any

import numpy as np

from pyruntime.errors import InvalidArgument
from pyruntime.kernels import merge as kernel
from pyruntime.kernels.launch import RepeatedLaunch
from pyruntime.memory.arrays import check_writable, is_gpu_array
from pyruntime.memory.cuda import cupy
from pyruntime.memory.dlpack import as_array
from pyruntime.memory.holds import keep_for_a_while
from pyruntime.memory.streams import keep_until_done, lasts_while_held
from pyruntime.operands import BFLOAT16, FLOAT16, FLOAT32, Array
from pyruntime.operations.bound_merge import Key, bind_if_repeated, bindings
from pyruntime.operations.checks import (
    check_dense,
    check_dtype,
    check_shape,
    finite_number,
    on_gpu,
    whole_number,
)
from pyruntime.reference import merge as twin

_MAX_RESULT_BYTES = 2**35  # the kernel numbers its 16-byte vectors with 32 bits
_MAX_CHECKED_LAYOUTS = 1024
Shape = tuple[int, ...]

_checked_layouts: dict[object, tuple[RepeatedLaunch, Shape, int]] = {}


def helix_post_process(
    gathered_o: Any, gathered_stats: Any, scale: float = 1.0, *, out: Any = None
) -> Array:
    """Merge the ranks' partial attention into [tokens, heads * head_size], times `scale`.

    `gathered_o` is [cp_size, tokens, heads * head_size], float16 or bfloat16, and holds each
    shard's normalised output. `gathered_stats` is [cp_size, tokens, heads, 2], float32, and holds
    its largest score and its sum of exp(score - largest). Sum 0 or max -inf marks an empty shard.
    """
    o, stats = gathered_o, gathered_stats
    bound_merge = bindings.get(key := (id(o), id(stats), id(out)))
    if bound_merge and (result := bound_merge(o, stats, scale, out)) is not None:
        return result
    scale = finite_number(scale, "scale")
    if is_gpu_array(o) and is_gpu_array(stats) and (out is None or is_gpu_array(out)):
        return _merge_on_gpu(key, o, stats, scale, out)  # as_array would show in its time
    o, stats = as_array(o, "gathered_o"), as_array(stats, "gathered_stats")
    out = None if out is None else as_array(out, "out")
    if on_gpu(gathered_o=o, gathered_stats=stats, out=out):
        return helix_post_process(o, stats, scale, out=out)  # a Buffer's array may be bound
    _check_gathered(o, stats, out)
    out = np.empty(o.shape[1:], o.dtype) if out is None else out
    twin.merge(o, stats, 0, out, None, scale)
    return out


def _merge_on_gpu(key: Key, o: Array, stats: Array, scale: float, out: Array | None) -> Array:
    """A decode loop repeats a few layouts, and waits for the host. So each is checked only once."""
    cuda, o_data, stats_data, dtype = cupy.cuda, o.data, stats.data, o.dtype
    gpu, o_address = cuda.runtime.getDevice(), o_data.ptr
    o_block, stats_block = o_data.mem, stats_data.mem
    blocks: tuple[int, ...] = (o_block.ptr, stats_block.ptr)
    held_bytes = o_block.size + stats_block.size
    # `flags` and `strides` would each build an object, where `_c_contiguous` is a field.
    is_dense = o._c_contiguous and stats._c_contiguous and not o_address % 16
    is_usable = is_dense and o_data.device_id == stats_data.device_id == gpu
    stream = cuda.get_current_stream(gpu)
    layout: tuple[object, ...] = (gpu, stream.ptr, dtype, o.shape, stats.dtype, stats.shape)
    if out is not None:
        memory = out.data
        is_usable &= out._c_contiguous and not memory.ptr % 16 and memory.device_id == gpu
        layout += (out.dtype, out.shape)
        blocks, held_bytes = (*blocks, memory.mem.ptr), held_bytes + memory.mem.size
    if not is_usable or (known := _checked_layouts.get(layout)) is None:
        _check_gathered(o, stats, out)
        if not (size := math.prod(shape := o.shape[1:])):
            return cupy.empty(shape, dtype) if out is None else out
        if len(_checked_layouts) >= _MAX_CHECKED_LAYOUTS:
            _checked_layouts.clear()
        launch = kernel.plan(gpu, stream.ptr, dtype, dtype, stats.shape, 0, size)
        known = _checked_layouts[layout] = (launch, shape, size * dtype.itemsize)
    launch, shape, out_bytes = known
    if out is None:  # a new result needs no hold: its pool follows the stream
        memory = cuda.alloc(out_bytes)
    launch.queue(memory.ptr, 0, o_address, stats_data.ptr, scale)
    if lasts_while_held(stream):
        keep_for_a_while(gpu, stream, (o, stats, out), blocks, held_bytes)
        bind_if_repeated(key, o, stats, out, launch, stream)
    else:
        keep_until_done(o, stats, out)
    array = cupy.ndarray  # as in NumPy, __init__ would add nothing
    return array.__new__(array, shape, dtype, memory) if out is None else out


def merge_attention_states(o: Any, stats: Any, *, cp_dim: int = 0) -> tuple[Array, Array]:
    """Merge the shards along axis `cp_dim`. The result is again a state, so merges can be chained.

    `stats` is float32 [cp, tokens, heads, n], [tokens, cp, heads, n] or [tokens, heads, cp, n],
    where n is 2 for (max, sum) and 1 for the natural log-sum-exp. `o` is float16, bfloat16 or
    float32, with the same first three axes and then the head size. Unless `cp_dim` is 2, its last
    two axes may be joined.
    """
    o, stats = as_array(o, "o"), as_array(stats, "stats")
    is_gpu = on_gpu(o=o, stats=stats)
    cp_dim = whole_number(cp_dim, "cp_dim", 0, 2)
    check_dtype(o.dtype, "o", [FLOAT16, BFLOAT16, FLOAT32])
    check_dtype(stats.dtype, "stats", [FLOAT32])
    if stats.ndim != 4 or stats.shape[3] not in (1, 2):
        raise InvalidArgument(
            "stats: expected four axes, the last of 2 (max, sum) or 1 (log-sum-exp), "
            f"got {list(stats.shape)}"
        )
    shared_axes = 2 if o.ndim == 3 and cp_dim < 2 else 3
    if o.shape[:-1] != stats.shape[:shared_axes]:
        raise InvalidArgument(
            f"o: expected the first three axes of stats, {list(stats.shape[:3])}, and then the "
            f"head size, got {list(o.shape)}"
        )
    shape, stats_shape = (a.shape[:cp_dim] + a.shape[cp_dim + 1 :] for a in (o, stats))
    _check_heads("o", shape, o.dtype, stats.shape[2] if shared_axes == 2 else 1)
    check_dense(o, "o", 16)
    check_dense(stats, "stats")
    empty = cupy.empty if is_gpu else np.empty
    merged, merged_stats = empty(shape, o.dtype), empty(stats_shape, FLOAT32)
    (kernel if is_gpu else twin).merge(o, stats, cp_dim, merged, merged_stats)
    if is_gpu:
        keep_until_done(o, stats)
    return merged, merged_stats


def _check_gathered(o: Array, stats: Array, out: Array | None) -> None:
    on_gpu(gathered_o=o, gathered_stats=stats, out=out)
    check_shape(stats.shape, "gathered_stats", cp_size=None, tokens=None, heads=None, max_and_sum=2)
    cp_size, tokens, heads, _ = stats.shape
    check_shape(o.shape, "gathered_o", cp_size=cp_size, tokens=tokens, features=None)
    check_dtype(o.dtype, "gathered_o", [FLOAT16, BFLOAT16])
    check_dtype(stats.dtype, "gathered_stats", [FLOAT32])
    _check_heads("gathered_o", o.shape[1:], o.dtype, heads)
    check_dense(o, "gathered_o", 16)
    check_dense(stats, "gathered_stats")
    if out is not None:
        check_dtype(out.dtype, "out", [o.dtype])
        check_shape(out.shape, "out", tokens=tokens, features=o.shape[2])
        check_dense(out, "out", 16)
        check_writable(out, "out")


def _check_heads(name: str, result_shape: Shape, dtype: np.dtype, heads_in_row: int) -> None:
    features = result_shape[-1]
    if heads_in_row == 0 or features % heads_in_row:
        raise InvalidArgument(
            f"{name}: expected a last axis that {heads_in_row} heads divide, got {features}"
        )
    head_size, step = features // heads_in_row, 16 // dtype.itemsize
    if head_size == 0 or head_size % step:
        raise InvalidArgument(
            f"{name}: expected a head size that is a multiple of {step} (16 bytes), got {head_size}"
        )
    if (size := math.prod(result_shape) * dtype.itemsize) > _MAX_RESULT_BYTES:
        raise InvalidArgument(
            f"{name}: expected at most {_MAX_RESULT_BYTES:,} bytes a shard, got {size:,}"
        )
