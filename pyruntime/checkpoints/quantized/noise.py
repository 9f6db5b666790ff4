"""Random packed weights for benchmarks, in the layouts that a quantization_config describes."""

import fnmatch
import functools
import re
import zlib

import numpy as np

from pyruntime.checkpoints.loading import NOISE_DEVIATION, NOISE_LENGTH, tile
from pyruntime.checkpoints.quantized import nibbles
from pyruntime.checkpoints.quantized.config import EVERY_LINEAR, Kind, Quantization, Scheme
from pyruntime.checkpoints.quantized.source import Conversion, Source, placeholder
from pyruntime.checkpoints.weights import Part
from pyruntime.dtypes import E4M3, E8M0, FLOAT16, FLOAT32, Array, ceil_div
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.packed import SYMMETRIC_ZERO, Decoder, FourBitMatrix, Fp8Matrix, PackedMatrix
from pyruntime.memory.device import Device

_SCALE_TYPES = {"int4": FLOAT16, "nvfp4": E4M3, "mxfp4": E8M0}
# The deviation of normal weights in units of their scale, where the largest of a group of the usual
# size takes the largest code.
_CODE_DEVIATIONS = {"fp8": 120.0, "int4": 2.7, "nvfp4": 2.9, "mxfp4": 2.4}
_E2M1_MIDPOINTS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], FLOAT32)


def scheme_of(module: str, quantization: Quantization) -> Scheme | None:
    """What config.json says of a module. A scheme that names it goes before one for all."""
    if any(_matches(pattern, module) for pattern in quantization.ignored):
        return None
    schemes = sorted(quantization.schemes, key=lambda scheme: EVERY_LINEAR in scheme.targets)
    fitting = (each for each in schemes if any(_matches(name, module) for name in each.targets))
    return next(fitting, None)


def random_source(shape: tuple[int, ...], scheme: Scheme) -> Source:
    """As widely spread as random 16-bit weights, and like them tiled from one block of noise."""
    conversion = Conversion(("codes",), lambda part: _random_codes(scheme.kind), _fill_codes)
    return Source(functools.partial(_outline, shape, scheme), conversion=conversion)


def _outline(shape: tuple[int, ...], scheme: Scheme) -> PackedMatrix:
    (rows, columns), kind = shape, scheme.kind
    group_size = min(scheme.block[1], columns)
    grid, size = (rows, ceil_div(columns, group_size)), NOISE_DEVIATION / _CODE_DEVIATIONS[kind]
    codes = placeholder((rows, columns if kind == "fp8" else ceil_div(columns, 2)), np.uint8)
    if kind == "fp8":
        return Fp8Matrix(codes, placeholder(grid, FLOAT32, size), group_size)
    scales, factors = placeholder(grid, _SCALE_TYPES[kind], 1), placeholder((rows,), FLOAT32, size)
    zeros = None if scheme.symmetric else placeholder(grid, np.uint8, SYMMETRIC_ZERO)
    decoder: Decoder = "integer" if kind == "int4" else "e2m1"
    return FourBitMatrix(codes, scales, factors, zeros, decoder, columns, group_size)


@functools.cache
def _random_codes(kind: Kind) -> np.ndarray:
    """NOISE_LENGTH bytes of rounded normal weights, whose mean is 0."""
    shape = (1, NOISE_LENGTH * (1 if kind == "fp8" else 2))
    values = _CODE_DEVIATIONS[kind] * np.random.default_rng(0).standard_normal(shape, np.float32)
    if kind == "fp8":
        return values[0].clip(-448, 448).astype(E4M3).view(np.uint8)
    if kind == "int4":
        codes = np.rint(values).clip(-7, 7) + SYMMETRIC_ZERO
    else:
        codes = np.searchsorted(_E2M1_MIDPOINTS, np.abs(values)) + 8 * (values < 0)
    return nibbles.pack(codes.astype(np.uint8))[0]


def _fill_codes(noise: Array, part: Part, target: PackedMatrix, device: Device) -> None:
    offset = zlib.crc32(repr(part).encode()) % NOISE_LENGTH
    tile(device, target.codes.reshape(-1), noise, offset)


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
