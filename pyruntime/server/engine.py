"""The engine's process: the model and its step loop, behind a socket. link.py starts it."""

import contextlib
import ctypes
import dataclasses
import gc
import logging
import os
import select
import signal
import socket
import sys
import time
from collections import deque
from typing import Any

from pyruntime.errors import PyruntimeError
from pyruntime.executor.executor import UnthreadedExecutor, connect
from pyruntime.executor.messages import Commands, StepEvents
from pyruntime.frontend.client import open_tokenizer
from pyruntime.frontend.structure import AnswerStructure
from pyruntime.lora.adapter import Adapter
from pyruntime.requests.job import Job
from pyruntime.server.wire import Failed, FrameReader, Loaded, Warm, frame

logger = logging.getLogger("pyruntime.server")

_REPORT_SECONDS = 0.1  # between statistics, which are also the sign of life
_READ_BYTES = 1 << 16
_PR_SET_PDEATHSIG = 1


class Pipe:
    """Sending never waits: what the socket has no room for goes out with a later call."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket, self._frames, self._unsent = connection, FrameReader(), bytearray()
        self._received: deque[Any] = deque()

    def send(self, message: object) -> None:
        self._unsent += frame(message)
        self._write()

    def receive(self, seconds: float | None) -> Any:
        """The next message, or None if there is none yet. Raises EOFError at the end."""
        self._write()
        if not self._received:
            writers = [self._socket] if self._unsent else []
            if select.select([self._socket], writers, [], seconds)[0]:
                self._read()
        return self._received.popleft() if self._received else None

    def send_last(self, message: object) -> None:
        self._socket.setblocking(True)
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(self._unsent + frame(message))

    def _write(self) -> None:
        if self._unsent:
            with contextlib.suppress(BlockingIOError, ConnectionError):  # reading finds the end
                del self._unsent[: self._socket.send(self._unsent)]

    def _read(self) -> None:
        try:
            while data := self._socket.recv(_READ_BYTES):
                self._received.extend(self._frames.feed(data))
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        raise EOFError


class PipeChannel:
    """The step loop's `Channel`."""

    def __init__(self, pipe: Pipe, executor: UnthreadedExecutor) -> None:
        self._pipe, self._executor = pipe, executor
        self._adapters: dict[bytes, Adapter] = {}
        self._reported_at = 0.0

    def take(self, wait: bool) -> Commands:
        merged = Commands()
        while True:
            waits = wait and not merged
            if waits or time.monotonic() > self._reported_at + _REPORT_SECONDS:
                self._pipe.send(self._executor.statistics())
                self._reported_at = time.monotonic()
            commands = self._pipe.receive(_REPORT_SECONDS if waits else 0)
            if commands is not None:
                merged.jobs += map(self._with_adapter, commands.jobs)
                merged.endings |= commands.endings
                merged.warm_ups += commands.warm_ups
            elif not waits:
                return merged

    def deliver(self, events: StepEvents) -> None:
        self._pipe.send(events)

    def confirm(self, number: int) -> None:
        self._pipe.send(Warm())

    def fail_all(self, error: BaseException) -> None:
        if isinstance(error, EOFError):  # the front end has gone
            return
        if isinstance(error, PyruntimeError | OSError | MemoryError):
            self._pipe.send_last(Failed(str(error) or type(error).__name__))
        else:
            logger.error("the engine failed", exc_info=error)
            self._pipe.send_last(Failed(f"{type(error).__name__}: {error}"))

    def _with_adapter(self, job: Job) -> Job:
        """An adapter's weights come only with its first job."""
        if job.adapter is None:
            return job
        adapter = self._adapters.setdefault(job.adapter.digest, job.adapter)
        return dataclasses.replace(job, adapter=adapter)


def _serve(pipe: Pipe) -> None:
    while (load := pipe.receive(None)) is None:
        pass
    try:
        executor = UnthreadedExecutor(load.model, **load.settings)
        _, limits, _, stored, masks = connect(executor)
        length = limits.max_sequence_length
        pipe.send(Loaded(stored.folder, limits.dtype, length, limits.cache, limits.cache_frames))
        if tokenizer := open_tokenizer(stored):
            AnswerStructure(tokenizer, None, limits.vocab_size, masks).build_compiler()
    except (PyruntimeError, OSError, MemoryError) as error:
        pipe.send_last(Failed(str(error) or type(error).__name__))
        return
    gc.freeze()  # a full collection would otherwise walk the whole model between two steps
    executor.run(PipeChannel(pipe, executor))


def main() -> None:
    # A signal to the whole group must leave the engine running while the front end drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # The socket's end would go unnoticed during loading, or in a step that is stuck.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.basicConfig(format="%(message)s")
    if os.getppid() == int(sys.argv[2]):
        with contextlib.suppress(EOFError):
            _serve(Pipe(socket.socket(fileno=int(sys.argv[1]))))


if __name__ == "__main__":
    main()
