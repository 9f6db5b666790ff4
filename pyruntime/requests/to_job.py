"""From an InferenceRequest's tensors to a job."""

from typing import Any

import numpy as np

from pyruntime.checks import Names, finite_copy
from pyruntime.decoding.sampling import OPTIONS
from pyruntime.decoding.settings import DecodeSettings
from pyruntime.decoding.words import Words, unpack_words
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.decoder_state import MAX_DRAFT_TOKENS, MAX_END_IDS
from pyruntime.lora.adapter import Adapter, read_adapter
from pyruntime.requests.job import Job, JobLimits, check_ids
from pyruntime.requests.request import FIELDS, InferenceRequest

MAX_PROMPT_TABLE_ROWS = 1 << 17
NO_END_ID = -1

_NAMES = Names(
    prompt="input_ids",
    top_k="runtime_top_k",
    top_p="runtime_top_p",
    bad_words="bad_words_list",
    stop_words="stop_words_list",
    lora="lora_task_id",
)


def to_job(request: InferenceRequest, limits: JobLimits) -> Job:
    """Check `request`, and copy what it holds. A refusal starts with the field's name."""
    if not isinstance(request, InferenceRequest):
        raise InvalidArgument(
            f"request: expected an InferenceRequest, got {type(request).__name__}"
        )
    prompt, vocab_size = _required(request.input_ids, "input_ids")[0], limits.vocab_size
    end_ids = _tokens(request.end_id, MAX_END_IDS, "end_id")
    settings = DecodeSettings.create(
        {
            name: _scalar(getattr(request, _NAMES[name]))
            for name in OPTIONS
            if _NAMES[name] in FIELDS
        },
        vocab_size=vocab_size,
        max_new_tokens=_required(request.max_new_tokens, "max_new_tokens").item(),
        end_ids=[token for token in end_ids if token != NO_END_ID],
        bad_words=_words(request.bad_words_list, "bad_words_list"),
        stop_words=_words(request.stop_words_list, "stop_words_list"),
        embedding_bias=request.embedding_bias,
        names=_NAMES,
    )
    drafts = _tokens(request.draft_input_ids, MAX_DRAFT_TOKENS, "draft_input_ids")
    check_ids(np.array(drafts), vocab_size, "draft_input_ids")
    return limits.checked_job(
        request.request_id,
        prompt,
        settings,
        _NAMES,
        return_context_logits=_scalar(request.return_context_logits, False),
        return_generation_logits=_scalar(request.return_generation_logits, False),
        callback=request.logits_post_processor,
        prompt_table=_prompt_table(request, limits.architecture.sizes.hidden, limits.dtype),
        draft_tokens=drafts,
        draft_logits=_draft_logits(request, drafts, vocab_size),
        prompt_lookup=_scalar(request.prompt_lookup, 0),
        adapter=_adapter(request, limits),
        lora_task_id=_scalar(request.lora_task_id),
    )


def _scalar(tensor: np.ndarray | None, default: object = None) -> Any:
    return default if tensor is None else tensor.item()


def _required(tensor: np.ndarray | None, name: str, reason: str = "") -> np.ndarray:
    if tensor is None:
        raise InvalidArgument(f"{name}: required{reason}, but not set")
    return tensor


def _tokens(tensor: np.ndarray | None, limit: int, name: str) -> tuple[int, ...]:
    if tensor is None:
        return ()
    if len(tensor) > limit:
        raise InvalidArgument(f"{name}: expected at most {limit} tokens, got {len(tensor)}")
    return tuple(tensor.tolist())


def _words(packed: np.ndarray | None, name: str) -> Words:
    return () if packed is None else unpack_words(packed, name)


def _prompt_table(request: InferenceRequest, hidden: int, dtype: np.dtype) -> np.ndarray | None:
    table = request.prompt_embedding_table
    rows, width = (0, hidden) if table is None else table.shape[1:]
    if (stated := _scalar(request.prompt_vocab_size, rows)) != rows:
        raise InvalidArgument(
            f"prompt_vocab_size: expected {rows}, the rows of prompt_embedding_table, got {stated}"
        )
    if width != hidden or rows > MAX_PROMPT_TABLE_ROWS:
        raise InvalidArgument(
            f"prompt_embedding_table: expected at most {MAX_PROMPT_TABLE_ROWS} rows of {hidden} "
            f"values, got {rows} rows of {width}"
        )
    if table is None or rows == 0:
        return None
    return finite_copy(table[0], dtype, "prompt_embedding_table")


def _draft_logits(
    request: InferenceRequest, drafts: tuple[int, ...], vocab_size: int
) -> np.ndarray | None:
    logits = request.draft_logits
    if logits is None:
        return None
    if logits.shape != (len(drafts), vocab_size):
        raise InvalidArgument(
            f"draft_logits: expected shape [{len(drafts)}, {vocab_size}], a row for each of "
            f"draft_input_ids, got {list(logits.shape)}"
        )
    if not (logits < np.inf).all():
        raise InvalidArgument("draft_logits: expected finite values or -inf, got NaN or +inf")
    # Rejection sampling divides by the draft's probability.
    for row, token in enumerate(drafts):
        if logits[row, token] == -np.inf:
            raise InvalidArgument(f"draft_logits: row {row} rules out its own draft token {token}")
    return logits.copy() if drafts else None


def _adapter(request: InferenceRequest, limits: JobLimits) -> Adapter | None:
    if request.lora_weights is None and request.lora_config is None:
        return None
    weights = _required(request.lora_weights, "lora_weights", " with lora_config")
    lora_config = _required(request.lora_config, "lora_config", " with lora_weights")
    _required(request.lora_task_id, "lora_task_id", " with lora_weights")
    return read_adapter(weights, lora_config, limits.architecture, limits.dtype)
