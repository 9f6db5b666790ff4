"""The PackedMatrix of cuda_src/linear/packed.cuh, and the launcher of unpack.cu."""

from pyruntime.dtypes import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, Array, ceil_div
from pyruntime.kernels.loader import KernelSpec, load, spec
from pyruntime.kernels.packed import Fp8Matrix, PackedMatrix, Stack
from pyruntime.memory.cuda import cupy

_TYPES = {FLOAT32: "float", FLOAT16: "f16", BFLOAT16: "bf16", E4M3: "e4m3", E8M0: "e8m0"}
_UNPACKED_ROWS = 4  # by one thread
_ROWS_A_LAUNCH = 65_535 * _UNPACKED_ROWS


def code_bits(matrix: PackedMatrix) -> int:
    return 8 if isinstance(matrix, Fp8Matrix) else 4


def is_regular(matrix: PackedMatrix) -> bool:
    """Whether the fused products can read it. Any other is unpacked for each product."""
    size, columns = matrix.group_size, matrix.shape[1]
    has_regular_groups = size >= columns or (size >= 16 and size.bit_count() == 1)
    is_indexable = matrix.codes.size < 2**32 and matrix.scales.size < 2**31
    return has_regular_groups and columns * code_bits(matrix) % 128 == 0 and is_indexable


def matrix_type(matrix: PackedMatrix) -> str:
    """The C++ type of a regular one."""
    is_one_group = matrix.group_size >= matrix.shape[1]
    group_bits = "WHOLE_ROW" if is_one_group else matrix.group_size.bit_length() - 1
    return f"PackedMatrix<{_format(matrix)}, {group_bits}>"


def matrix_struct(matrix: PackedMatrix) -> tuple[object, ...]:
    scales = matrix.scales
    others = (None, None) if isinstance(matrix, Fp8Matrix) else (matrix.zeros, matrix.row_factors)
    strides = (stride // scales.itemsize for stride in scales.strides)
    return (matrix.codes, scales, *others, matrix.shape[1], *strides)


def widened(weight: Array) -> Array:
    """A weight of any layout in 16 bits. If that is a new array, the warning of `unpack` holds."""
    if not isinstance(weight, PackedMatrix | Stack):
        return weight
    out, first = cupy.empty(weight.shape, weight.dtype), 0
    for matrix in _matrices(weight):
        own, first = out[first : first + len(matrix)], first + len(matrix)
        if not isinstance(matrix, PackedMatrix):
            own.data.copy_from_device_async(
                matrix.data, matrix.nbytes, cupy.cuda.get_current_stream()
            )
            continue
        for start in range(0, len(matrix), _ROWS_A_LAUNCH):
            unpack(matrix, range(len(matrix))[start : start + _ROWS_A_LAUNCH], own[start:])
    return out


def widening_specs(weight: Array) -> list[KernelSpec]:
    return [unpack_spec(each) for each in _matrices(weight) if isinstance(each, PackedMatrix)]


def _matrices(weight: Array) -> tuple[Array, ...]:
    return weight.matrices if isinstance(weight, Stack) else (weight,)


def unpack(matrix: PackedMatrix, rows: range, out: Array | None = None) -> Array:
    """These rows' weights. The next kernel must not read them before it waits, as ours like to."""
    columns = matrix.shape[1]
    if out is None:
        out = cupy.empty((len(rows), columns), matrix.dtype)
    grid = (ceil_div(columns, 8 * 128), ceil_div(len(rows), _UNPACKED_ROWS))
    load(unpack_spec(matrix))(
        grid,
        128,
        out,
        matrix_struct(matrix),
        min(matrix.group_size, columns),
        rows.start,
        len(rows),
    )
    return out


def unpack_spec(matrix: PackedMatrix) -> KernelSpec:
    return spec("linear/unpack.cu", "unpack", _format(matrix))


def _format(matrix: PackedMatrix) -> str:
    if isinstance(matrix, Fp8Matrix):
        return f"{_TYPES[matrix.dtype]}, FP8, float"
    codes = matrix.decoder.upper() if matrix.zeros is None else "INTEGER_WITH_ZEROS"
    return f"{_TYPES[matrix.dtype]}, {codes}, {_TYPES[matrix.scale_type]}"
