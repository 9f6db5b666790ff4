"""The twin of kernels/latent.py."""

from collections.abc import Iterator

import numpy as np

from pyruntime.dtypes import FLOAT32
from pyruntime.kernels.arguments import PAGE_SIZE, Adapters, CacheScales, Latent, TokenBatch
from pyruntime.reference.fp8_cache import decode
from pyruntime.reference.norm import normalize
from pyruntime.reference.packed import as_floats
from pyruntime.reference.rotary import append, rotate


def append_latent(
    compressed: np.ndarray,
    queries: np.ndarray,
    cache: np.ndarray,
    batch: TokenBatch,
    latent: Latent,
    scales: CacheScales | None = None,
) -> np.ndarray:
    latents, keys = np.split(compressed.astype(FLOAT32)[:, None], [latent.size], -1)
    stored = np.concatenate([normalize(latents, latent.norm), _rotate(keys, batch, latent)], -1)
    append(stored[:, None], cache, batch, scales)
    rotary_parts = queries[:, :, latent.plain_size :]
    rotary_parts[...] = _rotate(rotary_parts.astype(FLOAT32), batch, latent)
    return queries


def fold_queries(
    queries: np.ndarray, latent: Latent, adapters: Adapters | None = None
) -> np.ndarray:
    plain, rotary = np.split(queries.astype(FLOAT32), [latent.plain_size], -1)
    folded = np.empty((*plain.shape[:2], latent.size), FLOAT32)
    for tokens, expansion in _expansions(latent, adapters):
        to_keys = expansion[:, : latent.plain_size]
        folded[tokens] = (plain[tokens].swapaxes(0, 1) @ to_keys).swapaxes(0, 1)
    return np.concatenate([folded, rotary], -1).astype(queries.dtype)


def unfold_values(
    mixed: np.ndarray,
    first_head: int,
    latent: Latent,
    out: np.ndarray,
    adapters: Adapters | None = None,
) -> None:
    for tokens, expansion in _expansions(latent, adapters):
        to_values = expansion[first_head : first_head + mixed.shape[1], latent.plain_size :]
        by_head = mixed[tokens].astype(FLOAT32).swapaxes(0, 1)
        out[tokens] = (by_head @ to_values.swapaxes(1, 2)).swapaxes(0, 1)


def gather_latents(
    cache: np.ndarray, pages: np.ndarray, latent: Latent, scales: CacheScales | None = None
) -> tuple[np.ndarray, np.ndarray]:
    stored = decode(cache[pages].swapaxes(1, 3), scales) if scales else cache[pages]
    rows = stored.reshape(-1, cache.shape[-1]).astype(latent.norm.weight.dtype)
    return rows[:, : latent.size], rows[:, latent.size :]


def page_heads(expanded: np.ndarray, rotary_keys: np.ndarray, latent: Latent) -> np.ndarray:
    (positions, heads, _), plain = expanded.shape, latent.plain_size
    rows = np.zeros((positions, 2, heads, plain + rotary_keys.shape[1]), expanded.dtype)
    rows[:, 0, :, :plain], rows[:, 1, :, : latent.value_size] = np.split(expanded, [plain], -1)
    rows[:, 0, :, plain:] = rotary_keys[:, None]
    return rows.reshape(-1, PAGE_SIZE, *rows.shape[1:]).transpose(0, 2, 3, 1, 4)


def _expansions(
    latent: Latent, adapters: Adapters | None
) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
    """The tokens of each adapter, and their matrix as [heads, plain + value, latent]."""
    matrix = as_floats(latent.expansion.weight)
    shape = (-1, latent.plain_size + latent.value_size, matrix.shape[1])
    if adapters is None:
        yield slice(None), matrix.reshape(shape)
        return
    bank, slots = adapters
    for slot in np.unique(slots):
        added = (p.b.astype(FLOAT32) @ p.a.astype(FLOAT32) for p in bank.parts.get(slot, ()))
        yield slots == slot, sum(added, matrix).reshape(shape)


def _rotate(heads: np.ndarray, batch: TokenBatch, latent: Latent) -> np.ndarray:
    order = np.arange(heads.shape[-1])
    if latent.neighbour_pairs:
        order = np.r_[order[::2], order[1::2]]
    return rotate(heads[..., order], batch.positions, latent.rotary)[..., np.argsort(order)]
