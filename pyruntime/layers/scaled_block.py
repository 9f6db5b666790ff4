"""A block whose output is scaled, which may have experts beside its MLP and its own embedding."""

from dataclasses import dataclass

from pyruntime.dtypes import Array
from pyruntime.kernels.arguments import Norm
from pyruntime.layers.block import Block, add_sublayer
from pyruntime.layers.experts import Experts
from pyruntime.layers.layer_embeddings import EmbeddingGate
from pyruntime.layers.step import Step


@dataclass(frozen=True)
class ExpertsBeside:
    """They read the MLP's input. Each output has a norm of its own before the two are added."""

    experts: Experts
    norm_after_mlp: Norm
    norm_after_experts: Norm


@dataclass(frozen=True, kw_only=True)
class ScaledBlock(Block):
    output_scale: Array  # [1]
    beside: ExpertsBeside | None = None
    embedding_gate: EmbeddingGate | None = None

    def __call__(self, step: Step, layer: int, hidden: Array) -> Array:
        if self.beside:
            hidden = add_sublayer(self.mixer, self.norm_after_mixer, step, layer, hidden)
            hidden = self._add_both(self.beside, step, layer, hidden)
        else:
            hidden = super().__call__(step, layer, hidden)
        if self.embedding_gate:
            hidden = self.embedding_gate(step, layer, hidden)
        return hidden * self.output_scale

    def _add_both(self, beside: ExpertsBeside, step: Step, layer: int, hidden: Array) -> Array:
        normalize, all_reduce = step.backend.normalize, step.group.all_reduce
        dense = all_reduce(self.feed_forward(step, layer, hidden, None))
        routed = all_reduce(beside.experts(step, layer, hidden, None))
        both = normalize(routed, beside.norm_after_experts, normalize(dense, beside.norm_after_mlp))
        return normalize(both, self.norm_after_feed_forward, hidden)
