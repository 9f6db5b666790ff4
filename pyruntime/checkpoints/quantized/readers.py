"""A reader for each file format.

It checks a layer's tensors by their headers, and returns the source that reads them. No reader
rounds a code or a scale.
"""

from collections.abc import Callable

import numpy as np

from pyruntime.checkpoints.quantized import nibbles
from pyruntime.checkpoints.quantized.config import (
    MXFP4_BLOCK,
    NVFP4_BLOCK,
    PER_CHANNEL,
    PER_TENSOR,
    refuse,
)
from pyruntime.checkpoints.quantized.plan import check_scales
from pyruntime.checkpoints.quantized.source import Source, placeholder
from pyruntime.checkpoints.quantized.stored_linear import StoredLinear
from pyruntime.checkpoints.quantized.transposing import awq_rows, transposition
from pyruntime.checkpoints.tensors import FLOAT_TYPES
from pyruntime.dtypes import E8M0, FLOAT32, ceil_div
from pyruntime.kernels.packed import Decoder, FourBitMatrix, Fp8Matrix

_EXPONENT_TYPES = ("U8", "F8_E8M0")


def find_source(linear: StoredLinear) -> Source | None:
    """The layer's source, by its tensors alone; None if it is not quantised.

    The lists of layers in a quantization_config are no guide: every library matches them its own
    way.
    """
    weight, packed = linear.type_of("weight"), linear.type_of("weight_packed")
    reader: Callable[[StoredLinear], Source]
    if linear.type_of("qweight") and linear.quantization.method in ("awq", "gptq", "gptq_v2"):
        reader = _awq if linear.quantization.method == "awq" else _gptq
    elif packed == "I32":
        reader = _w4a16
    elif packed:
        reader = _mxfp4 if linear.type_of("weight_scale") in _EXPONENT_TYPES else _nvfp4
    elif weight in ("F8_E4M3", "U8"):
        reader = _fp8 if weight == "F8_E4M3" else _modelopt_nvfp4
    elif weight in (None, *FLOAT_TYPES):
        return None
    else:
        refuse(f"tensor {linear.module}.weight", "INT8" if weight == "I8" else str(weight))
    if linear.transposed and reader not in (_awq, _gptq):  # no writer says which way these lie
        refuse(linear.module, "a matrix that is stored as [in, out], unless in AWQ or GPTQ,")
    # These are for rounding the activations, which a weight-only product does not do.
    linear.skip("input_scale", "input_global_scale", "activation_scale", "output_scale")
    return reader(linear)


def _fp8(linear: StoredLinear) -> Source:
    """Block FP8, and that of compressed-tensors and ModelOpt."""
    codes = linear.take("weight", ["F8_E4M3"], (linear.rows, linear.columns))
    # Despite its name, weight_scale_inv multiplies too.
    is_inv = linear.quantization.method == "fp8" and not linear.type_of("weight_scale")
    word = "weight_scale_inv" if is_inv else "weight_scale"
    blocks = [scheme.block for scheme in linear.schemes("fp8")] or [PER_TENSOR, PER_CHANNEL]
    scales, block = linear.take_scales(word, (*FLOAT_TYPES, *_EXPONENT_TYPES), blocks)

    def read() -> Fp8Matrix:
        grid = scales.raw().reshape(linear.grid(block))
        grid = grid.view(E8M0) if scales.type_code in _EXPONENT_TYPES else grid
        by_row = grid.astype(FLOAT32).T.repeat(block[0], axis=1).T[: linear.rows]
        return Fp8Matrix(codes.raw().view(np.uint8), by_row, block[1])

    return Source(read, linear.taken)


def _w4a16(linear: StoredLinear) -> Source:
    rows, columns, schemes = linear.rows, linear.columns, linear.schemes("int4")
    codes = linear.take("weight_packed", ["I32"], (rows, ceil_div(columns, 8)))
    blocks = [scheme.block for scheme in schemes] or [PER_CHANNEL]
    scales, block = linear.take_scales("weight_scale", FLOAT_TYPES, blocks)
    _refuse_act_order(linear, "weight_g_idx", block[1])
    linear.skip("weight_shape")  # config.json has said it
    grid, zeros = linear.grid(block), None
    may_be_symmetric = any(each.symmetric and linear.grid(each.block) == grid for each in schemes)
    if linear.type_of("weight_zero_point") or not may_be_symmetric:
        zeros = linear.take("weight_zero_point", ["I32"], (ceil_div(rows, 8), grid[1]))

    def read() -> FourBitMatrix:
        by_row = nibbles.unpack(zeros.raw().T).T[:rows] if zeros else None
        return _four_bit(linear, "integer", codes.raw(), scales.raw(), block[1], zeros=by_row)

    return Source(read, linear.taken)


def _nvfp4(linear: StoredLinear) -> Source:
    codes = linear.take("weight_packed", ["U8"], (linear.rows, ceil_div(linear.columns, 2)))
    scales, block = linear.take_scales("weight_scale", ["F8_E4M3"], [NVFP4_BLOCK])
    divisor = linear.take("weight_global_scale", FLOAT_TYPES, (), (1,))

    def read() -> FourBitMatrix:
        check_scales(divisor.name, divisor.raw().reshape(1))  # infinity would give a factor of 0
        return _four_bit(
            linear, "e2m1", codes.raw(), scales.raw(), block[1], 1 / divisor.raw().astype(FLOAT32)
        )

    return Source(read, linear.taken)


def _modelopt_nvfp4(linear: StoredLinear) -> Source:
    codes = linear.take("weight", ["U8"], (linear.rows, ceil_div(linear.columns, 2)))
    scales, block = linear.take_scales("weight_scale", ["F8_E4M3"], [NVFP4_BLOCK])
    factor = linear.take("weight_scale_2", FLOAT_TYPES, (), (1,))

    def read() -> FourBitMatrix:
        return _four_bit(linear, "e2m1", codes.raw(), scales.raw(), block[1], factor.raw())

    return Source(read, linear.taken)


def _mxfp4(linear: StoredLinear) -> Source:
    codes = linear.take("weight_packed", ["U8"], (linear.rows, ceil_div(linear.columns, 2)))
    scales, block = linear.take_scales("weight_scale", _EXPONENT_TYPES, [MXFP4_BLOCK])

    def read() -> FourBitMatrix:
        return _four_bit(linear, "e2m1", codes.raw(), scales.raw().view(E8M0), block[1])

    return Source(read, linear.taken)


def _awq(linear: StoredLinear) -> Source:
    words, blocks = ceil_div(linear.rows, 8), [each.block for each in linear.schemes("int4")]
    codes = linear.take("qweight", ["I32"], (linear.columns, words))
    scales, block = linear.take_scales("scales", FLOAT_TYPES, blocks, transposed=True)
    zeros = linear.take("qzeros", ["I32"], (linear.grid(block)[1], words))

    def read() -> FourBitMatrix:
        points = awq_rows(zeros.raw())[: linear.rows]
        return _four_bit(linear, "integer", None, scales.raw().T, block[1], zeros=points)

    return Source(read, linear.taken, transposition(codes, is_awq=True))


def _gptq(linear: StoredLinear) -> Source:
    rows, columns = linear.rows, linear.columns
    codes = linear.take("qweight", ["I32"], (ceil_div(columns, 8), rows))
    blocks = [scheme.block for scheme in linear.schemes("int4")]
    scales, block = linear.take_scales("scales", FLOAT_TYPES, blocks, transposed=True)
    zeros = linear.take("qzeros", ["I32"], (linear.grid(block)[1], ceil_div(rows, 8)))
    _refuse_act_order(linear, "g_idx", block[1])

    def read() -> FourBitMatrix:
        points = _gptq_zeros(linear, zeros.raw())
        return _four_bit(linear, "integer", None, scales.raw().T, block[1], zeros=points)

    return Source(read, linear.taken, transposition(codes, is_awq=False))


def _gptq_zeros(linear: StoredLinear, words: np.ndarray) -> np.ndarray | None:
    stored = nibbles.unpack(words).T[: linear.rows]
    if any(scheme.symmetric for scheme in linear.schemes("int4")) and np.ptp(stored) == 0:
        return None  # symmetric files are often labelled with the wrong version
    if linear.quantization.method == "gptq_v2":
        return stored
    # Version 1 stores zero - 1. Writers subtract from whole words, so a 0 borrows from the next.
    return nibbles.unpack(words + np.int32(0x1111_1111)).T[: linear.rows]


def _refuse_act_order(linear: StoredLinear, word: str, group_size: int) -> None:
    if linear.type_of(word):
        groups = linear.take(word, ["I32", "I64"], (linear.columns,))
        if not np.array_equal(groups.raw(), np.arange(linear.columns) // group_size):
            refuse(f"tensor {groups.name}", "act-order")


def _four_bit(
    linear: StoredLinear,
    decoder: Decoder,
    words: np.ndarray | None,
    scales: np.ndarray,
    group_size: int,
    factor: np.ndarray | float = 1.0,
    zeros: np.ndarray | None = None,
) -> FourBitMatrix:
    """`words` are the rows' codes in integers of any width, or None if a conversion makes them."""
    shape = (linear.rows, ceil_div(linear.columns, 2))
    codes = placeholder(shape, np.uint8) if words is None else words.view(np.uint8)[:, : shape[1]]
    scales, factors = scales.reshape(linear.rows, -1), np.full(linear.rows, factor, FLOAT32)
    return FourBitMatrix(codes, scales, factors, zeros, decoder, linear.columns, group_size)
