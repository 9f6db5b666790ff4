"""Passes TensorRT's log to `logging`, and puts its error messages into our exceptions.

TensorRT expects one logger in a process, alive to the end. So there is one, and it sends each
message wherever the calling thread has asked.
"""

import contextlib
import functools
import logging
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from pyruntime.engine.library import tensorrt

default_logger = logging.getLogger("pyruntime.tensorrt")
default_logger.addHandler(logging.NullHandler())  # errors are raised, so need no printing too

# By tensorrt.ILogger.Severity: INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE.
_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


class _Route(threading.local):
    def __init__(self) -> None:
        self.logger: Any = default_logger
        self.errors: deque[str] = deque(maxlen=16)


_route = _Route()


@functools.cache
def tensorrt_logger() -> Any:
    """The ILogger to give to builders, parsers and runtimes."""
    base: Any = tensorrt().ILogger

    class Forwarder(base):
        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS[int(severity)]
            if level >= logging.ERROR:
                _route.errors.append(message)
            _route.logger.log(severity if isinstance(_route.logger, base) else level, message)

    return Forwarder()


@contextlib.contextmanager
def logging_to(logger: Any = None) -> Iterator[None]:
    """Send this thread's messages to a logger, `logging`'s or TensorRT's. Forget old errors."""
    previous, _route.logger = _route.logger, logger or default_logger
    _route.errors.clear()
    try:
        yield
    finally:
        _route.logger = previous


def explain(failure: str) -> str:
    """One line: `failure`, and the first error that TensorRT logged. Later ones follow from it."""
    cause = _route.errors[0] if _route.errors else "TensorRT gave no reason"
    _route.errors.clear()
    return f"{failure}: {' '.join(cause.split())}"
