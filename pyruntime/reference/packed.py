"""The values of the layouts of kernels/packed.py, and products with them."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from pyruntime.dtypes import E4M3, FLOAT32
from pyruntime.kernels.packed import SYMMETRIC_ZERO, Fp8Matrix, PackedMatrix, Stack

Matrix: TypeAlias = np.ndarray | PackedMatrix | Stack

_PIECE_SIZE = 1 << 18  # weights that are unpacked at a time, and stay in the cache until used

_BYTES = np.arange(256, dtype=np.uint8)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], FLOAT32)
_NIBBLES = np.stack([_BYTES & 15, _BYTES >> 4], axis=1)
# The values that each byte holds.
_E4M3_TABLE = _BYTES.view(E4M3).astype(FLOAT32)
_FOUR_BIT_TABLES = {
    "integer": _NIBBLES.astype(FLOAT32) - SYMMETRIC_ZERO,
    "e2m1": np.concatenate([_E2M1, -_E2M1])[_NIBBLES],
}


def dequantize(matrix: PackedMatrix, rows: slice = slice(None)) -> np.ndarray:
    """The float32 weights of these rows."""
    codes, columns = matrix.codes[rows], matrix.shape[1]

    def for_each_column(of_groups: np.ndarray) -> np.ndarray:
        return of_groups[rows].astype(FLOAT32).repeat(matrix.group_size, axis=1)[:, :columns]

    if isinstance(matrix, Fp8Matrix):
        return _E4M3_TABLE.take(codes) * for_each_column(matrix.scales)
    values = _FOUR_BIT_TABLES[matrix.decoder].take(codes, axis=0)
    values = values.reshape(len(codes), 2 * codes.shape[1])[:, :columns]
    if matrix.zeros is not None:
        values += SYMMETRIC_ZERO - for_each_column(matrix.zeros)
    values *= for_each_column(matrix.scales)
    values *= matrix.row_factors[rows, None]
    return values


def multiply(x: np.ndarray, weight: Matrix, rows: range | None = None) -> np.ndarray:
    """x W^T for float32 `x`, which is never rounded. W is `weight`, or these rows of it."""
    return _joined([x @ piece.T for piece in _float_pieces(weight, rows)], axis=1)


def as_floats(weight: Matrix) -> np.ndarray:
    """All of it in float32, which is no copy if it is that already."""
    return _joined([*_float_pieces(weight)], axis=0)


def _joined(pieces: list[np.ndarray], axis: int) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


def _float_pieces(weight: Matrix, rows: range | None = None) -> Iterator[np.ndarray]:
    """The rows in float32 runs, at least one. A packed matrix is never unpacked as a whole."""
    start, stop = (0, len(weight)) if rows is None else (rows.start, rows.stop)
    if isinstance(weight, np.ndarray):
        yield weight[start:stop].astype(FLOAT32, copy=False)
    elif isinstance(weight, Stack):
        for matrix in weight.matrices:
            if start <= len(matrix) and stop >= 0:
                yield from _float_pieces(matrix, range(max(start, 0), min(stop, len(matrix))))
            start, stop = start - len(matrix), stop - len(matrix)
    else:
        step = max(1, _PIECE_SIZE // max(1, weight.shape[1]))
        for first in range(start, stop, step) or [start]:
            yield dequantize(weight, slice(first, min(first + step, stop)))
