"""The callers' side of the step loop: it queues their commands, and routes events back to them."""

import contextlib
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from pyruntime.decoding.settings import FinishReason
from pyruntime.errors import InvalidArgument, PyruntimeError, QueueFull
from pyruntime.executor.limits import Limits
from pyruntime.executor.messages import Commands, StepEvents, TokenEvent, WeightUpdate
from pyruntime.executor.receiver import Listener, Receiver, wake
from pyruntime.lora.tasks import TaskCache
from pyruntime.models.update import WeightSource
from pyruntime.requests.job import Job

LOOP_FAILURE = "the step loop failed"


class Dispatcher:
    def __init__(self, limits: Limits, rank: int) -> None:
        self._capacity, self._rank = limits.max_queue_size, rank
        self._tasks = TaskCache(limits.max_adapters)
        # Re-entrant, because dropping a stream or an executor may come here from anywhere.
        # Enter the lock itself: Ctrl-C can strike inside a Condition's `with`, and leave it held.
        self._lock = threading.RLock()
        self._commanded = threading.Condition(self._lock)  # the loop waits on this one
        self._answered = threading.Condition(self._lock)  # and callers on this
        self._commands = Commands()
        self._in_flight: dict[int, tuple[Receiver, int | None]] = {}  # with its lora_task_id
        self._call_numbers, self._confirmed = itertools.count(), set[int]()
        self._partly_submitted: set[object] = set()
        self._closed_because: str | None = None
        self._process = os.getpid()
        self._loop_thread: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._in_flight)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def submit(self, jobs: Sequence[tuple[Job, Receiver]], wait: bool) -> None:
        """Accept the jobs together, so that they can share a step. `wait` waits for room.

        After any exception, the caller must `end` them all.
        """
        self._check_process()
        self.check_rank()
        with self._lock:
            for job, receiver in jobs:
                while wait and len(self) >= self._capacity and not self._closed_because:
                    self.check_may_wait()
                    self._answered.wait()
                self._accept(job, receiver)

    def end(self, receiver: Receiver, reason: FinishReason = FinishReason.CANCELLED) -> None:
        """End a request soon, if it is in flight."""
        if receiver.last is None and not self.is_forked:
            with self._lock:
                if self._in_flight.get(receiver.request_id, (None,))[0] is receiver:
                    self._commands.endings.setdefault(receiver.request_id, reason)
                    self._commanded.notify()

    def acknowledge(self, receiver: Receiver, tokens: int) -> None:
        """Let a paced job go on, now that this many of its tokens have been read."""
        with self._lock:
            self._commands.acknowledged[receiver.request_id] = tokens
            self._commanded.notify()

    def warm_up(self) -> None:
        self._call(lambda number: self._commands.warm_ups.append(number))

    def update_weights(self, source: WeightSource) -> None:
        def command(number: int) -> None:
            self._answered.wait_for(lambda: not self._partly_submitted or self._closed_because)
            commands = self._commands
            commands.weight_updates.append(WeightUpdate(number, source, len(commands.jobs)))

        self.check_rank()
        self._call(command)

    @contextlib.contextmanager
    def same_weights(self) -> Iterator[None]:
        """No update comes between the jobs of this block, even if they have to wait for room."""
        call = object()
        try:
            self._partly_submitted.add(call)
            yield
        finally:
            self._partly_submitted.discard(call)
            if not self.is_forked:
                with self._lock:
                    self._answered.notify_all()

    def close(self, reason: str) -> None:
        with self._lock:
            self._closed_because = self._closed_because or reason
            self._commands.close = True
            self._commanded.notify()
            self._answered.notify_all()

    def check_may_wait(self) -> None:
        self._check_process()
        if threading.current_thread() is self._loop_thread:
            raise PyruntimeError(
                "a callback cannot wait for its own executor, whose step loop is running it"
            )

    # The step loop's side: see `Channel`.

    def take(self, wait: bool) -> Commands:
        with self._lock:
            self._loop_thread = threading.current_thread()
            if wait:
                self._commanded.wait_for(lambda: self._commands)
            commands, self._commands = self._commands, Commands()
            return commands

    def deliver(self, events: StepEvents) -> None:
        listeners: list[Listener] = []
        for request_id, token, log_prob, cum_log_prob in zip(*events.plain, strict=True):
            receiver, _ = self._in_flight[request_id]
            listeners += receiver.receive_token(token, log_prob, cum_log_prob)
        for event in events.others:
            if event.finish_reason is None:
                receiver, _ = self._in_flight[event.request_id]
            else:
                with self._lock:
                    receiver, _ = self._in_flight.pop(event.request_id)
                    self._commands.endings.pop(event.request_id, None)  # spare the id's next user
                    self._answered.notify_all()
            listeners += receiver.receive(event)
        wake(listeners)

    def confirm(self, number: int) -> None:
        with self._lock:
            self._confirmed.add(number)
            self._answered.notify_all()

    def fail_all(self, error: BaseException) -> None:
        reason = f"{LOOP_FAILURE}: {type(error).__name__}: {error}"
        self.close(reason)
        ends = [TokenEvent(id_, [], [], 0, FinishReason.ERROR, reason) for id_ in self._in_flight]
        self.deliver(StepEvents(others=ends))

    def _call(self, command: Callable[[int], None]) -> None:
        """Give a numbered command, and wait until it is confirmed."""
        self.check_may_wait()
        with self._lock:
            self._check_open()
            command(number := next(self._call_numbers))
            self._commanded.notify()
            self._answered.wait_for(lambda: number in self._confirmed or self._closed_because)
            self._confirmed.discard(number)
            self._check_open()

    def _accept(self, job: Job, receiver: Receiver) -> None:
        self._check_open()
        if job.request_id in self._in_flight:
            raise InvalidArgument(f"request_id: {job.request_id} is already in flight")
        if len(self) >= self._capacity:
            raise QueueFull(f"the queue is full: {self._capacity} requests (max_queue_size)")
        if job.lora_task_id is not None:
            in_use = (task_id for _, task_id in self._in_flight.values())
            adapter = self._tasks.resolve(job.lora_task_id, job.adapter, in_use)
            job = dataclasses.replace(job, adapter=adapter)
        receiver.submitted_at = time.perf_counter()
        self._in_flight[job.request_id] = receiver, job.lora_task_id
        self._commands.jobs.append(job)
        self._commanded.notify()

    def _check_open(self) -> None:
        if self._closed_because:
            raise PyruntimeError(self._closed_because)

    def check_rank(self) -> None:
        if self._rank:
            raise PyruntimeError(f"only rank 0 takes requests, and this is rank {self._rank}")

    def _check_process(self) -> None:
        if self.is_forked:
            raise PyruntimeError(
                "this process was forked after the model was loaded, and a fork has no step loop: "
                "load the model in the child, or start it with multiprocessing's spawn method"
            )
