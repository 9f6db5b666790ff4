"""The caller's end of a submitted request."""

import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from pyruntime.executor.response import Response


class RequestHandle:
    """Iterate it, with `for` or `async for`, for the responses as they come."""

    def __init__(self, request_id: int, cancel: Callable[["RequestHandle"], None]) -> None:
        self.request_id = request_id
        self._cancel = cancel
        # Enter the lock itself: Ctrl-C can strike inside a Condition's `with`, and leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._unread: deque[Response] = deque()
        self._result: Response | None = None
        self._wakers: list[Callable[[], object]] = []

    @property
    def done(self) -> bool:
        return self._result is not None

    def result(self, timeout: float | None = None) -> Response:
        """Wait for the final response, which here holds all the tokens. May raise TimeoutError."""
        with self._lock:
            result = self._changed.wait_for(lambda: self._result, timeout)
        if result is None:
            raise TimeoutError(f"request {self.request_id} did not finish in {timeout} s")
        return result

    def cancel(self) -> None:
        """Stop the request soon. It still gets a final response, with the tokens so far."""
        if not self.done:
            self._cancel(self)

    def __iter__(self) -> Iterator[Response]:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._unread or self.done)
                if not self._unread:
                    return
                response = self._unread.popleft()
            yield response

    async def __aiter__(self) -> AsyncIterator[Response]:
        import asyncio  # slow to import, and only callers that already have it come here

        loop, arrival = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(arrival.set)

        while True:
            with self._lock:
                response = self._unread.popleft() if self._unread else None
                if response is None:
                    if self.done:
                        return
                    arrival.clear()
                    self._wakers.append(wake)
            if response is None:
                await arrival.wait()
            else:
                yield response

    def _deliver(self, response: Response, result: Response | None = None) -> None:
        with self._lock:
            self._unread.append(response)
            self._result = result
            wakers, self._wakers = self._wakers, []
            self._changed.notify_all()
        for wake in wakers:
            wake()
