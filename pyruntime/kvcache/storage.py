"""The cache's memory and its page tables, on the device."""

import math

import numpy as np

from pyruntime.backends.base import Backend
from pyruntime.dtypes import Array
from pyruntime.kernels.arguments import BeamFork, Shard, TokenBatch
from pyruntime.kvcache.layout import CacheGroup, CacheLayout
from pyruntime.layers.step import LayerCache


class KvCache:
    def __init__(
        self, backend: Backend, layout: CacheLayout, frames: int, rows: int, shard: Shard
    ) -> None:
        self._backend, self._shard = backend, shard
        memory = backend.device.empty((layout.depth, frames, *layout.slot_shape), layout.dtype)
        self.tables = backend.device.zeros((layout.num_tables, rows, layout.table_width), np.int32)
        self._views = [(_as_pages(memory, group), group.tables) for group in layout.groups]
        places = {}
        for group, (view, _) in zip(layout.groups, self._views, strict=True):
            for index, layer in enumerate(group.layers):
                slot, share = divmod(index, group.layers_a_slot)
                pages = view[slot % layout.depth]
                if group.layers_a_slot > 1:
                    pages = np.split(pages, group.layers_a_slot, axis=1)[share]
                places[layer] = pages, group.window, group.tables[slot // layout.depth]
        self._places = [places[owner] for owner in layout.owners]

    def edit_tables(self, edits: dict[int, int]) -> None:
        pairs = np.array([[*edits], [*edits.values()]], np.int32).T
        self._backend.edit_table(self.tables, self._backend.device.upload(pairs))

    def fork_beams(self, parents: Array, fork: BeamFork) -> None:
        for view, tables in self._views:
            for table in tables:
                self._backend.fork_beams(view, self.tables[table], parents, fork)

    def for_step(self, rows: Array, positions: Array, has_runs: bool) -> list[LayerCache]:
        """Each layer's cache, for one forward pass."""
        plans: dict[object, object] = {}
        batches = [
            TokenBatch(rows, positions, table, self._shard, has_runs, plans)
            for table in self.tables
        ]
        return [LayerCache(pages, window, batches[table]) for pages, window, table in self._places]


def _as_pages(memory: Array, group: CacheGroup) -> Array:
    """A view [depth, frames, the keys and values of a slot's layers, kv_heads, PAGE_SIZE, size]."""
    if memory.shape[2:] == group.page_shape:
        return memory
    slots, used = memory.shape[:2], group.layers_a_slot * math.prod(group.page_shape)
    return memory.reshape(*slots, -1)[..., :used].reshape(*slots, -1, *group.page_shape[1:])
