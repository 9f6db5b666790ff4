"""Puts the quantised weights of a declared model on a device, one linear layer at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pyruntime.checkpoints.quantized.slicing import arrays_of, join, layout_of, select
from pyruntime.checkpoints.tensors import StoredTensor
from pyruntime.checkpoints.weights import Part, Weight, replace_all
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.packed import PackedMatrix, Stack
from pyruntime.memory.device import Device

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """Where the packed matrix of one module comes from."""

    read: Callable[[], PackedMatrix]  # all of it, on the host, maybe as views of `tensors`
    tensors: Sequence[StoredTensor] = ()


def load_packed(tree: T, sources: Mapping[str, Source], device: Device, dtype: np.dtype) -> T:
    """`tree` with matrices for the parts that `sources` names. Its other weights stay declared."""

    def load(weight: Weight) -> Weight | PackedMatrix | Stack:
        runs: list[Any] = []
        for is_packed, parts in itertools.groupby(weight.parts, lambda part: part.name in sources):
            if is_packed:
                runs += [_upload(each, device, dtype) for each in _read(list(parts), sources)]
            else:
                runs.append(dataclasses.replace(weight, parts=tuple(parts)))
        return runs[0] if len(runs) == 1 else Stack(tuple(runs))

    return replace_all(tree, Weight, load) if sources else tree


def _read(parts: list[Part], sources: Mapping[str, Source]) -> list[PackedMatrix]:
    """What is kept of the parts, in as few matrices as their layouts allow."""
    names = dict.fromkeys(part.name for part in parts)  # a file may hold them fused
    with np.errstate(all="ignore"):
        whole = {name: sources[name].read() for name in names}
        for name, matrix in whole.items():
            _check_scales(name, matrix)
    kept = [select(whole[part.name], *part.kept) for part in parts]
    matrices = [join(list(alike)) for _, alike in itertools.groupby(kept, layout_of)]
    for tensor in (tensor for name in names for tensor in sources[name].tensors):
        tensor.release(tensor.raw())
    return matrices


def _check_scales(name: str, matrix: PackedMatrix) -> None:
    scales = [array for array in arrays_of(matrix).values() if array.dtype != np.uint8]
    if not all(np.isfinite(array).all() for array in scales):
        raise InvalidArgument(
            f"the checkpoint is damaged: {name} has scales that are infinite or NaN"
        )


def _upload(matrix: PackedMatrix, device: Device, dtype: np.dtype) -> PackedMatrix:
    arrays = {name: device.upload(array) for name, array in arrays_of(matrix).items()}
    return dataclasses.replace(matrix, dtype=dtype, **arrays)
