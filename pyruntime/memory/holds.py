"""Keeps objects alive for as long as queued GPU work may touch them.

No thread watches the GPU: a later call into this module lets go of whatever has finished.
"""

import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from pyruntime.memory.cuda import cupy

_CAPTURE_IMPLICIT = 906  # cudaErrorStreamCaptureImplicit
_HOLDS_SHARING_AN_EVENT = 128
_BYTES_SHARING_AN_EVENT = 64 << 20

_lock = threading.RLock()  # re-entrant: a finalizer that runs under it may itself hold something
_sweeping = threading.Lock()
# (event, objects) in stream order for each (GPU, stream), so a busy stream delays no other.
_queues: dict[tuple[int, int], deque[tuple[Any, object]]] = defaultdict(deque)
# By GPU. Making and destroying an event costs more than the rest of a hold.
_spare_events: dict[int, list[Any]] = defaultdict(list)
# (GPU, stream, object) of each ended lease or shared hold that has no event yet.
_returned: deque[tuple[int, Any, object]] = deque()
_bytes_since_sweep = 0
_last_addresses: tuple[int, ...] = ()
_calls_without_a_hold = itertools.count(1)


def hold(stream: Any, *objects: object) -> Any:
    """Keep `objects` until the work now queued on `stream` has ended; return that event.

    The stream belongs to the current GPU, and is not capturing.
    """
    keep(stream, objects)
    return stream.record(cupy.cuda.Event(disable_timing=True))


def keep(stream: Any, objects: object) -> None:
    """`hold`, for a caller that needs no event."""
    with _lock:
        _sweep()
        _enqueue(cupy.cuda.runtime.getDevice(), stream, objects)


def keep_for_a_while(
    gpu: int, stream: Any, objects: object, addresses: tuple[int, ...], nbytes: int
) -> None:
    """`keep`, also in a capture. The less memory they add, the more calls share one event.

    `addresses` and `nbytes` are those of the whole allocations that `objects` keep alive.
    """
    global _bytes_since_sweep, _last_addresses
    if addresses != _last_addresses:  # new views of the same buffers add none
        _bytes_since_sweep += nbytes
    if len(_returned) < _HOLDS_SHARING_AN_EVENT and _bytes_since_sweep < _BYTES_SHARING_AN_EVENT:
        _returned.append((gpu, stream, objects))
    elif not is_capturing(stream):
        with _lock:
            if _returned:  # the sweep will record an event anyway
                _returned.append((gpu, stream, objects))
                _sweep()
            else:
                _sweep()
                _enqueue(gpu, stream, objects)
    _last_addresses = addresses


def keep_beyond(holder: object, gpu: int, stream: Any, objects: object, nbytes: int) -> None:
    """Keep `objects` while `holder` lives, and then until the work queued on `stream` has ended."""
    weakref.finalize(holder, _give_back, gpu, [stream], objects, nbytes).atexit = False


def release_now_and_then() -> None:
    """For a call that holds nothing, in a loop that may call nothing else of ours."""
    is_turn = not next(_calls_without_a_hold) % _HOLDS_SHARING_AN_EVENT
    if is_turn or _bytes_since_sweep >= _BYTES_SHARING_AN_EVENT:
        release_finished()


def release_finished(wait: bool = False) -> None:
    """Let go of everything whose work has ended. With `wait`, first wait for all that work."""
    # Asking about an event would spoil a capture in one of the strict modes.
    if not (_queues or _returned) or is_capturing(cupy.cuda.get_current_stream()):
        return
    with _lock:
        _sweep()
        pending = [queue[-1][0] for queue in list(_queues.values()) if queue] if wait else []
    for event in pending:
        event.synchronize()
    if pending:
        with _lock:
            _sweep()


def is_capturing(stream: Any) -> bool:
    """Whether `stream` is being captured, or is the default stream and barred by a capture."""
    try:
        return bool(stream.is_capturing())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _CAPTURE_IMPLICIT:
            raise
        return True


class Lease:
    """Stands between arrays and the owner of their memory.

    When the last array has gone, the owner is still held until the work queued on `streams`, and
    on the stream that is current then, has ended. Its `nbytes` then hasten the next sweep.
    """

    __array_interface__: dict[str, Any]  # set for host memory, to make the lease an array's base

    def __init__(self, owner: object, gpu: int, streams: Iterable[Any], nbytes: int) -> None:
        # Not __del__: in a garbage cycle, the streams would be destroyed along with the lease.
        weakref.finalize(self, _end_lease, owner, gpu, tuple(streams), nbytes).atexit = False


def _end_lease(owner: object, gpu: int, streams: tuple[Any, ...], nbytes: int) -> None:
    _give_back(gpu, {*streams, cupy.cuda.get_current_stream(gpu)}, owner, nbytes)


def _give_back(gpu: int, streams: Iterable[Any], owner: object, nbytes: int) -> None:
    # This may run in the middle of anything, a capture included, so it queues no GPU work.
    global _bytes_since_sweep
    _bytes_since_sweep += nbytes
    for stream in streams:
        _returned.append((gpu, stream, owner))


def _enqueue(gpu: int, stream: Any, objects: object) -> None:
    spare = _spare_events[gpu]
    event = spare.pop() if spare else cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    _queues[gpu, stream.ptr].append((event, objects))


def _sweep() -> None:
    global _bytes_since_sweep, _last_addresses
    if not _sweeping.acquire(False):
        return  # called by a finalizer, from inside a sweep
    try:
        for key, queue in list(_queues.items()):
            while queue and queue[0][0].done:
                _spare_events[key[0]].append(queue.popleft()[0])
            if not queue:
                del _queues[key]
        _bytes_since_sweep, _last_addresses = 0, ()
        # Letting go may end further leases, and the current stream may be gone by the next sweep.
        postponed = 0
        while len(_returned) > postponed:
            postponed = _settle_returned()
    finally:
        _sweeping.release()


def _settle_returned() -> int:
    """Gives the number of entries that a capture has postponed."""
    postponed = 0
    by_stream: dict[tuple[int, Any], list[object]] = defaultdict(list)
    for _ in range(len(_returned)):
        gpu, stream, owner = _returned.popleft()
        by_stream[gpu, stream].append(owner)
    try:
        while by_stream:
            (gpu, stream), owners = by_stream.popitem()
            if not _settle(gpu, stream, owners):
                _returned.append((gpu, stream, owners))
                postponed += 1
    finally:  # one stream's failure must not free what the others still use
        _returned.extend((*place, owners) for place, owners in by_stream.items())
    return postponed


def _settle(gpu: int, stream: Any, owner: object) -> bool:
    # Here that handle may mean another thread's stream. The legacy stream follows them all.
    is_per_thread = stream == cupy.cuda.Stream.ptds
    follower = cupy.cuda.Stream.null if is_per_thread else stream
    with cupy.cuda.Device(gpu):
        if is_capturing(follower):
            return False
        if is_per_thread or not stream.done:
            _enqueue(gpu, follower, owner)
    return True
