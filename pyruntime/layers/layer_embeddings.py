"""A short embedding of each token for each layer, and the gate through which a layer adds it."""

from dataclasses import dataclass, replace
from typing import Self

from pyruntime.checkpoints.weights import Weight
from pyruntime.dtypes import Array
from pyruntime.kernels.arguments import Linear, Norm
from pyruntime.layers.embedding import Embedding
from pyruntime.layers.norms import rms_norm
from pyruntime.layers.sizes import Sizes
from pyruntime.layers.step import Step


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each is the sum of a table's entry and a projection of the first hidden state."""

    table: Embedding  # whose rows have layers * width values
    projection: Linear
    norm: Norm

    @classmethod
    def declare(cls, sizes: Sizes, vocabulary: int, width: int) -> Self:
        rows = sizes.layers * width
        projection = Weight.whole("per_layer_model_projection.weight", rows, sizes.hidden)
        table_sizes = replace(sizes, vocabulary=vocabulary, hidden=rows)
        return cls(
            Embedding.declare("embed_tokens_per_layer", table_sizes, scale=width**0.5),
            Linear(projection, scale=sizes.hidden**-0.5),
            rms_norm("per_layer_projection_norm", replace(sizes, hidden=width)),
        )

    def __call__(self, step: Step, hidden: Array) -> Array:
        """[tokens, layers, width]"""
        backend, shape = step.backend, (len(hidden), -1, len(self.norm.weight))
        projected = backend.linear(hidden, self.projection).reshape(shape)
        return backend.normalize(projected, self.norm, self.table(step).reshape(shape)) * 0.5**0.5


@dataclass(frozen=True)
class EmbeddingGate:
    """It is small, so every rank computes all of it."""

    gate: Linear
    output: Linear
    norm: Norm

    @classmethod
    def declare(cls, at: str, sizes: Sizes, width: int) -> Self:
        gate = Weight.whole(f"{at}.per_layer_input_gate.weight", width, sizes.hidden)
        return cls(
            Linear(gate, activation=sizes.activation),
            Linear(Weight.whole(f"{at}.per_layer_projection.weight", sizes.hidden, width)),
            rms_norm(f"{at}.post_per_layer_input_norm", sizes),
        )

    def __call__(self, step: Step, layer: int, hidden: Array) -> Array:
        assert step.layer_embeddings is not None
        backend = step.backend
        gated = backend.linear(hidden, self.gate) * step.layer_embeddings[:, layer]
        return backend.normalize(backend.linear(gated, self.output), self.norm, hidden)
