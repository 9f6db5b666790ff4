"""Products of two FP8 matrices by cuBLASLt, with scales by row, by 128 columns, or by block."""

import ctypes
import functools
import weakref
from typing import Any

import numpy as np

from pyruntime.dtypes import FLOAT32, Array
from pyruntime.errors import PyruntimeError
from pyruntime.kernels.cublas import CUDA_TYPES, WORKSPACE_BYTES, Cublas
from pyruntime.kernels.packed import Fp8Matrix
from pyruntime.memory.cuda import LazyModule

GROUPED_TOKEN_MULTIPLE = 8  # cuBLAS documents 4, but NVIDIA's Transformer Engine requires 8

_BLOCK_ROWS = 128
_FIRST_VERSION = 120900
_MAX_PLANS = 256
_CUDA_E4M3 = 28
_COMPUTE_32F = 68
_TRANSPOSED = 1

_api: Any = LazyModule("nvmath.bindings.cublasLt")


def has_scale_modes() -> bool:
    """Asks the library for its version, which needs no handle."""
    return bool(_api.get_version() >= _FIRST_VERSION)


def block_scales(scales: np.ndarray) -> np.ndarray | None:
    """`scales` [rows, groups] once for each block of rows, if those agree. It is a faster mode."""
    blocks = scales[::_BLOCK_ROWS]
    if not np.array_equal(scales.T, blocks.T.repeat(_BLOCK_ROWS, axis=1)[:, : len(scales)]):
        return None
    return np.ascontiguousarray(np.pad(blocks, [(0, 0), (0, -blocks.shape[1] % 4)]))


class Fp8Product:
    """Uses the handle, workspace and stream of `cublas`. A cuBLAS handle is also a cuBLASLt one."""

    def __init__(self, cublas: Cublas) -> None:
        self._plan = functools.lru_cache(_MAX_PLANS)(functools.partial(_Plan, cublas))

    def multiply(
        self,
        codes: Array,
        scales: Array,
        weight: Fp8Matrix,
        out: Array,
        scale: float = 1.0,
        add: bool = False,
    ) -> None:
        """out = scale x weight^T, or with `add`, out += that; for x as `quantize` gives it."""
        mode = "VEC128_32F" if len(scales) > 1 else "OUTER_VEC_32F"
        weight_mode, weight_scales = mode, weight.scales
        if weight.block_scales is not None:
            weight_mode, weight_scales = "BLK128x128_32F", weight.block_scales
        plan = self._plan(len(codes), *weight.shape, (weight_mode, mode), out.dtype)
        plan.point_to_scales(weight_scales.data.ptr, scales.data.ptr)
        plan.run(codes, weight.codes, out, scale, add)


class _Plan:
    """The descriptors and the algorithm for one shape. No launch or graph refers to them.

    cuBLAS is column-major, so it is asked for out^T = weight x^T: the weight is A, and x is B.
    """

    def __init__(
        self,
        cublas: Cublas,
        tokens: int,
        rows: int,
        columns: int,
        modes: tuple[str, str],
        dtype: np.dtype,
    ) -> None:
        self._cublas = cublas
        self._operation = _api.matmul_desc_create(_COMPUTE_32F, CUDA_TYPES[FLOAT32])
        self._layouts = (
            _api.matrix_layout_create(_CUDA_E4M3, columns, rows, columns),
            _api.matrix_layout_create(_CUDA_E4M3, columns, tokens, columns),
            _api.matrix_layout_create(CUDA_TYPES[dtype], rows, tokens, rows),
        )
        weakref.finalize(self, _destroy, self._operation, self._layouts).atexit = False
        names = _api.MatmulDescAttribute
        self._set(names.TRANSA, ctypes.c_int32(_TRANSPOSED))
        for name, mode in zip((names.A_SCALE_MODE, names.B_SCALE_MODE), modes, strict=True):
            self._set(name, ctypes.c_int32(getattr(_api.MatmulMatrixScale, mode)))
        self._scale_names = (int(names.A_SCALE_POINTER), int(names.B_SCALE_POINTER))
        # The search wants aligned addresses for the scales, and does not read them.
        self.point_to_scales(cublas.workspace.ptr, cublas.workspace.ptr)
        self._choice = _api.MatmulHeuristicResult()  # it starts with its algorithm
        if not self._search():
            raise PyruntimeError(f"cuBLAS has no FP8 product for {tokens} x {columns} x {rows}")

    def point_to_scales(self, of_weight: int, of_x: int) -> None:
        self._set(self._scale_names[0], ctypes.c_void_p(of_weight))
        self._set(self._scale_names[1], ctypes.c_void_p(of_x))

    def run(self, codes: Array, weight_codes: Array, out: Array, scale: float, add: bool) -> None:
        factors = (ctypes.c_float * 2)(scale, add)  # cuBLAS reads them before it returns
        alpha, beta = ctypes.addressof(factors), ctypes.addressof(factors) + 4
        cublas, (weight_layout, x_layout, out_layout) = self._cublas, self._layouts
        _api.matmul(
            *(cublas.handle, self._operation),
            *(alpha, weight_codes.data.ptr, weight_layout, codes.data.ptr, x_layout),
            *(beta, out.data.ptr, out_layout, out.data.ptr, out_layout),
            *(self._choice.ptr, cublas.workspace.ptr, WORKSPACE_BYTES, cublas.stream.ptr),
        )

    def _search(self) -> bool:
        names, found = _api.MatmulPreferenceAttribute, ctypes.c_int()
        wishes: dict[int, Any] = {
            names.MAX_WORKSPACE_BYTES: ctypes.c_uint64(WORKSPACE_BYTES),
            # Partial sums stay in float32.
            names.REDUCTION_SCHEME_MASK: ctypes.c_uint32(_api.ReductionScheme.COMPUTE_TYPE),
        }
        preference = _api.matmul_preference_create()
        try:
            for name, value in wishes.items():
                _api.matmul_preference_set_attribute(preference, name, *_buffer(value))
            _api.matmul_algo_get_heuristic(
                *(self._cublas.handle, self._operation, *self._layouts, self._layouts[-1]),
                *(preference, 1, self._choice.ptr, ctypes.addressof(found)),
            )
        finally:
            _api.matmul_preference_destroy(preference)
        return found.value > 0

    def _set(self, name: int, value: Any) -> None:
        _api.matmul_desc_set_attribute(self._operation, name, *_buffer(value))


def _buffer(value: Any) -> tuple[int, int]:
    return ctypes.addressof(value), ctypes.sizeof(value)


def _destroy(operation: int, layouts: tuple[int, ...]) -> None:
    _api.matmul_desc_destroy(operation)
    for layout in layouts:
        _api.matrix_layout_destroy(layout)
