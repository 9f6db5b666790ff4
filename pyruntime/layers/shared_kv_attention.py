"""Attention that reads an earlier layer's cache, and has no keys or values of its own."""

from dataclasses import dataclass, replace
from typing import Self

from pyruntime.dtypes import Array
from pyruntime.layers.attention import Attention
from pyruntime.layers.block import refuse_gpu
from pyruntime.layers.lora_targets import LoraTarget, ModuleId, part_targets
from pyruntime.layers.step import CacheSpec, Step


@dataclass(frozen=True, kw_only=True)
class SharedKvAttention(Attention):
    """`qkv` gives the queries alone."""

    owner: int  # the layer that fills the cache

    @classmethod
    def of(cls, declared: Attention, owner: int) -> Self:
        qkv = declared.qkv
        weight, bias = (w and replace(w, parts=w.parts[:1]) for w in (qkv.weight, qkv.bias))
        queries_only = replace(
            declared, qkv=replace(qkv, weight=weight, bias=bias), key_norm=None, value_norm=None
        )
        return cls(**vars(queries_only), owner=owner)

    def fill_cache(self, step: Step, layer: int, hidden: Array) -> Array:
        queries = step.linear(layer, "qkv", self.qkv, hidden).reshape(len(hidden), self.heads, -1)
        batch = step.caches[layer].batch
        return step.backend.rotate_queries(queries, batch, self.rotary, self.query_norm)

    @property
    def cache(self) -> CacheSpec:
        return super().cache._replace(owner=self.owner)

    def check(self, ranks: int, on_gpu: bool) -> None:
        if on_gpu:
            refuse_gpu("attention over another layer's cache")
        super().check(ranks, on_gpu)

    def lora_targets(self) -> dict[int, LoraTarget]:
        queries = part_targets("qkv", self.qkv, (ModuleId.ATTN_Q,))
        return queries | part_targets("output", self.output, (ModuleId.ATTN_DENSE,))
