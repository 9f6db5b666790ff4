"""The array and number types that every part shares."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

# A cupy.ndarray on the GPU, a numpy.ndarray on the host.
Array: TypeAlias = Any

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)  # 2 ** (byte - 127)


def dtype_name(dtype: Any) -> str:
    """Of a NumPy or Torch dtype, or of a name."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
