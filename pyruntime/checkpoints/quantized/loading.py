"""Puts planned matrices on a device, in one allocation. Use `device.activate()`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from pyruntime.checkpoints.loading import Report, no_report
from pyruntime.checkpoints.quantized.plan import (
    PlannedMatrix,
    Share,
    aligned,
    check_scales,
    packed_bytes,
    staging_bytes,
)
from pyruntime.checkpoints.quantized.scale_limits import check_scale_fits
from pyruntime.checkpoints.quantized.slicing import arrays_of, rows_of
from pyruntime.checkpoints.tensors import GivenTensor, Tensor
from pyruntime.checkpoints.transfer import Copy, transfer
from pyruntime.checkpoints.weights import find_all, replace_all
from pyruntime.dtypes import Array
from pyruntime.kernels.cublas_fp8 import block_scales
from pyruntime.kernels.packed import Fp8Matrix, PackedMatrix
from pyruntime.memory.device import Device

T = TypeVar("T")

Matrices = dict[PlannedMatrix, PackedMatrix]


def load_packed(tree: T, device: Device, dtype: np.dtype, report: Report = no_report) -> T:
    """`tree` with its planned matrices loaded and waited for. Its other weights stay declared."""
    shares = [share for planned in find_all(tree, PlannedMatrix) for share in planned.shares]
    if not shares:
        return tree
    for share in shares:
        check_scale_fits(share.part.name, share.matrix, share.largest_scale, dtype)
    matrices = _allocate(tree, device, dtype)
    _fill(matrices, device.empty(staging_bytes(tree), np.uint8), device, report)
    device.release_unused()
    for planned, matrix in matrices.items():
        for share, target in _targets(planned, matrix):
            _check_made_scales(share, target, device)
            for tensor in share.source.tensors:
                tensor.release(tensor.raw())
    return replace_all(tree, PlannedMatrix, matrices.get)


def _allocate(tree: object, device: Device, dtype: np.dtype) -> Matrices:
    memory, start, matrices = device.empty(packed_bytes(tree), np.uint8), 0, {}
    for planned in find_all(tree, PlannedMatrix):
        arrays: dict[str, Any] = {}
        for name, example in arrays_of(planned.first).items():
            shape, size = planned.shapes[name], planned.sizes[name]
            flat, start = memory[start : start + size], start + aligned(size)
            if example.itemsize > 1 or not device.is_gpu:  # CuPy has no FP8 dtypes
                flat = flat.view(example.dtype)
            by_column = _is_by_column(planned.first, name)
            arrays[name] = flat.reshape(shape[::-1]).T if by_column else flat.reshape(shape)
        matrices[planned] = dataclasses.replace(planned.first, dtype=dtype, **arrays)
    return matrices


def _is_by_column(matrix: PackedMatrix, name: str) -> bool:
    """cuBLASLt takes the scales of FP8 groups in Fortran order. With one group, that is C's."""
    return isinstance(matrix, Fp8Matrix) and name == "scales" and matrix.scales.shape[1] > 1


def _fill(matrices: Matrices, staging: Array, device: Device, report: Report) -> None:
    """Conversions take turns with `staging`, in the order of the device's stream."""
    copies = []
    for planned, matrix in matrices.items():
        if isinstance(matrix, Fp8Matrix) and _is_by_column(matrix, "scales"):
            scales = np.concatenate([share.matrix.scales.T for share in planned.shares], axis=1)
            copies.append(Copy(GivenTensor("scales", scales), scales, matrix.scales.T))
            if device.is_gpu and (blocks := block_scales(scales.T)) is not None:
                matrices[planned] = dataclasses.replace(matrix, block_scales=device.upload(blocks))
        for share, target in _targets(planned, matrix):
            copies += _copies(share, target, staging, device)
    # A conversion moves more than it leaves, and the report counts what is left.
    kept, moved = sum(each.nbytes for each in matrices), sum(copy.target.nbytes for copy in copies)
    transfer(copies, device, lambda nbytes: report(nbytes * kept // moved))


def _targets(planned: PlannedMatrix, matrix: PackedMatrix) -> Iterator[tuple[Share, PackedMatrix]]:
    """Each share that has weights, and its rows of `matrix`."""
    stop = 0
    for share in planned.shares:
        start, stop = stop, stop + len(share.matrix)
        if share.matrix.codes.size:
            yield share, rows_of(matrix, range(start, stop))


def _copies(share: Share, target: PackedMatrix, staging: Array, device: Device) -> Iterator[Copy]:
    conversion = share.source.conversion
    for name, values in arrays_of(share.matrix).items():
        if not (_is_by_column(target, name) or (conversion and name in conversion.fields)):
            array = getattr(target, name)
            yield Copy(_tensor_under(values, share), values.view(array.dtype), array)
    if conversion:
        values = conversion.input_of(share.part)
        staged = staging[: values.nbytes].view(values.dtype).reshape(values.shape)
        convert = functools.partial(conversion.run, staged, share.part, target, device)
        yield Copy(_tensor_under(values, share), values, staged, convert)


def _tensor_under(values: np.ndarray, share: Share) -> Tensor:
    mapped = (each for each in share.source.tensors if np.may_share_memory(each.raw(), values))
    return next(mapped, GivenTensor(share.part.name, values))


def _check_made_scales(share: Share, target: PackedMatrix, device: Device) -> None:
    """A weight that is not finite leaves its mark on the one float32 scale of its row."""
    if share.source.conversion and "scales" in share.source.conversion.fields:
        of_rows = target.scales if isinstance(target, Fp8Matrix) else target.row_factors
        check_scales(share.part.name, device.download(of_rows)())
