"""Random packed weights for benchmarks, in the layouts that a quantization_config describes."""

import fnmatch
import re
import zlib

import numpy as np

from pyruntime.checkpoints.loading import NOISE_DEVIATION
from pyruntime.checkpoints.quantized.config import EVERY_LINEAR, Quantization, Scheme
from pyruntime.checkpoints.weights import Part
from pyruntime.dtypes import E4M3, E8M0, FLOAT16, FLOAT32, ceil_div
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.packed import SYMMETRIC_ZERO, Decoder, FourBitMatrix, Fp8Matrix, PackedMatrix

_SCALE_TYPES = {"int4": FLOAT16, "nvfp4": E4M3, "mxfp4": E8M0}
# The root mean square of the values of random codes.
_CODE_DEVIATIONS = {"fp8": 0.59, "int4": 4.64, "nvfp4": 2.93, "mxfp4": 2.93}


def scheme_of(module: str, quantization: Quantization) -> Scheme | None:
    """What config.json says of a module. A scheme that names it goes before one for all."""
    if any(_matches(pattern, module) for pattern in quantization.ignored):
        return None
    schemes = sorted(quantization.schemes, key=lambda scheme: EVERY_LINEAR in scheme.targets)
    fitting = (each for each in schemes if any(_matches(name, module) for name in each.targets))
    return next(fitting, None)


def random_matrix(part: Part, scheme: Scheme) -> PackedMatrix:
    """Seeded by the part's name, and as widely spread as random 16-bit weights."""
    (rows, columns), kind = part.shape, scheme.kind
    group_size = min(scheme.block[1], columns)
    grid, size = (rows, ceil_div(columns, group_size)), NOISE_DEVIATION / _CODE_DEVIATIONS[kind]
    generator = np.random.default_rng(zlib.crc32(part.name.encode()))
    width = columns if kind == "fp8" else ceil_div(columns, 2)
    codes = generator.integers(0, 256, (rows, width), np.uint8)
    if kind == "fp8":
        codes &= 0b1011_1111  # without the exponent's top bit, no code is NaN
        return Fp8Matrix(codes, np.full(grid, size, FLOAT32), group_size)
    scales, factors = np.ones(grid, _SCALE_TYPES[kind]), np.full(rows, size, FLOAT32)
    zeros = None if scheme.symmetric else np.full(grid, SYMMETRIC_ZERO, np.uint8)
    decoder: Decoder = "integer" if kind == "int4" else "e2m1"
    return FourBitMatrix(codes, scales, factors, zeros, decoder, columns, group_size)


def _matches(pattern: str, module: str) -> bool:
    """A plain name matches whole words, so "mlp.gate" does not match "mlp.gate_proj"."""
    if not pattern.startswith("re:"):
        return pattern == EVERY_LINEAR or fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), module) is not None
    except re.error as error:
        raise InvalidArgument(
            f"config.json: quantization_config: bad pattern {pattern!r:.80}: {error}"
        ) from error
