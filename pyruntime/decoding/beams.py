"""The results of a beam search, traced back through the choices that it made."""

from typing import NamedTuple

import numpy as np

from pyruntime.decoding.report import FINISH_REASONS
from pyruntime.decoding.settings import FinishReason
from pyruntime.kernels.decoder_state import PARENT_BITS, Finish

_Link = tuple[int, float]


class Beam(NamedTuple):
    tokens: list[int]  # new ones only, without an end token
    log_probs: list[float]
    cum_log_prob: float  # counts the end token
    score: float  # cum_log_prob / steps ** length_penalty
    finish_reason: FinishReason
    source_beams: list[int]  # for each step, the beam whose logits gave the token


class _Ending(NamedTuple):
    last: _Link
    steps: int
    reason: FinishReason
    cum_log_prob: float
    score: float


def best_beams(rows: np.ndarray, hypotheses: np.ndarray, trail: np.ndarray) -> list[Beam]:
    """The beams of one request, best first, from its ROW, HYPOTHESIS and LINK records."""
    request = rows[0]
    links: list[list[_Link]] = trail.reshape(-1, len(rows)).tolist()
    endings = [
        _Ending(last, steps, FinishReason[Finish(finish).name], total, score)
        for last, steps, finish, total, score in hypotheses[: request["num_hypotheses"]].tolist()
    ]
    if request["finish"] in (Finish.RUNNING, Finish.ERROR):  # cut short: live beams compete
        reason = FINISH_REASONS[request["finish"]] or FinishReason.CANCELLED
        if not links:
            return [Beam([], [], 0.0, 0.0, reason, [])]
        totals = rows["cum_log_prob"]
        scores = totals / np.float32(len(links)) ** request["length_penalty"]
        endings += [
            _Ending(last, len(links), reason, total, score)
            for last, total, score in zip(links[-1], totals.tolist(), scores.tolist(), strict=True)
            if total > -np.inf
        ]
    endings.sort(key=lambda ending: -ending.score)
    return [_trace(ending, links) for ending in endings[: len(rows)]]


def _trace(ending: _Ending, links: list[list[_Link]]) -> Beam:
    parent_mask = 2**PARENT_BITS - 1
    path = [ending.last]
    for step in reversed(range(ending.steps - 1)):
        path.append(links[step][path[-1][0] & parent_mask])
    path.reverse()
    output = path[:-1] if ending.reason is FinishReason.END_ID else path
    return Beam(
        tokens=[packed >> PARENT_BITS for packed, _ in output],
        log_probs=[log_prob for _, log_prob in output],
        cum_log_prob=ending.cum_log_prob,
        score=ending.score,
        finish_reason=ending.reason,
        source_beams=[packed & parent_mask for packed, _ in path],
    )
