"""What a request gets back."""

from dataclasses import dataclass, field

import numpy as np

from pyruntime.decoding.settings import FinishReason
from pyruntime.errors import InvalidArgument


@dataclass(frozen=True, eq=False)
class Response:
    """Lists have an entry for each beam, best first. What was not asked for is None."""

    request_id: int
    output_ids: list[list[int]]  # new tokens only, without the end token
    is_final: bool
    finish_reason: FinishReason | None = None
    error: str | None = None
    log_probs: list[list[float]] | None = None
    cum_log_probs: list[float] | None = None
    context_logits: np.ndarray | None = field(default=None, repr=False)  # [prompt, vocabulary]
    # [new tokens, vocabulary] each
    generation_logits: list[np.ndarray] | None = field(default=None, repr=False)
    beam_finish_reasons: list[FinishReason] | None = None
    pad_id: int = field(default=0, repr=False)

    def padded_ids(self, length: int | None = None) -> np.ndarray:
        """`output_ids` as int32 [beams, length or the longest], with `pad_id` in the tails."""
        longest = max(map(len, self.output_ids))
        if length is not None and length < longest:
            raise InvalidArgument(f"length: expected at least {longest}, got {length}")
        padded = np.full((len(self.output_ids), length or longest), self.pad_id, np.int32)
        for row, ids in zip(padded, self.output_ids, strict=True):
            row[: len(ids)] = ids
        return padded
