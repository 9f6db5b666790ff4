"""New values for a loaded model's weights, checked before any is written."""

import os
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from pyruntime.checkpoints.tensors import GivenTensor, Tensor
from pyruntime.checkpoints.weights import parts_of
from pyruntime.dtypes import BFLOAT16, FLOAT32, Array
from pyruntime.errors import InvalidArgument
from pyruntime.memory.arrays import is_gpu_array
from pyruntime.memory.cuda import cupy
from pyruntime.memory.dlpack import as_array
from pyruntime.models.architecture import Architecture
from pyruntime.models.stored_model import StoredModel

# A checkpoint's folder, or arrays by their names in a checkpoint.
WeightSource = str | os.PathLike[str] | Mapping[str, Array]


def as_source(given: Any, gpu: int | None) -> WeightSource:
    """With tensors as arrays that are ready to be read: on this `gpu`, or else on the host."""
    if isinstance(given, str | os.PathLike):
        return given
    if not isinstance(given, Mapping) or not given:
        raise InvalidArgument(
            f"weights: expected a folder, or a mapping from names to tensors, got {given!r:.60}"
        )
    arrays = {}
    for name, value in given.items():
        array = as_array(value.detach() if hasattr(value, "detach") else value, str(name))
        arrays[name] = array.get() if is_gpu_array(array) and array.device.id != gpu else array
    if any(map(is_gpu_array, arrays.values())):
        cupy.cuda.get_current_stream().synchronize()  # it follows the streams that made them
    return arrays


def read_update(source: WeightSource, architecture: Architecture, length: int) -> dict[str, Tensor]:
    """The new tensors by their declared names. `length` is the model's max_sequence_length."""
    if architecture.quantization:
        raise InvalidArgument(
            "update_weights: the weights of a quantised model cannot be replaced; load the new "
            "checkpoint instead, or run the model unquantised"
        )
    if isinstance(source, Mapping):
        return _from_mapping(source, architecture)
    stored = StoredModel(source, max_sequence_length=length, check=_refuse_quantized)
    new, model = stored.architecture, architecture.untied_model
    parts = {part.name: part for part in parts_of(architecture.model)}
    if new.tied and not architecture.tied:
        parts[model.head.weight.parts[0].name] = model.embedding.table.parts[0]
    tensors: dict[str, Tensor] = {name: stored.tensor(part) for name, part in parts.items()}
    if new.untied_model != model:
        raise InvalidArgument(f"weights: the config.json of {source} describes another model")
    if architecture.tied and not new.tied:
        head = stored.tensor(model.head.weight.parts[0])
        if not head.equals(stored.tensor(model.embedding.table.parts[0])):
            raise _untied_error(head.name)
    return tensors


def check_range(tensors: Mapping[str, Tensor], dtype: np.dtype) -> None:
    """Here, because a value that does not fit would be met halfway through the writing."""
    limit = float(ml_dtypes.finfo(dtype).max)
    for tensor in tensors.values():
        values = tensor.view()
        if float(ml_dtypes.finfo(values.dtype).max) > 2 * limit:
            with np.errstate(invalid="ignore"):
                extremes = float(values.max()), -float(values.min())
            if not all(value <= limit for value in extremes):
                raise InvalidArgument(
                    f"weights: {tensor.name} holds NaN, or values too large for {dtype}"
                )


def _refuse_quantized(new: Architecture) -> None:
    if new.quantization:
        raise InvalidArgument(
            f"weights: expected a 16-bit or float32 checkpoint, got a quantised one "
            f"({new.quantization.method}); load it as a model of its own"
        )


def _from_mapping(arrays: Mapping[str, Array], architecture: Architecture) -> dict[str, Tensor]:
    model = architecture.untied_model
    parts, tensors = {part.name: part for part in parts_of(model)}, {}
    given = {str(name): GivenTensor(str(name), array) for name, array in arrays.items()}
    for name, tensor in architecture.unstack(given).items():
        part, array = parts.get(architecture.short_name(name)), tensor.array
        if part is None:
            if architecture.is_unused(name):
                continue
            raise InvalidArgument(f"weights: this model has no tensor named {name!r:.120}")
        if array.shape != part.stored_shape or not (
            array.dtype.kind == "f" or array.dtype == BFLOAT16
        ):
            raise InvalidArgument(
                f"weights: {name}: expected floats of shape {list(part.stored_shape)}, "
                f"got {array.dtype} {list(array.shape)}"
            )
        if part.name in tensors:
            raise InvalidArgument(f"weights: {name} names a tensor that is given twice")
        tensors[part.name] = tensor
    if architecture.tied and (head := tensors.pop(model.head.weight.parts[0].name, None)):
        table = tensors.setdefault(model.embedding.table.parts[0].name, head)
        if not _are_equal(head.array, table.array):
            raise _untied_error(head.name)
    return dict(tensors)


def _are_equal(first: Array, second: Array) -> bool:
    if is_gpu_array(first) != is_gpu_array(second):
        first, second = (each.get() if is_gpu_array(each) else each for each in (first, second))
    if first.dtype != second.dtype:
        first, second = first.astype(FLOAT32), second.astype(FLOAT32)
    return first is second or bool((first == second).all())


def _untied_error(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"weights: {name} differs from the embedding, which is this model's head"
    )
