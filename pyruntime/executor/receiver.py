"""Collects one request's token events, and lets threads and tasks wait for them.

Nothing here takes a lock, so a reader never delays the step loop, and Ctrl-C leaves none held.
"""

import contextlib
import numbers
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from pyruntime.errors import InvalidArgument
from pyruntime.executor.messages import ModelLogProbs, PromptScores, TokenEvent


class CallbackThread(Protocol):
    """An event loop, or anything else that runs callbacks."""

    def call_soon_threadsafe(self, callback: Callable[..., object], /, *arguments: Any) -> Any: ...


class Listener(NamedTuple):
    callback: Callable[[], object]
    thread: CallbackThread | None = None  # without one, it is called in the step loop


class Receiver:
    """The step loop appends, and readers follow.

    `check_may_wait` raises where a wait would hang. `owner` is kept alive: it is the executor.
    """

    def __init__(
        self,
        request_id: int,
        check_may_wait: Callable[[], None],
        owner: object,
        keep_events: bool = False,
    ) -> None:
        self.request_id, self._check_may_wait, self._owner = request_id, check_may_wait, owner
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.logits: list[np.ndarray] = []
        self.context_logits: np.ndarray | None = None
        self.model_log_probs: list[ModelLogProbs] = []
        self.prompt_scores: PromptScores | None = None
        self.submitted_at = self.ended_at = 0.0
        self.first_token_at: float | None = None
        self.events: list[TokenEvent] | None = [] if keep_events else None
        self.last: TokenEvent | None = None  # once it has ended
        self.listeners: list[Listener] = []  # of every event
        self._end_listeners: list[Listener] = []

    def receive_token(self, token: int, log_prob: float, cum_log_prob: float) -> list[Listener]:
        """`receive` for a plain token, which is never a request's first or last."""
        self.log_probs.append(log_prob)
        self.tokens.append(token)
        if self.events is not None:
            self.events.append(TokenEvent(self.request_id, [token], [log_prob], cum_log_prob))
        return self.listeners

    def receive(self, event: TokenEvent) -> list[Listener]:
        """Returns those to wake."""
        if self.first_token_at is None and (event.tokens or event.beams):
            self.first_token_at = time.perf_counter()
        self.log_probs += event.log_probs
        self.model_log_probs += event.model_log_probs or ()
        self.prompt_scores = self.prompt_scores or event.prompt_scores
        self.tokens += event.tokens
        if event.context_logits is not None:
            self.context_logits = event.context_logits
        if event.generation_logits and not event.beams:
            self.logits += event.generation_logits
        if self.events is not None:
            self.events.append(event)
        if event.finish_reason is None:
            return self.listeners
        self.ended_at, self.last = time.perf_counter(), event
        listeners, self.listeners = self.listeners, []
        return listeners + self._end_listeners

    def wait_for_end(self, timeout: float | None = None) -> TokenEvent:
        seconds = checked_timeout(timeout)
        deadline = None if seconds is None else time.monotonic() + seconds
        if self.last is None and seconds != 0:
            self._wait(self._end_listeners, lambda: False, deadline)
        if self.last is None:
            raise TimeoutError(f"request {self.request_id} did not finish in {timeout} s")
        return self.last

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Or until the request has ended."""
        if self.last is None and not is_ready():
            self._wait(self.listeners, is_ready, None)

    async def until(self, is_ready: Callable[[], bool] | None = None) -> None:
        """Like `wait_until`, for a task. Without `is_ready`, it waits for the end."""
        import asyncio  # slow to import, and only callers that already have it come here

        woken = asyncio.Event()
        listeners = self.listeners if is_ready else self._end_listeners
        with _listening(listeners, Listener(woken.set, asyncio.get_running_loop())):
            while self.last is None and not (is_ready and is_ready()):
                self._check_may_wait()
                await woken.wait()
                woken.clear()

    def _wait(
        self, listeners: list[Listener], is_ready: Callable[[], bool], deadline: float | None
    ) -> None:
        self._check_may_wait()
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        with _listening(listeners, Listener(lambda: woken.put(None))):
            while self.last is None and not is_ready():
                try:
                    woken.get(timeout=deadline and max(deadline - time.monotonic(), 0))
                except queue.Empty:
                    return


def wake(listeners: Iterable[Listener]) -> None:
    """Each thread is woken once, however many of its listeners there are."""
    by_thread = defaultdict(list)
    for callback, thread in listeners:
        by_thread[thread].append(callback)
    for thread, callbacks in by_thread.items():
        if thread is None:
            _call_all(callbacks)
        else:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                thread.call_soon_threadsafe(_call_all, callbacks)


def _call_all(callbacks: list[Callable[[], object]]) -> None:
    for callback in callbacks:
        callback()


@contextlib.contextmanager
def _listening(listeners: list[Listener], listener: Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def checked_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real) or timeout != timeout:
        raise InvalidArgument(f"timeout: expected seconds or None, got {timeout!r:.40}")
    return max(float(timeout), 0) if timeout < threading.TIMEOUT_MAX / 2 else None
