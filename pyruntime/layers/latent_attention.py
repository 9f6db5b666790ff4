"""Multi-head latent attention, whose cache holds one short vector a token for all heads."""

from dataclasses import dataclass, replace
from typing import Self

from pyruntime.backends.base import Backend
from pyruntime.checkpoints.weights import Split, Weight
from pyruntime.dtypes import Array
from pyruntime.kernels.arguments import CacheScales, Latent, Linear, Norm, Rotary
from pyruntime.kernels.loader import KernelSpec
from pyruntime.layers.attention import check_ranks_divide
from pyruntime.layers.block import refuse_gpu
from pyruntime.layers.linears import joined_linear, output_linear
from pyruntime.layers.lora_targets import LoraTarget, ModuleId, part_targets
from pyruntime.layers.sizes import LatentSizes, Sizes
from pyruntime.layers.step import CacheSpec, Step
from pyruntime.parallel.helix import attend_across_ranks

_INNER_NORM_EPS = 1e-6  # whatever rms_norm_eps says


@dataclass(frozen=True)
class LatentAttention:
    compress: Linear  # to the queries or their own latent, then the latent and the rotary key
    expand_queries: Linear | None
    latent: Latent
    output: Linear
    heads: int
    widths: LatentSizes
    score_scale: float
    cache_scales: CacheScales | None = None  # set if the cache is in FP8

    @classmethod
    def declare(
        cls,
        module: str,
        sizes: Sizes,
        norm: Norm,
        widths: LatentSizes,
        *,
        rotary: Rotary,
        neighbour_pairs: bool,
        score_factor: float,
    ) -> Self:
        """Scores are divided by the root of a head's size, and multiplied by `score_factor`."""

        def linear(in_features: int, **rows: int) -> Linear:
            names = [f"{module}.{name}" for name in rows]
            return joined_linear(names, [*rows.values()], in_features, Split.ALL, False, False)

        def inner_norm(name: str, size: int) -> Norm:
            return Norm(Weight.whole(f"{module}.{name}.weight", size), _INNER_NORM_EPS)

        heads, head_size, rank = sizes.heads, widths.plain + widths.rotary, widths.query_rank
        first, expand_queries = {"q_proj": heads * head_size}, None
        if rank:
            first, query_norm = {"q_a_proj": rank}, inner_norm("q_a_layernorm", rank)
            expand_queries = replace(linear(rank, q_b_proj=heads * head_size), norm=query_norm)
        compress = linear(sizes.hidden, **first, kv_a_proj_with_mqa=widths.latent + widths.rotary)
        latent = Latent(
            inner_norm("kv_a_layernorm", widths.latent),
            linear(widths.latent, kv_b_proj=heads * (widths.plain + widths.value)),
            widths.plain,
            widths.value,
            rotary,
            neighbour_pairs,
        )
        shape = (sizes.hidden, heads * widths.value)
        return cls(
            replace(compress, norm=norm),
            expand_queries,
            latent,
            output_linear(f"{module}.o_proj", shape, False, False, 1.0, widths.value),
            heads,
            widths,
            head_size**-0.5 * score_factor,
        )

    def __call__(self, step: Step, layer: int, hidden: Array, residual: Array | None) -> Array:
        backend, group, (pages, window, batch) = step.backend, step.group, step.caches[layer]
        tokens, latent = len(hidden), self.latent
        queries, adapters = self.fill_cache(step, layer, hidden), step.adapters(layer, "expansion")
        if self.expand_queries:
            queries = step.linear(layer, "expand_queries", self.expand_queries, queries)
        queries = queries.reshape(tokens, self.heads, -1)
        folded = backend.fold_queries(queries, batch, latent, adapters)

        own_heads = self.heads // group.shard.size
        mixed = backend.empty((tokens, own_heads, self.widths.latent), hidden.dtype)
        attend_across_ranks(
            backend, group, folded, pages, batch, window, self.score_scale, mixed, self.cache_scales
        )
        values = backend.unfold_values(mixed, group.shard.rank * own_heads, latent, adapters)
        return step.linear(layer, "output", self.output, values.reshape(tokens, -1), residual)

    def fill_cache(self, step: Step, layer: int, hidden: Array) -> Array:
        (pages, _, batch), cached = step.caches[layer], self.cache.head_size
        compressed = step.linear(layer, "compress", self.compress, hidden)
        latents = compressed[:, -cached:]
        step.backend.append_latent(latents, pages, batch, self.latent, self.cache_scales)
        return compressed[:, :-cached]

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(1, self.widths.latent + self.widths.rotary, None, is_latent=True)

    @property
    def activation_width(self) -> int:
        return 3 * self.heads * self.cache.head_size

    def check(self, ranks: int, on_gpu: bool) -> None:
        check_ranks_divide(self.heads, ranks)
        if on_gpu:
            refuse_gpu("latent attention")

    def kernels(self, backend: Backend) -> list[KernelSpec]:
        return []

    def lora_targets(self) -> dict[int, LoraTarget]:
        targets = {
            **part_targets("compress", self.compress, (ModuleId.ATTN_Q, ModuleId.ATTN_KV_A)),
            **part_targets("expansion", self.latent.expansion, (ModuleId.ATTN_KV_B,)),
            **part_targets("output", self.output, (ModuleId.ATTN_DENSE,)),
        }
        if self.expand_queries:
            targets |= part_targets("expand_queries", self.expand_queries, (ModuleId.ATTN_Q_B,))
        return targets
