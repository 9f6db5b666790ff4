"""Cuts packed matrices for ranks, and joins fused projections. No weight changes its value."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pyruntime.checkpoints.quantized import nibbles
from pyruntime.dtypes import Array
from pyruntime.kernels.packed import Fp8Matrix, PackedMatrix

_ROW_FIELDS = ("codes", "scales", "row_factors", "zeros")


def arrays_of(matrix: PackedMatrix) -> dict[str, Array]:
    """The arrays whose first axis is the matrix's rows, by their fields' names."""
    arrays = {name: getattr(matrix, name, None) for name in _ROW_FIELDS}
    return {name: array for name, array in arrays.items() if array is not None}


def layout_of(matrix: PackedMatrix) -> Hashable:
    """Matrices of one width can be joined if this is the same."""
    if isinstance(matrix, Fp8Matrix):
        return matrix.group_size
    return matrix.group_size, matrix.decoder, matrix.scale_type, matrix.zeros is None


def join(matrices: Sequence[PackedMatrix]) -> PackedMatrix:
    """The rows of each in turn, in new arrays."""
    fields = [arrays_of(matrix) for matrix in matrices]
    joined: dict[str, Any] = {
        name: np.concatenate([each[name] for each in fields]) for name in fields[0]
    }
    return dataclasses.replace(matrices[0], **joined)


def rows_of(matrix: PackedMatrix, rows: range) -> PackedMatrix:
    """As views, on any device."""
    fields: dict[str, Any] = {
        name: array[rows.start : rows.stop] for name, array in arrays_of(matrix).items()
    }
    return dataclasses.replace(matrix, **fields)


def select(matrix: PackedMatrix, rows: range, columns: range) -> PackedMatrix:
    """If the columns start inside a group, the result has smaller groups, which repeat scales."""
    if len(columns) == matrix.shape[1]:
        return rows_of(matrix, rows)
    fields: dict[str, Any] = arrays_of(rows_of(matrix, rows))
    start, stop, size = columns.start, columns.stop, matrix.group_size
    is_one_group = start // size == (stop - 1) // size
    fields["group_size"] = len(columns) if columns and is_one_group else math.gcd(size, start)
    groups = np.arange(start, stop, fields["group_size"]) // size
    for name in fields.keys() & {"scales", "zeros"}:
        fields[name] = fields[name][:, groups]
    if isinstance(matrix, Fp8Matrix):
        fields["codes"] = fields["codes"][:, start:stop]
    else:
        pairs = fields["codes"][:, start // 2 : (stop + 1) // 2]
        if start % 2:
            pairs = nibbles.pack(nibbles.unpack(pairs)[:, 1 : 1 + len(columns)])
        fields |= {"codes": pairs, "columns": len(columns)}
    return dataclasses.replace(matrix, **fields)
