"""Makes the grammars' token masks in threads of their own, while the forward pass runs."""

import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyruntime.decoding.grammar import GrammarCompiler, MaskRequest
from pyruntime.executor.plan import Chunk
from pyruntime.executor.sequence import Sequence

# int32 [1 + drafts, words], with a bit for each allowed token; or the reason that there is none.
Mask = np.ndarray | str

_POLL_SECONDS = 0.0005


@dataclass(eq=False)
class _Progress:
    """One sequence's matcher, which only the thread that works on `mask` may touch."""

    consumed: int  # tokens that the matcher has been given, the prompt counted
    drafts: list[int] = field(default_factory=list)
    matcher: Any = None
    mask: "futures.Future[dict[_Progress, Mask]]" = field(default_factory=futures.Future)

    def is_for(self, chunk: Chunk) -> bool:
        return (self.consumed, self.drafts) == (len(chunk.sequence.tokens), chunk.drafts or [])


class MaskMaker:
    """Only rank 0 uses one. Its threads start with the first grammar."""

    compiler: GrammarCompiler  # whoever sends the first job with a grammar sets it

    def __init__(self) -> None:
        # Apart, so that a grammar that is slow to compile delays no other's masks.
        self._starting = futures.ThreadPoolExecutor(4, "pyruntime grammars")
        self._stepping = futures.ThreadPoolExecutor(1, "pyruntime masks")
        self._progress: dict[Sequence, _Progress] = {}
        self.late: set[Sequence] = set()

    def start(self, sequence: Sequence, grammar: str) -> None:
        def first_mask() -> dict[_Progress, Mask]:
            progress.matcher = self.compiler.matcher(grammar)
            return self._fill({progress: []})

        progress = self._progress[sequence] = _Progress(sequence.prompt_length)
        progress.mask = self._starting.submit(first_mask)

    def forget(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self.late.discard(sequence)
            if progress.matcher is None:
                progress.mask.cancel()
            del progress.mask  # its result refers back, and that cycle would keep the matcher

    def request(self, chunks: list[Chunk]) -> None:
        """Begin the masks for the tokens that these chunks yield. The earlier ones are known."""
        new_tokens = {}
        for chunk in chunks:
            progress, tokens = self._progress[chunk.sequence], chunk.sequence.tokens
            if progress.mask.done() and not progress.is_for(chunk):
                new_tokens[progress] = tokens[progress.consumed :].tolist()
                progress.consumed, progress.drafts = len(tokens), chunk.drafts or []
        if new_tokens:
            batch = self._stepping.submit(self._fill, new_tokens)
            for progress in new_tokens:
                progress.mask = batch

    def gather(
        self, chunks: list[Chunk], patience: float, is_device_idle: Callable[[], bool]
    ) -> dict[int, Mask]:
        """The masks by row. Those that would keep the device waiting too long are left out."""
        pending = {self._progress[chunk.sequence].mask for chunk in chunks}
        deadline = time.perf_counter() + patience
        while pending and not (time.perf_counter() > deadline and is_device_idle()):
            pending = futures.wait(pending, _POLL_SECONDS).not_done
        masks = {}
        for chunk in chunks:
            progress = self._progress[chunk.sequence]
            if not (progress.mask.done() and progress.is_for(chunk)):
                self.late.add(chunk.sequence)
            else:
                fault = progress.mask.exception()
                masks[chunk.row] = repr(fault) if fault else progress.mask.result()[progress]
        return masks

    def take_ready(self, wait: bool) -> list[int]:
        """The ids of the late requests whose masks have come. `wait` waits a moment for one."""
        pending = {sequence: self._progress[sequence].mask for sequence in self.late}
        if wait:
            futures.wait(pending.values(), 4 * _POLL_SECONDS, futures.FIRST_COMPLETED)
        ready = [sequence for sequence, mask in pending.items() if mask.done()]
        self.late.difference_update(ready)
        return [sequence.job.request_id for sequence in ready]

    def close(self) -> None:
        for threads in (self._starting, self._stepping):
            threads.shutdown(wait=False, cancel_futures=True)

    def _fill(self, new_tokens: dict[_Progress, list[int]]) -> dict[_Progress, Mask]:
        requests, rows = [], 0
        for progress, tokens in new_tokens.items():
            requests.append(MaskRequest(progress.matcher, tokens, progress.drafts, rows))
            rows += 1 + len(progress.drafts)
        out = np.empty((rows, self.compiler.mask_words), np.int32)
        errors = self.compiler.fill_masks(requests, out)
        return {
            progress: errors.get(index, out[request.first_row :][: 1 + len(request.drafts)])
            for index, (progress, request) in enumerate(zip(new_tokens, requests, strict=True))
        }
