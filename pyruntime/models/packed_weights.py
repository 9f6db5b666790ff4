"""Which of a model's matrices are packed, and where each comes from. Keys are the parts' names."""

from collections.abc import Callable, Mapping

from pyruntime.checkpoints.quantized.config import Quantization, Scheme
from pyruntime.checkpoints.quantized.noise import random_source, scheme_of
from pyruntime.checkpoints.quantized.readers import find_source
from pyruntime.checkpoints.quantized.rounding import rounded_source
from pyruntime.checkpoints.quantized.source import Source
from pyruntime.checkpoints.quantized.stored_linear import StoredLinear
from pyruntime.checkpoints.stacks import ExpertStacks
from pyruntime.checkpoints.tensors import StoredTensor
from pyruntime.checkpoints.weights import Part, find_all
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.arguments import Linear
from pyruntime.layers.model import Model


def stored_sources(
    model: Model, quantization: Quantization, tensors: Mapping[str, StoredTensor]
) -> dict[str, Source]:
    """Those that a checkpoint holds packed, which the head may be too."""
    if quantization.by_gptqmodel and any(
        each.interleaved for each in find_all(model, ExpertStacks)
    ):
        # It names the halves of such a stack gate_proj and up_proj, though each holds both.
        raise InvalidArgument(
            "model: GPTQModel's form of experts whose gate and up rows alternate is not supported; "
            "use the original checkpoint, or one from llmcompressor, auto-round or ModelOpt"
        )
    sources = {}
    for part in _matrices(model, logits_too=True):
        linear = StoredLinear(part, tensors, quantization)
        if source := find_source(linear):
            sources[part.name] = source
    return sources


def rounded_sources(
    model: Model, scheme: Scheme, tensor_of: Callable[[Part], StoredTensor]
) -> dict[str, Source]:
    """The matrices that are quantised as they load."""
    return {
        part.name: rounded_source(tensor_of(part), part.transposed, scheme)
        for part in _matrices(model, logits_too=False)
    }


def random_sources(model: Model, quantization: Quantization, prefix: str) -> dict[str, Source]:
    """Those of the matrices that `quantization` names, with `prefix` before them."""
    return {
        part.name: random_source(part.shape, scheme)
        for part in _matrices(model, logits_too=False)
        if (scheme := scheme_of(prefix + part.name.removesuffix(".weight"), quantization))
    }


def _matrices(model: Model, logits_too: bool) -> list[Part]:
    """A part for each stored matrix of a linear layer.

    Those that give logits, the head and the routers, are too sensitive to quantise by choice.
    """
    linears = (each for each in find_all(model, Linear) if logits_too or not each.float32_output)
    return list({part.name: part for each in linears for part in each.weight.parts}.values())
