"""Merges of buffers that outlive their calls, which need neither checks nor a hold each time."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pyruntime.kernels.launch import RepeatedLaunch
from pyruntime.memory.cuda import cupy
from pyruntime.memory.holds import Lease
from pyruntime.operands import Array

# Takes (o, stats, scale, out). It gives None, and does nothing, where the binding does not apply.
BoundMerge = Callable[[Array, Array, float, Array | None], Array | None]

_MAX_BINDINGS = 1024


class Binding(NamedTuple):
    merge: BoundMerge
    lease: Lease  # on the arrays' memory: the arrays themselves must be free to go
    watchers: list[weakref.ref[Array]]


# By the ids of o, stats and out. An entry leaves as soon as one of these arrays is dropped.
bindings: dict[tuple[int, int, int], Binding] = {}


def bind(o: Array, stats: Array, out: Array | None, launch: RepeatedLaunch, stream: Any) -> None:
    """Remember a call that has passed its checks."""
    if len(bindings) >= _MAX_BINDINGS:
        bindings.clear()
    key, arrays = (id(o), id(stats), id(out)), [o, stats] if out is None else [o, stats, out]
    bindings[key] = Binding(
        _prepare(o, stats, launch, stream),
        Lease([array.data for array in arrays], o.data.device_id, [stream]),
        [weakref.ref(array, partial(bindings.pop, key)) for array in arrays],
    )


def _prepare(o: Array, stats: Array, launch: RepeatedLaunch, stream: Any) -> BoundMerge:
    gpu, handle, o_address, stats_address = o.data.device_id, stream.ptr, o.data.ptr, stats.data.ptr
    o_shape, stats_shape, shape, dtype = o.shape, stats.shape, o.shape[1:], o.dtype
    out_bytes = shape[0] * shape[1] * dtype.itemsize
    current_gpu, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
    allocate, array, new_array = cupy.cuda.alloc, cupy.ndarray, cupy.ndarray.__new__

    def merge(o: Array, stats: Array, scale: float, out: Array | None) -> Array | None:
        if current_gpu() != gpu or current_stream(gpu) is not stream:
            return None
        # The shape is all that can change in an array.
        if o.shape != o_shape or stats.shape != stats_shape:
            return None
        if out is not None and out.shape != shape:
            return None
        memory = allocate(out_bytes) if out is None else out.data
        launch.queue(handle, (memory.ptr, 0, o_address, stats_address, scale))
        return new_array(array, shape, dtype, memory) if out is None else out

    return merge
