"""The report of a step as the tensors of StatefulGptDecoder."""

import numpy as np

from pyruntime.kernels.decoder_state import (
    REPORT_COUNT,
    REPORT_TOKENS,
    ROW,
    DecoderState,
    Finish,
    Indirection,
    Outputs,
    Step,
    records,
)
from pyruntime.reference.decoder_state import entries


def publish_outputs(
    state: DecoderState, rows: np.ndarray, out: Outputs, cache: Indirection | None
) -> None:
    """Write what the last step did to `out` and `cache`. Entry i of `rows` is i or -1."""
    stored, used = records(state.rows, ROW)[: len(rows)], rows >= 0
    out.num_finished[0] = np.count_nonzero(~used | (stored["finish"] != Finish.RUNNING))
    out.cum_log_probs[:] = np.where(used, stored["cum_log_prob"], 0)
    out.lengths[:] = np.where(used, stored["length"], 0)
    if out.caller_lengths is not None:
        out.caller_lengths[:] = out.lengths
    out.new_tokens[:] = out.fill
    for _, index, row in entries(state, Step(rows)):
        count = state.report[REPORT_COUNT, index] if len(out.new_tokens) else 0
        length = row["length"]
        lines = state.report[REPORT_TOKENS : REPORT_TOKENS + 2 * count, index]
        out.new_tokens[:count, index] = lines[::2]
        if row["width"] == 1:
            out.log_probs[index, length - count : length] = lines[1::2].view(np.float32)
        if cache is not None:
            _follow_parent(cache, row, index, state.parents[index], advanced=count > 0)


def _follow_parent(
    cache: Indirection, row: np.void, index: int, parent: int, advanced: bool
) -> None:
    source, target, window, sinks = cache
    newest, slots = row["length"] - 1, min(row["length"], window)
    from_first = row["width"] == 1 or (advanced and newest == row["prompt_length"])
    target[index, :slots] = 0 if from_first else source[parent, :slots]
    if advanced:
        slot = newest if newest < window else sinks + (newest - sinks) % (window - sinks)
        target[index, slot] = index - row["first"]
