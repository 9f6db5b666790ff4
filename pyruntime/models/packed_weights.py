"""Which of a model's matrices are packed, and where each comes from. Keys are the parts' names."""

from collections.abc import Callable, Mapping

from pyruntime.checkpoints.quantized.config import Quantization, Scheme
from pyruntime.checkpoints.quantized.noise import random_source, scheme_of
from pyruntime.checkpoints.quantized.readers import find_source
from pyruntime.checkpoints.quantized.rounding import rounded_source
from pyruntime.checkpoints.quantized.source import Source
from pyruntime.checkpoints.quantized.stored_linear import StoredLinear
from pyruntime.checkpoints.tensors import StoredTensor
from pyruntime.checkpoints.weights import Part, find_all
from pyruntime.kernels.arguments import Linear
from pyruntime.layers.model import Model


def stored_sources(
    model: Model, quantization: Quantization, tensors: Mapping[str, StoredTensor]
) -> dict[str, Source]:
    """Those that a checkpoint holds packed, which the head may be too."""
    sources = {}
    for part in _matrices(model):
        linear = StoredLinear(part, tensors, quantization)
        if source := find_source(linear):
            sources[part.name] = source
    return sources


def rounded_sources(
    model: Model, scheme: Scheme, tensor_of: Callable[[Part], StoredTensor]
) -> dict[str, Source]:
    """The blocks' matrices, quantised as they load. The head is too sensitive for that."""
    return {
        part.name: rounded_source(tensor_of(part), part.transposed, scheme)
        for part in _matrices(model.blocks)
    }


def random_sources(model: Model, quantization: Quantization, prefix: str) -> dict[str, Source]:
    """Those of the blocks' matrices that `quantization` names, with `prefix` before them."""
    return {
        part.name: random_source(part.shape, scheme)
        for part in _matrices(model.blocks)
        if (scheme := scheme_of(prefix + part.name.removesuffix(".weight"), quantization))
    }


def _matrices(tree: object) -> list[Part]:
    """A part for each stored matrix of a linear layer."""
    parts = (part for linear in find_all(tree, Linear) for part in linear.weight.parts)
    return list({part.name: part for part in parts}.values())
