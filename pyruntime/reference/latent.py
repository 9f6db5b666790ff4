"""Latent attention's steps around `attend`, in NumPy.

A plain key is K c, for a cached latent c. Since q . K c = K^T q . c, the queries take K on, and the
cache is never expanded. In the same way V is applied once, to the weighted sum of the latents.
"""

from collections.abc import Iterator

import numpy as np

from pyruntime.dtypes import FLOAT32
from pyruntime.kernels.arguments import CacheScales, Latent, LoraBank, TokenBatch
from pyruntime.reference.norm import normalize
from pyruntime.reference.packed import as_floats
from pyruntime.reference.rotary import append, rotate

# What the adapters add to the expansion, and each token's adapter slot.
Adapters = tuple[LoraBank, np.ndarray] | None


def append_latent(
    compressed: np.ndarray,
    cache: np.ndarray,
    batch: TokenBatch,
    latent: Latent,
    scales: CacheScales | None = None,
) -> None:
    """Store `compressed` [tokens, latent + rotary], with its latent normed and its key turned."""
    latents, keys = np.split(compressed.astype(FLOAT32)[:, None], [len(latent.norm.weight)], -1)
    stored = np.concatenate([normalize(latents, latent.norm), _rotate(keys, batch, latent)], -1)
    append(stored[:, None], cache, batch, scales)


def fold_queries(
    queries: np.ndarray, batch: TokenBatch, latent: Latent, adapters: Adapters = None
) -> np.ndarray:
    """From [tokens, heads, plain + rotary] to [tokens, heads, latent + rotary]."""
    plain, rotary = np.split(queries.astype(FLOAT32), [latent.plain_size], -1)
    folded = np.empty((*plain.shape[:2], len(latent.norm.weight)), FLOAT32)
    for tokens, expansion in _expansions(latent, adapters):
        to_keys = expansion[:, : latent.plain_size]
        folded[tokens] = (plain[tokens].swapaxes(0, 1) @ to_keys).swapaxes(0, 1)
    return np.concatenate([folded, _rotate(rotary, batch, latent)], -1).astype(queries.dtype)


def unfold_values(
    mixed: np.ndarray, first_head: int, latent: Latent, adapters: Adapters = None
) -> np.ndarray:
    """From [tokens, heads, latent] to [tokens, heads, value], for heads from `first_head` on."""
    values = np.empty((*mixed.shape[:2], latent.value_size), mixed.dtype)
    for tokens, expansion in _expansions(latent, adapters):
        to_values = expansion[first_head : first_head + mixed.shape[1], latent.plain_size :]
        by_head = mixed[tokens].astype(FLOAT32).swapaxes(0, 1)
        values[tokens] = (by_head @ to_values.swapaxes(1, 2)).swapaxes(0, 1)
    return values


def _expansions(
    latent: Latent, adapters: Adapters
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
    if latent.neighbour_pairs:  # queries and keys are reordered alike, which no score can tell
        heads = np.concatenate([heads[..., ::2], heads[..., 1::2]], -1)
    return rotate(heads, batch.positions, latent.rotary)
