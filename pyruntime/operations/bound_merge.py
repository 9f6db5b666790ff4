"""Merges of buffers that outlive their calls, which need neither checks nor a hold each time."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from pyruntime.kernels.launch import RepeatedLaunch
from pyruntime.memory.cuda import cupy
from pyruntime.memory.holds import keep_beyond, release_now_and_then
from pyruntime.operands import Array
from pyruntime.operations.checks import finite_number

# Takes (o, stats, scale, out). It gives None, and does nothing, where the binding does not apply.
BoundMerge = Callable[[Array, Array, float, Array | None], Array | None]
Key = tuple[int, int, int]  # the ids of o, stats and out

_MAX_KEYS = 1024

bindings: dict[Key, BoundMerge] = {}  # an entry leaves as soon as one of its arrays is dropped
_seen: dict[Key, object] = {}


def bind_if_repeated(
    key: Key, o: Array, stats: Array, out: Array | None, launch: RepeatedLaunch, stream: Any
) -> None:
    """Note a call that has passed its checks. Binding a temporary would only cost time."""
    # New arrays get the ids of dropped ones, but never their weak references.
    references = weakref.ref(o), weakref.ref(stats), None if out is None else weakref.ref(out)
    if _seen.pop(key, None) != references:
        if len(_seen) >= _MAX_KEYS:
            _seen.clear()
        _seen[key] = references
        return
    if len(bindings) >= _MAX_KEYS:
        bindings.clear()
    arrays = [o, stats] if out is None else [o, stats, out]
    blocks = [array.data.mem for array in arrays]  # the arrays themselves must be free to go
    merge = _prepare(o, stats, launch, stream)
    keep_beyond(merge, o.data.device_id, stream, blocks, sum(block.size for block in blocks))
    vars(merge)["watchers"] = [weakref.ref(array, partial(bindings.pop, key)) for array in arrays]
    bindings[key] = merge


def _prepare(o: Array, stats: Array, launch: RepeatedLaunch, stream: Any) -> BoundMerge:
    gpu, o_address, stats_address = o.data.device_id, o.data.ptr, stats.data.ptr
    o_shape, stats_shape, shape, dtype = o.shape, stats.shape, o.shape[1:], o.dtype
    out_bytes = shape[0] * shape[1] * dtype.itemsize
    current_gpu, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
    allocate = cupy.cuda.alloc
    # With `_init`, this is what cupy.ndarray() does, less its Python frame and subclass hooks.
    blank_array = partial(cupy.ndarray.__base__.__new__, cupy.ndarray)

    def merge(o: Array, stats: Array, scale: float, out: Array | None) -> Array | None:
        if current_gpu() != gpu or current_stream(gpu) is not stream:
            return None
        # The shape is all that can change in an array.
        if o.shape != o_shape or stats.shape != stats_shape:
            return None
        if out is not None and out.shape != shape:
            return None
        scale = finite_number(scale, "scale")
        release_now_and_then()
        if out is None:
            memory, out = allocate(out_bytes), blank_array()
            out._init(shape, dtype, memory)
        else:
            memory = out.data
        write, start = launch.steps  # launch.queue, less a frame
        write(memory.ptr, 0, o_address, stats_address, scale)
        if status := start():
            raise launch.error(status)
        return out

    return merge
