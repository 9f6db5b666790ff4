"""Experts that are stored in stacks, presented as a tensor for each expert and projection."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pyruntime.checkpoints.tensors import GivenTensor, StoredTensor, Tensor
from pyruntime.dtypes import E4M3, Array, ceil_div
from pyruntime.errors import InvalidArgument

T = TypeVar("T", StoredTensor, GivenTensor)

_GATE_UP, _DOWN = "gate_up_proj", "down_proj"
_USE_INSTEAD = "use a checkpoint with a tensor for each expert, or the 16-bit original"
# The ending of a stack's name -> the last word in the names of an expert's own tensors.
_WORDS = {
    "": "weight",
    "_bias": "bias",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_blocks": "weight_packed",  # MXFP4, with a row's codes along two axes
    "_scales": "weight_scale",
    "_weight_scale": "weight_scale",  # ModelOpt
    "_weight_scale_2": "weight_scale_2",
    "_input_scale": "input_scale",
    "_activation_scale": "activation_scale",
}


@dataclass(frozen=True)
class ExpertStacks:
    """Inside `module`, gate_up_proj [count, 2 width, hidden] and down_proj [count, hidden, width].

    Either may be transposed: stored with its last two axes swapped.
    """

    module: str
    projections: tuple[str, str, str]  # the names of an expert's gate, up and down
    count: int
    width: int
    hidden: int
    interleaved: bool  # gate and up rows alternate; otherwise the gate's come first


def unstack(
    tensors: Mapping[str, T],
    layers: Collection[ExpertStacks],
    short_name: Callable[[str], str],
    block_heights: Collection[int] = (),
) -> dict[str, T]:
    """`tensors`, with views under declared names in the place of each stack. Nothing is read.

    `block_heights` are the numbers of rows that may share a scale.
    """
    by_name, result = {short_name(name): each for name, each in tensors.items()}, dict(tensors)
    for stacks in layers:
        _refuse_repacked(stacks, by_name)
        _require_scales(stacks, by_name)
        transposed = _find_transposed(stacks, by_name)
        for stack, ending in itertools.product((_GATE_UP, _DOWN), _WORDS):
            if (tensor := by_name.get(f"{stacks.module}.{stack}{ending}")) is None:
                continue
            del result[tensor.name]
            values = _by_rows(stacks, tensor, transposed[stack])
            projections = {stacks.projections[2]: values}
            if stack == _GATE_UP:
                halves = _halves(stacks, tensor.name, values, block_heights)
                projections = dict(zip(stacks.projections[:2], halves, strict=True))
            for expert, projection in itertools.product(range(stacks.count), projections):
                name = f"{stacks.module}.{expert}.{projection}.{_WORDS[ending]}"
                if name in by_name:
                    raise InvalidArgument(
                        f"tensor {by_name[name].name} is also in the stack {tensor.name}"
                    )
                result[name] = tensor.with_view(name, projections[projection][expert, ...])
    return result


def _require_scales(stacks: ExpertStacks, tensors: Mapping[str, Tensor]) -> None:
    endings = [
        each for each, word in _WORDS.items() if word in ("weight_scale", "weight_scale_inv")
    ]
    for stack in (f"{stacks.module}.{_GATE_UP}", f"{stacks.module}.{_DOWN}"):
        codes = tensors.get(stack) or tensors.get(f"{stack}_blocks")
        has_scales = any(stack + ending in tensors for ending in endings)
        if codes and codes.raw().dtype in (E4M3, np.uint8) and not has_scales:
            raise InvalidArgument(
                f"the checkpoint is incomplete: the stack {codes.name} has no scales beside it; "
                "download it again, or use the 16-bit original"
            )


def _refuse_repacked(stacks: ExpertStacks, tensors: Mapping[str, Tensor]) -> None:
    """llmcompressor's repack_moe orders gpt-oss's codes in one way and its biases in another."""
    stack = f"{stacks.module}.{_GATE_UP}"
    if tensor := tensors.get(f"{stack}.weight_packed") or tensors.get(f"{stack}_packed"):
        raise InvalidArgument(
            f"tensor {tensor.name}: compressed-tensors' packed stacks of experts are not "
            f"supported; {_USE_INSTEAD}"
        )


def _find_transposed(stacks: ExpertStacks, tensors: Mapping[str, Tensor]) -> dict[str, bool]:
    """Shapes tell. A square stack lies as the other does, since both cannot be square."""
    matrices = {_GATE_UP: (2 * stacks.width, stacks.hidden), _DOWN: (stacks.hidden, stacks.width)}
    told = {}
    for stack, (rows, columns) in matrices.items():
        if (tensor := tensors.get(f"{stacks.module}.{stack}")) is None:
            continue
        shape = tensor.raw().shape
        if tensor.raw().dtype == np.uint8:  # NVFP4, with two columns in a byte
            columns = ceil_div(columns, 2)
        plain, swapped = (stacks.count, rows, columns), (stacks.count, columns, rows)
        if shape not in (plain, swapped):
            raise InvalidArgument(
                f"tensor {tensor.name}: expected shape {list(plain)} or {list(swapped)} from "
                f"config.json, got {list(shape)}"
            )
        if plain != swapped:
            told[stack] = shape == swapped
    # An update may bring a square one alone. transformers holds only interleaved ones transposed.
    usual = next(iter(told.values()), stacks.interleaved)
    return {
        stack: f"{stacks.module}.{stack}" in tensors and told.get(stack, usual)
        for stack in matrices
    }


def _by_rows(stacks: ExpertStacks, tensor: Tensor, transposed: bool) -> Array:
    """A view whose axes are the experts, any rows, and any columns."""
    values = tensor.raw()
    if values.ndim == 0:  # one scale for all experts
        return np.broadcast_to(values, stacks.count)
    if values.shape[:1] != (stacks.count,):
        raise InvalidArgument(
            f"tensor {tensor.name}: expected a stack of {stacks.count} experts from config.json, "
            f"got shape {list(values.shape)}"
        )
    if values.ndim == 4:
        return values.reshape(*values.shape[:2], values.shape[2] * values.shape[3])
    return values.swapaxes(1, 2) if transposed and values.ndim == 3 else values


def _halves(
    stacks: ExpertStacks, name: str, values: Array, block_heights: Collection[int]
) -> tuple[Array, Array]:
    """The gate's rows and the up projection's. One scale for all rows serves both."""
    if values.ndim == 1:
        return values, values
    rows, all_rows = values.shape[1], 2 * stacks.width
    blocks = [height for height in block_heights if height > 1]
    heights = [each for each in (1, *(blocks or [all_rows])) if ceil_div(all_rows, each) == rows]
    if not heights:
        raise InvalidArgument(
            f"tensor {name}: expected a row for each of the {all_rows} gate and up rows from "
            f"config.json, or for each block of them, got {rows}"
        )
    if rows == 1:
        return values, values
    if any(height > 1 and (stacks.interleaved or stacks.width % height) for height in heights):
        raise InvalidArgument(
            f"tensor {name}: a block of scales that holds both gate and up rows is not supported; "
            f"{_USE_INSTEAD}"
        )
    if stacks.interleaved:
        return values[:, ::2], values[:, 1::2]
    return values[:, : rows // 2], values[:, rows // 2 :]
