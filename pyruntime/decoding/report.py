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
    def __init__(self, lines: np.ndarray) -> None:
        self._integers = lines.T
        self._floats = lines.view(np.float32).T

    def of(self, row: int) -> RowReport:
        """The report of a row that the step served."""
        integers, floats = self._integers[row].tolist(), self._floats[row].tolist()
        end = REPORT_TOKENS + 2 * integers[REPORT_COUNT]
        return RowReport(
            integers[REPORT_TOKENS:end:2],
            floats[REPORT_TOKENS + 1 : end : 2],
            floats[REPORT_CUM_LOG_PROB],
            FINISH_REASONS[integers[REPORT_FINISH]],
        )
