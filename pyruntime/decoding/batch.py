"""The one decoder: rows of requests, with their settings and their progress on the device."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pyruntime.decoding.beams import Beam, best_beams
from pyruntime.decoding.encoding import (
    Draft,
    candidates_per_beam,
    encode_drafts,
    encode_rows,
    encode_words,
)
from pyruntime.decoding.report import RowReport, StepReport
from pyruntime.decoding.row_writes import write_rows
from pyruntime.decoding.sampling import MAX_BEAM_WIDTH
from pyruntime.decoding.settings import DecodeSettings
from pyruntime.dtypes import Array
from pyruntime.errors import InvalidArgument
from pyruntime.kernels import advance_beams, pages, scan_logits, select_tokens
from pyruntime.kernels.decoder_state import (
    CANDIDATE,
    HYPOTHESIS,
    LINK,
    MAX_VOCAB_SIZE,
    REPORT_TOKENS,
    ROW,
    DecoderState,
    Finish,
    RequestArrays,
    Step,
    num_words,
    records,
)
from pyruntime.kernels.loader import KernelSpec
from pyruntime.memory.device import Device
from pyruntime.reference import advance_beams as host_advance_beams
from pyruntime.reference import scan_logits as host_scan_logits
from pyruntime.reference import select_tokens as host_select_tokens

__all__ = ["BatchDecoder", "Beam", "Draft", "RowReport", "Start", "StepReport", "kernel_specs"]

_MAX_ROWS = 65535  # a grid's second dimension


def kernel_specs(logits_dtype: np.dtype, with_beams: bool = True) -> list[KernelSpec]:
    dtype = np.dtype(logits_dtype)
    specs = [*scan_logits.specs(dtype), *select_tokens.specs(dtype), pages.EDIT_TABLE]
    return specs + advance_beams.specs() if with_beams else specs


class Masks(NamedTuple):
    """Which tokens a grammar allows: see `Step`."""

    rows: Array = None
    bits: Array = None


NO_MASKS = Masks()


class Start(NamedTuple):
    """A request and its first row. Tokens beyond the prompt resume a sampling request."""

    row: int
    tokens: Sequence[int]
    prompt_length: int
    settings: DecodeSettings
    cum_log_prob: float = 0.0


class BatchDecoder:
    """Turns logits into tokens, on a GPU or on the host. Use it under `device.activate()`.

    A request of beam width W owns W consecutive rows. Only `beams` and the result of `report`
    wait for the GPU.
    """

    def __init__(
        self,
        device: Device,
        num_rows: int,
        max_sequence_length: int,
        vocab_size: int,
        max_beam_width: int,
    ) -> None:
        for name, value, limit in (
            ("max_batch_size, with every beam counted", num_rows, _MAX_ROWS),
            ("vocab_size", vocab_size, MAX_VOCAB_SIZE),
            ("max_beam_width", max_beam_width, MAX_BEAM_WIDTH),
        ):
            if not 1 <= value <= limit:
                raise InvalidArgument(f"{name}: expected 1 to {limit}, got {value}")
        self._device = device
        self._max_beam_width = max_beam_width
        self._widths = [1] * num_rows
        self._report_depth = 1  # the most tokens that a row can have gained since the last report
        shapes = DecoderState.shapes(num_rows, max_sequence_length, vocab_size)
        arrays = {name: device.empty(*layout) for name, layout in shapes.items()}
        self.state = DecoderState(**arrays, vocab_size=vocab_size)
        # Each row's prompt and output. After an end token or an error, one more id is valid.
        self.ids: Array = self.state.ids
        # For each row that a step served, the row whose history it now continues.
        self.parents: Array = self.state.parents
        unused = np.zeros(num_rows, ROW)
        unused["finish"] = Finish.ERROR
        unused["width"] = 1
        device.write(self.state.rows, unused.view(np.int32))
        device.write(self.parents, np.arange(num_rows, dtype=np.int32))
        gpu = device.is_gpu
        self._scan = scan_logits.scan_logits if gpu else host_scan_logits.scan_logits
        self._select = select_tokens.select_tokens if gpu else host_select_tokens.select_tokens
        self._advance = advance_beams.advance_beams if gpu else host_advance_beams.advance_beams

    @staticmethod
    def state_bytes(num_rows: int, max_sequence_length: int, vocab_size: int) -> int:
        """Word lists, a bias and beams take more, for as long as their request has its rows."""
        shapes = DecoderState.shapes(num_rows, max_sequence_length, vocab_size)
        return sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in shapes.values())

    def start(
        self,
        row: int,
        tokens: Sequence[int],
        prompt_length: int,
        settings: DecodeSettings,
        cum_log_prob: float = 0.0,
    ) -> None:
        self.start_all([Start(row, tokens, prompt_length, settings, cum_log_prob)])

    def start_all(self, starts: Sequence[Start]) -> None:
        """Give each request its rows."""
        row_writes, id_writes = [], []
        for row, tokens, prompt_length, settings, cum_log_prob in starts:
            self._check_start(row, len(tokens), prompt_length, settings)
            self._widths[row] = settings.beam_width
            arrays = self.state.requests[row] = self._request_arrays(settings)
            rows = encode_rows(row, len(tokens), prompt_length, cum_log_prob, settings, arrays)
            ids = np.array(tokens, np.int32)  # a view would stop the caller's array from growing
            for beam, words in enumerate(rows.view(np.int32).reshape(len(rows), -1), row):
                row_writes.append((beam, words))
                id_writes.append((beam, ids))
        write_rows(self._device, self.state.rows, row_writes)
        write_rows(self._device, self.state.ids, id_writes)

    def release(self, row: int) -> None:
        """Free the arrays of the request that starts at `row`. No later step may serve it."""
        self.state.requests.pop(row, None)

    def check_fits(self, prompt_length: int, settings: DecodeSettings) -> None:
        if settings.beam_width > self._max_beam_width:
            raise InvalidArgument(
                f"beam_width: expected at most max_beam_width ({self._max_beam_width}), "
                f"got {settings.beam_width}"
            )
        if prompt_length + settings.max_new_tokens > self.ids.shape[1]:
            raise InvalidArgument(
                f"max_new_tokens: {prompt_length} prompt tokens and {settings.max_new_tokens} new "
                f"ones exceed max_sequence_length ({self.ids.shape[1]})"
            )

    def step(self, logits: Array, rows: Array) -> None:
        """Extend row `rows[i]` by `logits[i]`, skipping entries of -1. A graph can capture this.

        All rows of a beam request must appear, but in its first step only its first row is read.
        """
        self.sample(logits, rows)
        if self._max_beam_width > 1:
            self.advance_beams(rows)

    def sample(self, logits: Array, rows: Array, masks: Masks = NO_MASKS) -> None:
        """The first half of `step`, and all of it if none of the rows is a beam."""
        step = Step(rows, mask_rows=masks.rows, masks=masks.bits)
        self._scan(self.state, step, logits)
        self._select(self.state, step, logits)

    def advance_beams(self, rows: Array) -> None:
        self._advance(self.state, rows)

    def step_with_drafts(
        self, logits: Array, drafts: Sequence[Draft], masks: Masks = NO_MASKS
    ) -> None:
        """Extend each sampling row by its drafts while they hold, and then by one more token.

        Every draft is judged by an ordinary step, so it meets the same penalties, filters and
        random numbers as a token that is drawn without drafts.
        """
        if not drafts:
            return
        upload = self._device.upload
        trials, draft_logits = encode_drafts(drafts, self.state.vocab_size, len(logits))
        arguments = (
            upload(np.array([draft.row for draft in drafts], np.int32)),
            upload(trials.view(np.int32).reshape(len(drafts), -1)),
            None if draft_logits is None else upload(draft_logits),
        )
        rounds = 1 + max(len(draft.tokens) for draft in drafts)
        for index in range(rounds):
            step = Step(*arguments, index, *masks)
            self._scan(self.state, step, logits)
            self._select(self.state, step, logits)
        self._report_depth = max(self._report_depth, rounds)

    def report(self) -> Callable[[], StepReport]:
        """Queue a download of what the last step did. Calling the result waits for it."""
        wait = self._device.download(self.state.report[: REPORT_TOKENS + 2 * self._report_depth])
        self._report_depth = 1
        return lambda: StepReport(wait())

    def beams(self, row: int) -> list[Beam]:
        """The best beams of the search that starts at `row`, finished or not, best first."""
        download, width = self._device.download, self._widths[row]
        owned = slice(row, row + width)
        pending = download(self.state.rows[owned]), download(self.state.hypotheses[owned])
        rows, hypotheses = records(pending[0](), ROW), records(pending[1](), HYPOTHESIS)
        steps = int(rows[0]["length"] - rows[0]["prompt_length"])
        trail = download(self.state.requests[row].trail[:steps])()
        return best_beams(rows, hypotheses, records(trail, LINK))

    def _check_start(
        self, row: int, length: int, prompt_length: int, settings: DecodeSettings
    ) -> None:
        self.check_fits(prompt_length, settings)
        width = settings.beam_width
        if not 0 <= row <= len(self._widths) - width:
            raise InvalidArgument(f"row: expected 0 to {len(self._widths) - width}, got {row}")
        resumable = settings.max_new_tokens - 1 if width == 1 else 0
        if not 0 <= length - prompt_length <= resumable:
            raise InvalidArgument(
                f"tokens: expected {prompt_length} to {prompt_length + resumable}, got {length}"
            )

    def _request_arrays(self, settings: DecodeSettings) -> RequestArrays:
        device, width = self._device, settings.beam_width
        words = bias = candidates = trail = None
        if settings.bad_words or settings.stop_words:
            words = device.upload(encode_words(settings))
        if settings.bias is not None:
            bias = device.upload(settings.bias.dense(self.state.vocab_size))
        if width > 1:
            capacity = candidates_per_beam(settings)
            candidates = device.empty((width, capacity, num_words(CANDIDATE)), np.int32)
            trail = device.empty((settings.max_new_tokens, width, num_words(LINK)), np.int32)
        return RequestArrays(words, bias, candidates, trail)
