"""Attention of one long run over a latent cache, through ordinary keys and values.

Expanding costs as much for each cached token as about 200 folded queries do. So it pays for a long
run, whose every query then needs about a third of the arithmetic.
"""

from dataclasses import replace

import numpy as np

from pyruntime.backends.base import Backend
from pyruntime.dtypes import FLOAT32, Array, ceil_div
from pyruntime.kernels.arguments import PAGE_SIZE, CacheScales, Latent, Run, TokenBatch, Window

LONG_RUN = 512
_WAYS = 4  # parts in one merge


class ExpandedHeads:
    """The operations of `attend_across_ranks`. It expands a step's worth of pages at a time."""

    def __init__(self, backend: Backend, latent: Latent, run: Run) -> None:
        self._backend, self._latent, self._run = backend, latent, run
        self.merge, self.empty = backend.merge, backend.empty

    def attend(
        self,
        queries: Array,
        cache: Array,
        batch: TokenBatch,
        window: Window,
        scale: float,
        out: Array,
        stats: Array | None,
        scales: CacheScales | None,
    ) -> None:
        backend, latent, (_, row, end_position) = self._backend, self._latent, self._run
        at_once = backend.max_tokens // PAGE_SIZE

        def attend_to(entries: range, out: Array, stats: Array | None) -> None:
            if len(entries) <= at_once:
                pages = batch.page_table[row, entries.start : entries.stop]
                latents, rotary_keys = backend.gather_latents(cache, pages, latent, scales)
                expanded = backend.linear(latents, latent.expansion)
                by_head = expanded.reshape(len(latents), queries.shape[1], -1)
                heads = backend.page_heads(by_head, rotary_keys, latent)
                backend.attend(
                    queries, heads, self._over(batch, entries), window, scale, out, stats
                )
                return
            starts = range(0, len(entries), at_once * ceil_div(len(entries), at_once * _WAYS))
            parts = self.empty((len(starts), *out.shape), out.dtype)
            part_stats = self.empty((*parts.shape[:-1], 2), FLOAT32)
            for index, start in enumerate(starts):
                attend_to(entries[start : start + starts.step], parts[index], part_stats[index])
            self.merge(parts, part_stats, 0, out, stats)

        pages = ceil_div(end_position, PAGE_SIZE)
        attend_to(range(max(ceil_div(pages - batch.shard.rank, batch.shard.size), 1)), out, stats)

    def _over(self, batch: TokenBatch, entries: range) -> TokenBatch:
        """The run as the one row of a table of expanded pages. The layers of a step share it."""
        assert batch.plans is not None
        if entries not in batch.plans:
            upload = self._backend.device.upload
            batch.plans[entries] = replace(
                batch,
                rows=upload(np.zeros(len(batch.positions), np.int32)),
                page_table=upload(np.arange(len(entries), dtype=np.int32)[None]),
                plans={},
                has_singles=False,
                first_entry=entries.start,
            )
        return batch.plans[entries]
