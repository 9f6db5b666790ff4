"""All that passes between callers and the step loop: commands down, and token events up.

Both are plain data that can be pickled, so a process boundary can stand between the two sides.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from pyruntime.decoding.beams import Beam
from pyruntime.decoding.settings import FinishReason
from pyruntime.models.update import WeightSource
from pyruntime.requests.job import Job


class WeightUpdate(NamedTuple):
    number: int
    source: WeightSource
    jobs_before: int  # of the same commands


@dataclass
class Commands:
    """What has been asked since the last step. Rank 0 sends it on to the other ranks."""

    jobs: list[Job] = field(default_factory=list)
    endings: dict[int, FinishReason] = field(default_factory=dict)  # by request id
    acknowledged: dict[int, int] = field(default_factory=dict)  # tokens read of each paced job
    # These two are confirmed by their numbers.
    warm_ups: list[int] = field(default_factory=list)
    weight_updates: list[WeightUpdate] = field(default_factory=list)
    close: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())


class ModelLogProbs(NamedTuple):
    """At one position, before temperature, penalties and masks."""

    token: int
    log_prob: float
    top: dict[int, float]  # best first


class PromptScores(NamedTuple):
    """For each of a job's scored tokens."""

    log_probs: list[float]
    top: list[dict[int, float]]  # as many as its top_log_probs, and at least one


class TokenEvent(NamedTuple):
    """What one step did for one request. A request's last event has a finish reason."""

    request_id: int
    tokens: list[int]  # without an end token; none for beams, which come whole at the end
    log_probs: list[float]
    cum_log_prob: float
    finish_reason: FinishReason | None = None
    error: str | None = None
    beams: list[Beam] | None = None  # best first
    context_logits: np.ndarray | None = None  # [prompt, vocabulary], with the first token
    generation_logits: list[np.ndarray] | None = None  # [tokens, vocabulary] for each beam
    model_log_probs: list[ModelLogProbs] | None = None  # for each token, and for an end token
    prompt_scores: PromptScores | None = None  # with the first token
    # In the last event. The time is time.perf_counter()'s, which processes share.
    cached_tokens: int = 0
    started_at: float | None = None


class PlainTokens(NamedTuple):
    """As columns, the events that hold one token and nothing else, which most do."""

    request_ids: Sequence[int] = ()
    tokens: Sequence[int] = ()
    log_probs: Sequence[float] = ()
    cum_log_probs: Sequence[float] = ()


@dataclass(slots=True)
class StepEvents:
    """What one step did for all requests. For each, a plain token comes before other events."""

    plain: PlainTokens = PlainTokens()
    others: list[TokenEvent] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.plain.tokens) + len(self.others)

    def __reduce__(self) -> tuple[object, ...]:
        """Bare tuples pickle several times faster than named ones."""
        return _from_tuples, (tuple(self.plain), list(map(tuple, self.others)))


def _from_tuples(plain: tuple[Any, ...], others: list[tuple[Any, ...]]) -> StepEvents:
    return StepEvents(PlainTokens._make(plain), list(map(TokenEvent._make, others)))


class Channel(Protocol):
    """The step loop's view of its callers."""

    def take(self, wait: bool) -> Commands: ...

    def deliver(self, events: StepEvents) -> None:
        """This must be quick, and must not fail."""

    def confirm(self, number: int) -> None:
        """That warm-up or update of the weights has been done."""

    def fail_all(self, error: BaseException) -> None:
        """The loop has died."""
