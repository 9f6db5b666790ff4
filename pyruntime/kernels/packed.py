"""The layouts in which quantised matrices are given to `linear`, whatever their file format.

Each row has scales of its own, so matrices are joined and cut without changing any value. Column k
is in group k // group_size, and the last group may be short.

On a GPU every array starts at a multiple of 256 bytes. All are in C order, but for FP8's scales.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from pyruntime.dtypes import FLOAT32, Array

Decoder: TypeAlias = Literal["integer", "e2m1"]

SYMMETRIC_ZERO = 8  # the integer code of 0, where a matrix has no `zeros`


@dataclass(frozen=True)
class Fp8Matrix:
    """A weight is e4m3(code) * scale."""

    codes: Array  # uint8 [rows, columns]
    scales: Array  # float32 [rows, groups], in Fortran order for cuBLASLt
    group_size: int
    dtype: np.dtype = FLOAT32  # of the activations that it multiplies
    # Where a whole matrix has them, as `cublas_fp8.block_scales` gives them.
    block_scales: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)


@dataclass(frozen=True)
class FourBitMatrix:
    """A weight is (code - zero) or e2m1(code), times its scale, times its row's factor."""

    codes: Array  # uint8 [rows, ceil(columns / 2)]; the low nibble is the even column
    scales: Array  # [rows, groups], of `scale_type`; on a GPU, uint8 if that has one byte
    row_factors: Array  # float32 [rows]; folded into narrow scales, they could overflow
    zeros: Array | None  # uint8 [rows, groups], for asymmetric integers
    decoder: Decoder
    columns: int
    group_size: int
    dtype: np.dtype = FLOAT32  # of the activations that it multiplies
    # FLOAT32, FLOAT16, BFLOAT16, E4M3 or E8M0. CuPy has no dtypes for the last two.
    scale_type: np.dtype = field(default=FLOAT32, kw_only=True)

    def __post_init__(self) -> None:
        if self.scales.dtype != np.uint8:
            object.__setattr__(self, "scale_type", self.scales.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    def __len__(self) -> int:
        return len(self.codes)


PackedMatrix: TypeAlias = Fp8Matrix | FourBitMatrix


@dataclass(frozen=True)
class Stack:
    """Fused projections whose layouts differ: the rows of each matrix, one after the other."""

    matrices: tuple[PackedMatrix | Array, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.matrices[0].shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.matrices[0].dtype

    def __len__(self) -> int:
        return sum(map(len, self.matrices))
