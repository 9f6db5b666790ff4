"""Launches cuda_src/linear/packing.cu. The twins are in checkpoints/quantized/."""

import numpy as np

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels.loader import KernelSpec, load, spec
from pyruntime.kernels.packed import Fp8Matrix, PackedMatrix

_FILE = "linear/packing.cu"
_THREADS = 256
_TILE = 32
_RANGE_BYTES = 8  # of a group's lowest and highest weight


def specs(dtype: np.dtype) -> list[KernelSpec]:
    rounding = [spec(_FILE, name, dtype) for name in ("round_to_fp8", "round_to_int4")]
    return rounding + [spec(_FILE, "transpose_codes", is_awq) for is_awq in (False, True)]


def round_rows(weights: Array, group_size: int, kept: range, out: PackedMatrix) -> None:
    """Quantise whole rows, in groups of `group_size` if to 4 bits, and write the `kept` columns."""
    rows, columns = weights.shape
    inputs = (weights, columns, kept.start, len(kept))
    if isinstance(out, Fp8Matrix):
        kernel = load(spec(_FILE, "round_to_fp8", weights.dtype))
        kernel(rows, _THREADS, out.codes, out.scales, *inputs)
    else:
        kernel = load(spec(_FILE, "round_to_int4", weights.dtype))
        outputs = (out.codes, out.scales, out.zeros, out.row_factors)
        shared = ceil_div(columns, group_size) * _RANGE_BYTES
        kernel(rows, _THREADS, *outputs, *inputs, group_size, out.group_size, shared=shared)


def transpose_codes(words: Array, is_awq: bool, rows: range, columns: range, out: Array) -> None:
    """Write these rows and columns of a `qweight` as the codes of a `FourBitMatrix`."""
    grid = (ceil_div(len(rows), _TILE), ceil_div(out.shape[1], _TILE))
    kept = (rows.start, len(rows), columns.start, len(columns))
    load(spec(_FILE, "transpose_codes", is_awq))(grid, _THREADS, out, words, words.shape[1], *kept)
