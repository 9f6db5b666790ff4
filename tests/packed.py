"""Random quantised matrices."""

import ml_dtypes
import numpy as np

from pyruntime.dtypes import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, ceil_div
from pyruntime.kernels.packed import FourBitMatrix, Fp8Matrix

WHOLE_ROW = 1 << 20
# Each kind with the group sizes that take different paths through the kernels.
FORMATS = [
    ("fp8", WHOLE_ROW), ("fp8", 128), ("fp8", 32), ("int4", 128), ("zeros", 64), ("zeros", 256),
    ("zeros", WHOLE_ROW), ("nvfp4", 16), ("mxfp4", 32),
]  # fmt: skip
SCALE_TYPES = {"fp8": FLOAT32, "int4": BFLOAT16, "zeros": FLOAT16, "nvfp4": E4M3, "mxfp4": E8M0}


def make_matrix(kind, rows, columns, group_size):
    """A random packed matrix, and its weights in float64."""
    random = np.random.default_rng([rows, columns])
    grid, groups = (rows, ceil_div(columns, group_size)), np.arange(columns) // group_size
    scales = (2 ** random.uniform(-4, 4, grid)).astype(SCALE_TYPES[kind])
    steps = scales.astype(np.float64)[:, groups]
    if kind == "fp8":
        codes = random.choice(np.setdiff1d(range(256), [0x7F, 0xFF]), (rows, columns)).astype("u1")
        return Fp8Matrix(codes, scales, group_size), codes.view(E4M3).astype(np.float64) * steps
    nibbles = random.integers(0, 16, (rows, columns + columns % 2), np.uint8)
    zeros = random.integers(0, 16, grid, np.uint8) if kind == "zeros" else None
    if kind.endswith("fp4"):
        decoder, values = "e2m1", nibbles.view(ml_dtypes.float4_e2m1fn).astype(float)[:, :columns]
    else:
        points = 8 if zeros is None else zeros[:, groups]
        decoder, values = "integer", nibbles[:, :columns].astype(float) - points
    pairs, factors = nibbles[:, ::2] + 16 * nibbles[:, 1::2], random.random(rows, np.float32)
    matrix = FourBitMatrix(pairs, scales, factors, zeros, decoder, columns, group_size)
    return matrix, values * steps * factors[:, None]
