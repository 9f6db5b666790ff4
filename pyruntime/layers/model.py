"""A whole decoder, and its forward pass over a packed batch of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from pyruntime.backends.base import Backend
from pyruntime.checkpoints.weights import Weight
from pyruntime.dtypes import Array
from pyruntime.kernels import embed, norm
from pyruntime.kernels.arguments import Linear, Norm
from pyruntime.kernels.loader import KernelSpec
from pyruntime.layers.block import Block, Sublayer
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.layer_embeddings import LayerEmbeddings
from pyruntime.layers.step import Step


@dataclass(frozen=True)
class Model:
    """As declared, it holds `Weight`s. Once loaded, it holds arrays and can run."""

    embedding: Embedding
    blocks: tuple[Block, ...]
    head: Linear
    layer_embeddings: LayerEmbeddings | None = None

    @classmethod
    def declare(
        cls,
        embedding: Embedding,
        blocks: Iterable[Block],
        final_norm: Norm,
        *,
        head: str = "lm_head",
        logits_scale: float = 1.0,
        logits_cap: float | None = None,
    ) -> Self:
        weight = Weight.whole(f"{head}.weight", *embedding.table.shape)
        linear = Linear(
            weight, norm=final_norm, float32_output=True, scale=logits_scale, cap=logits_cap
        )
        return cls(embedding, tuple(blocks), linear)

    def with_tied_head(self) -> Self:
        return replace(self, head=replace(self.head, weight=self.embedding.table))

    def forward(self, step: Step) -> Array:
        """The last hidden state of each token. Their keys and values join the step's caches."""
        hidden = self.embedding(step)
        if self.layer_embeddings:
            step = replace(step, layer_embeddings=self.layer_embeddings(step, hidden))
        for layer, block in enumerate(self.blocks):
            hidden = block(step, layer, hidden)
        return hidden

    @property
    def sublayers(self) -> list[Sublayer]:
        return [each for block in self.blocks for each in (block.mixer, block.feed_forward)]

    def kernels(self, backend: Backend) -> set[KernelSpec]:
        own = [*embed.specs(backend.dtype), *norm.specs(backend.dtype)]
        of_layers = (each.kernels(backend) for each in self.sublayers)
        return set(own).union(backend.linear_kernels(self.head), *of_layers)
