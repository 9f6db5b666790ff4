"""The cache's memory and its page tables, on the device."""

import numpy as np

from pyruntime.backends.base import Backend
from pyruntime.dtypes import Array
from pyruntime.kernels.arguments import BeamFork, Shard, TokenBatch
from pyruntime.kvcache.layout import CacheLayout
from pyruntime.layers.step import LayerCache


class KvCache:
    def __init__(
        self, backend: Backend, layout: CacheLayout, frames: int, rows: int, shard: Shard
    ) -> None:
        self._backend, self._shard = backend, shard
        self.memory = backend.device.empty((layout.depth, frames, *layout.page_shape), layout.dtype)
        self.tables = backend.device.zeros((layout.num_tables, rows, layout.table_width), np.int32)
        places = {
            layer: (self.memory[i % layout.depth], group.window, group.tables[i // layout.depth])
            for group in layout.groups
            for i, layer in enumerate(group.layers)
        }
        self._places = [places[layer] for layer in sorted(places)]

    def edit_tables(self, edits: dict[int, int]) -> None:
        pairs = np.array([[*edits], [*edits.values()]], np.int32).T
        self._backend.edit_table(self.tables, self._backend.device.upload(pairs))

    def fork_beams(self, parents: Array, fork: BeamFork) -> None:
        for table in self.tables:
            self._backend.fork_beams(self.memory, table, parents, fork)

    def for_step(self, rows: Array, positions: Array, has_runs: bool) -> list[LayerCache]:
        """Each layer's cache, for one forward pass."""
        plans: dict[object, object] = {}
        batches = [
            TokenBatch(rows, positions, table, self._shard, has_runs, plans)
            for table in self.tables
        ]
        return [LayerCache(pages, window, batches[table]) for pages, window, table in self._places]
