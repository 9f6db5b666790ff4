"""Quantises a matrix of floats by rounding each weight to the nearest code."""

import numpy as np

from pyruntime.checkpoints.quantized import nibbles
from pyruntime.checkpoints.quantized.config import Scheme
from pyruntime.checkpoints.quantized.slicing import arrays_of, join, select
from pyruntime.checkpoints.quantized.source import Conversion, Source, placeholder
from pyruntime.checkpoints.tensors import StoredTensor
from pyruntime.checkpoints.weights import Part
from pyruntime.dtypes import E4M3, FLOAT16, FLOAT32, Array, ceil_div
from pyruntime.kernels import packing
from pyruntime.kernels.packed import FourBitMatrix, Fp8Matrix, PackedMatrix
from pyruntime.memory.device import Device

_E4M3_MAX = 448
_PIECE_SIZE = 1 << 20  # weights that are in float32 at a time


def rounded_source(tensor: StoredTensor, transposed: bool, scheme: Scheme) -> Source:
    """Every rank rounds whole rows, so its scales are those of the whole matrix."""
    weights = tensor.view().T if transposed else tensor.view()
    outline = _outline(len(weights), weights.shape[1], scheme)

    def kept_rows(part: Part) -> np.ndarray:
        return weights[part.kept[0].start : part.kept[0].stop]

    def run(rows: Array, part: Part, target: PackedMatrix, device: Device) -> None:
        if device.is_gpu:
            packing.round_rows(rows, outline.group_size, part.kept[1], target)
        else:
            kept = select(quantize(rows, scheme), range(len(rows)), part.kept[1])
            for name, values in arrays_of(kept).items():
                getattr(target, name)[...] = values

    return Source(lambda: outline, [tensor], Conversion(tuple(arrays_of(outline)), kept_rows, run))


def quantize(weights: np.ndarray, scheme: Scheme) -> PackedMatrix:
    """`scheme` is one of ON_LOAD_SCHEMES. A weight that is not finite makes its scale so."""
    rows, columns = weights.shape
    step = max(1, _PIECE_SIZE // columns)
    pieces = (weights[start : start + step].astype(FLOAT32) for start in range(0, rows, step))
    if scheme.kind == "fp8":
        return join([_to_fp8(piece) for piece in pieces])
    return join([_to_int4(piece, min(scheme.block[1], columns)) for piece in pieces])


def _outline(rows: int, columns: int, scheme: Scheme) -> PackedMatrix:
    """What `quantize` gives, in placeholders."""
    if scheme.kind == "fp8":
        codes = placeholder((rows, columns), np.uint8)
        return Fp8Matrix(codes, placeholder((rows, 1), FLOAT32), columns)
    group_size = min(scheme.block[1], columns)
    grid = (rows, ceil_div(columns, group_size))
    codes = placeholder((rows, ceil_div(columns, 2)), np.uint8)
    scales, zeros = placeholder(grid, FLOAT16), placeholder(grid, np.uint8)
    factors = placeholder((rows,), FLOAT32)
    return FourBitMatrix(codes, scales, factors, zeros, "integer", columns, group_size)


def _to_fp8(weights: np.ndarray) -> Fp8Matrix:
    scales = _as_divisor(np.abs(weights).max(axis=1, keepdims=True) / _E4M3_MAX)
    codes = np.clip(weights / scales, -_E4M3_MAX, _E4M3_MAX).astype(E4M3)
    return Fp8Matrix(codes.view(np.uint8), scales, weights.shape[1])


def _to_int4(weights: np.ndarray, group_size: int) -> FourBitMatrix:
    rows, columns = weights.shape
    groups = np.pad(weights, ((0, 0), (0, -columns % group_size))).reshape(rows, -1, group_size)
    lowest, highest = groups.min(axis=2, initial=0), groups.max(axis=2, initial=0)
    exact_steps = (highest - lowest) / 15
    # As fractions of the row's largest, the scales fit float16 whatever the weights' size.
    factors = _as_divisor(exact_steps.max(axis=1, keepdims=True))
    scales = _as_divisor((exact_steps / factors).astype(FLOAT16))
    steps = _as_divisor(scales * factors)
    zeros = np.rint(-lowest / steps).clip(0, 15)
    codes = (np.rint(groups / steps[..., None]) + zeros[..., None]).clip(0, 15).astype(np.uint8)
    pairs = nibbles.pack(codes.reshape(rows, -1)[:, :columns])
    points = zeros.astype(np.uint8)
    return FourBitMatrix(pairs, scales, factors[:, 0], points, "integer", columns, group_size)


def _as_divisor(scales: np.ndarray) -> np.ndarray:
    """Weights that are all 0 would get a scale of 0."""
    return np.maximum(scales, np.finfo(scales.dtype).tiny)
