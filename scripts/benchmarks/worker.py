"""Runs sections in a second process, and replaces it after a failure.

A fault on the GPU spoils the whole process, and a hung kernel can only be ended from outside.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

from scripts.benchmarks.results import Record, Result
from scripts.benchmarks.sections import SECTIONS


class SectionFailed(Exception):
    pass


def run_sections(names: list[str], flags: argparse.Namespace, record: Record) -> None:
    remaining = deque(names)
    while remaining:
        with contextlib.closing(_Worker(flags)) as worker:
            while remaining:
                name, start = remaining.popleft(), time.perf_counter()
                try:
                    worker.run(name, record)
                except SectionFailed as failure:
                    record.failures[name] = str(failure)
                    print(f"{name} failed: {failure}", flush=True)
                    break
                finally:
                    record.seconds[name] = round(time.perf_counter() - start, 1)
                    record.save()
                    print(f"{name} took {record.seconds[name]} s", flush=True)
                if SECTIONS[name].slows_its_process:
                    break


class _Worker:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._patience, context = flags.patience, multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, flags))
        self._process.start()
        far_end.close()

    def run(self, name: str, record: Record) -> None:
        self._pipe.send(name)
        while (message := self._receive()) is not None:
            if isinstance(message, SectionFailed):
                raise message
            if isinstance(message, Result):
                print(message, flush=True)
                record.results.append(message)
            elif not record.machine:
                print(message, flush=True)
                record.machine = message
            record.save()

    def close(self) -> None:
        """Also ends what it has started, such as a server."""
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self) -> Any:
        if not self._pipe.poll(self._patience):
            raise SectionFailed(f"no result came in {self._patience:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            raise SectionFailed(f"its process ended with {self._process.exitcode}") from None


def _serve(pipe: Connection, flags: argparse.Namespace) -> None:
    """Answers each name with the machine, the results, and then None or the failure."""
    os.setpgrp()
    while True:
        name = pipe.recv()
        try:
            pipe.send(_machine())
            for result in SECTIONS[name].run(flags):
                pipe.send(result)
            _free_memory()
        except Exception:
            pipe.send(SectionFailed(traceback.format_exc()))
        else:
            pipe.send(None)


def _machine() -> dict[str, Any]:
    import cupy

    from scripts.benchmarks.timing import copy_bandwidth

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return {"card": card, "copy_bytes_a_second": copy_bandwidth()}


def _free_memory() -> None:
    import cupy

    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
