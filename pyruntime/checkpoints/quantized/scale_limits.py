"""The refusal of scales that would overflow in the fused kernels of cuda_src/linear/packed.cuh."""

import math

import ml_dtypes
import numpy as np

from pyruntime.dtypes import BFLOAT16, FLOAT16
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.packed import Fp8Matrix, PackedMatrix
from pyruntime.kernels.packed_matrix import is_regular

# The largest multiple of a group's scale that the kernels hold in 16 bits. That is the scale as
# they raise it (by UNIT, or for FP8 by E4M3_BIAS_FACTOR), or its product with the largest code.
_MULTIPLES = {
    FLOAT16: {"fp8": 448.0, "integer": 2.0**9, "e2m1": 6.0},
    BFLOAT16: {"fp8": 2.0**120, "integer": 2.0**6, "e2m1": 2.0**117},
}


def scale_limit(matrix: PackedMatrix, dtype: np.dtype) -> float:
    """A scale for a whole row, and any of a matrix that is unpacked, is applied in float32."""
    if dtype not in _MULTIPLES or matrix.group_size >= matrix.shape[1] or not is_regular(matrix):
        return math.inf
    codes = "fp8" if isinstance(matrix, Fp8Matrix) else matrix.decoder
    return float(ml_dtypes.finfo(dtype).max) / _MULTIPLES[dtype][codes]


def check_scale_fits(name: str, matrix: PackedMatrix, largest: float, dtype: np.dtype) -> None:
    if largest > (limit := scale_limit(matrix, dtype)):
        other = "bfloat16, " if largest <= scale_limit(matrix, BFLOAT16) else ""
        raise InvalidArgument(
            f"dtype: {name} has a scale of {largest:g}, and in {dtype} one above {limit:g} "
            f"overflows; use {other}float32 on the cpu back end, or the 16-bit original"
        )
