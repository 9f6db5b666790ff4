"""What a step did to each row, as the host sees it."""

from typing import NamedTuple

import numpy as np

from pyruntime.decoding.settings import FinishReason
from pyruntime.kernels.decoder_state import (
    REPORT_COUNT,
    REPORT_CUM_LOG_PROB,
    REPORT_FINISH,
    REPORT_TOKENS,
    Finish,
)

# By the kernels' code.
FINISH_REASONS = tuple(FinishReason[code.name] if code else None for code in Finish)


class RowReport(NamedTuple):
    tokens: list[int]  # added to the output, so without an end token
    log_probs: list[float]
    cum_log_prob: float  # counts the end token
    finish_reason: FinishReason | None


class StepReport:
    """Ask it only about rows that the step served."""

    def __init__(self, lines: np.ndarray) -> None:
        self._integers, self._floats = lines, lines.view(np.float32)

    def of(self, row: int) -> RowReport:
        integers, floats = self._integers[:, row].tolist(), self._floats[:, row].tolist()
        end = REPORT_TOKENS + 2 * integers[REPORT_COUNT]
        return RowReport(
            integers[REPORT_TOKENS:end:2],
            floats[REPORT_TOKENS + 1 : end : 2],
            floats[REPORT_CUM_LOG_PROB],
            FINISH_REASONS[integers[REPORT_FINISH]],
        )

    def are_running(self, rows: np.ndarray) -> np.ndarray:
        return np.logical_not(self._integers[REPORT_FINISH][rows])

    def first_tokens(self, rows: np.ndarray) -> tuple[list[int], list[float], list[float]]:
        """For rows that each gained one: the tokens, their log probs and the cumulative ones."""
        return (
            self._integers[REPORT_TOKENS][rows].tolist(),
            self._floats[REPORT_TOKENS + 1][rows].tolist(),
            self._floats[REPORT_CUM_LOG_PROB][rows].tolist(),
        )
