"""The twin of kernels/attention.py."""

import numpy as np

from pyruntime.kernels.arguments import PAGE_SIZE, CacheScales, TokenBatch, Window
from pyruntime.reference.fp8_cache import decode

_QUERIES_AT_ONCE = 256  # bounds the score matrix


def attend(
    queries: np.ndarray,
    cache: np.ndarray,
    batch: TokenBatch,
    window: Window,
    scale: float,
    out: np.ndarray,
    stats: np.ndarray | None = None,
    scales: CacheScales | None = None,
    sink_logits: np.ndarray | None = None,
) -> None:
    (tokens, heads, _), value_size = queries.shape, out.shape[-1]
    values = np.zeros((tokens, heads, value_size), np.float32)
    max_and_sum = np.tile(np.array([-np.inf, 0], np.float32), (tokens, heads, 1))
    rows = np.arange(tokens) if batch.rows is None else batch.rows
    for row in np.unique(rows[(rows >= 0) & (rows < len(batch.page_table))]):
        members = np.flatnonzero(rows == row)
        for start in range(0, len(members), _QUERIES_AT_ONCE):
            chosen = members[start : start + _QUERIES_AT_ONCE]
            context, shown = _read_context(
                cache, scales, batch, row, batch.positions[chosen], window
            )
            scaled = queries[chosen].astype(np.float32) * np.float32(scale)
            values[chosen], max_and_sum[chosen] = _softmax_attention(
                scaled, context[:, 0], context[:, -1, :, :value_size], shown, sink_logits
            )
    for target, result in ((out, values), (stats, max_and_sum)):
        if target is not None:
            grouped = result.reshape(tokens, -1, *target.shape[-2:]).swapaxes(0, 1)
            target[...] = grouped.reshape(target.shape)


def _read_context(
    cache: np.ndarray,
    scales: CacheScales | None,
    batch: TokenBatch,
    row: int,
    positions: np.ndarray,
    window: Window,
) -> tuple[np.ndarray, np.ndarray]:
    """The [keys, 2 or 1, kv_heads, head_size] that any query sees, and a [queries, keys] mask."""
    rank, ranks = batch.shard.rank, batch.shard.size
    first, end_entry = batch.first_entry, batch.first_entry + batch.page_table.shape[1]
    end = min(int(positions.max()) + 1, end_entry * ranks * PAGE_SIZE)
    oldest = max(int(positions.min()) + 1 - window.size + window.sinks, 0)
    keys = np.r_[: min(window.sinks, oldest, end), oldest:end]
    keys = keys[(keys // PAGE_SIZE % ranks == rank) & (keys >= first * ranks * PAGE_SIZE)]
    age = positions[:, None] - keys
    shown = (age >= 0) & ((age < window.size - window.sinks) | (keys < window.sinks))
    seen = shown.any(0)
    pages = batch.page_table[row, keys[seen] // PAGE_SIZE // ranks - first]
    exists = (pages >= 0) & (pages < len(cache))
    context = np.zeros((len(pages), *cache.shape[1:3], cache.shape[4]), np.float32)
    stored = cache[pages[exists], :, :, keys[seen][exists] % PAGE_SIZE]
    context[exists] = decode(stored, scales) if scales else stored
    return context, shown[:, seen]


def _softmax_attention(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    shown: np.ndarray,
    sink_logits: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    tokens, heads, head_size = queries.shape
    keys, values = (each.swapaxes(0, 1)[:, None] for each in (keys, values))  # by KV head
    grouped = queries.swapaxes(0, 1).reshape(len(keys), -1, tokens, head_size)
    scores = np.where(shown, grouped @ keys.swapaxes(-1, -2), -np.inf)
    sinks = np.full(heads, -np.inf) if sink_logits is None else sink_logits
    sinks = sinks.astype(np.float32).reshape(len(keys), -1, 1, 1)
    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
    shift = np.where(np.isneginf(top), 0, top)
    weights = np.exp(scores - shift)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks - shift)
    out = weights @ values / np.where(total == 0, 1, total)
    stats = np.concatenate([top, total], -1).reshape(heads, tokens, 2)
    return out.reshape(heads, tokens, -1).swapaxes(0, 1), stats.swapaxes(0, 1)
