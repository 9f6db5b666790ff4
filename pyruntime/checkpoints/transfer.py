"""Moves tensors from mapped files to a device through a small ring of staging chunks.

Threads read, transpose and convert the next pieces while the GPU copies the earlier ones. Nothing
runs on the GPU but copies and their `then`, so loading a 16-bit model compiles no kernel.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyruntime.checkpoints.tensors import Tensor
from pyruntime.dtypes import FLOAT32, Array
from pyruntime.errors import InvalidArgument
from pyruntime.memory.device import Device
from pyruntime.memory.pinned_ring import pinned_empty

CHUNK_BYTES = 4 << 20
MAX_READERS = 8


@dataclass(frozen=True)
class Copy:
    tensor: Tensor
    source: np.ndarray  # a view of the tensor, with any strides
    target: Array  # contiguous, and of the same shape
    then: Callable[[], object] | None = None  # queued behind it, and ahead of the next copy

    def pieces(self, max_bytes: int) -> Iterator["Copy"]:
        step = max_bytes // self.row_bytes
        for start in range(0, len(self.source), step):
            rows = slice(start, start + step)
            then = self.then if rows.stop >= len(self.source) else None
            yield Copy(self.tensor, self.source[rows], self.target[rows], then)

    @property
    def row_bytes(self) -> int:
        return int(self.target.nbytes) // len(self.source)


class _Chunk:
    """Staging memory, pinned for a GPU, that is filled and sent in turns."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        self._memory = (pinned_empty if device.is_gpu else np.empty)((nbytes,), np.uint8)
        self._sent: Any = None

    def claim(self, target: Array) -> np.ndarray:
        """Room for `target`'s values, once the chunk's last contents have left."""
        if self._sent is not None:
            self._sent.synchronize()
        return self._memory[: target.nbytes].view(target.dtype).reshape(target.shape)

    def send(self, target: Array) -> None:
        if self._device.is_gpu:
            stream = self._device.stream
            target.data.copy_from_host_async(self._memory.ctypes.data, target.nbytes, stream)
            self._sent = stream.record()
        else:
            target[...] = self.claim(target)


def num_readers() -> int:
    return min(MAX_READERS, len(os.sched_getaffinity(0)))


def transfer(copies: list[Copy], device: Device, advance: Callable[[int], object]) -> None:
    """Make the copies, report the bytes of each piece to `advance`, and wait for the last."""
    copies = [copy for copy in copies if copy.source.size]
    chunk_bytes = max([CHUNK_BYTES, *(copy.row_bytes for copy in copies)])
    count = num_readers()
    # Two more chunks than readers: those are on their way to the device.
    ring = deque(_Chunk(device, chunk_bytes) for _ in range(count + 2))
    reading: deque[tuple[Future[None], _Chunk, Copy]] = deque()

    def send_oldest() -> None:
        filled, chunk, piece = reading.popleft()
        filled.result()
        chunk.send(piece.target)
        if piece.then:
            piece.then()
        ring.append(chunk)
        advance(piece.target.nbytes)

    try:
        with ThreadPoolExecutor(count, "pyruntime-load") as readers:
            for piece in (piece for copy in copies for piece in copy.pieces(chunk_bytes)):
                if len(reading) == count:
                    send_oldest()
                chunk = ring.popleft()
                filled = readers.submit(_read, piece, chunk.claim(piece.target))
                reading.append((filled, chunk, piece))
            while reading:
                send_oldest()
    finally:
        device.synchronize()  # the chunks must outlive the copies from them


def _read(piece: Copy, staging: np.ndarray) -> None:
    if piece.source.dtype == staging.dtype:
        bits = f"u{staging.itemsize}"  # NumPy copies its own types fastest, and without the GIL
        staging.view(bits)[...] = piece.source.view(bits)
    else:
        try:
            with np.errstate(all="ignore", over="raise"):  # only NumPy's own casts report overflow
                staging[...] = piece.source.astype(FLOAT32, copy=False)
        except FloatingPointError as error:
            raise InvalidArgument(
                f"dtype: tensor {piece.tensor.name} has values too large for {staging.dtype}; "
                "use bfloat16"
            ) from error
    piece.tensor.release(piece.source)
