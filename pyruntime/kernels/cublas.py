"""Matrix products by cuBLAS, through nvmath's bindings: CuPy refuses them in a graph capture."""

import ctypes
import weakref
from typing import Any

from pyruntime.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from pyruntime.memory.cuda import cupy, import_gpu_module
from pyruntime.memory.current_gpu import using_gpu
from pyruntime.memory.device import CudaDevice

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper

CUDA_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}


class Cublas:
    """A handle on one device's stream."""

    def __init__(self, device: CudaDevice) -> None:
        self._api = api = import_gpu_module("nvmath.bindings.cublas")
        self.handle = api.create()
        weakref.finalize(self, _destroy, api, self.handle, device.index).atexit = False
        self.workspace = cupy.cuda.Memory(WORKSPACE_BYTES)  # captured graphs name it for good
        self.stream = device.stream
        api.set_stream(self.handle, self.stream.ptr)
        api.set_workspace(self.handle, self.workspace.ptr, WORKSPACE_BYTES)
        api.set_math_mode(self.handle, api.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def multiply(
        self, x: Array, weight: Array, out: Array, scale: float = 1.0, add: bool = False
    ) -> None:
        """out = scale x weight^T, or with `add`, out += that. The rows of `out` may lie apart."""
        factors = (ctypes.c_float * 2)(scale, add)  # cuBLAS reads them before it returns
        alpha, beta = ctypes.addressof(factors), ctypes.addressof(factors) + 4
        api, (rows, features), in_type = self._api, weight.shape, CUDA_TYPES[x.dtype]
        out_stride = out.strides[0] // out.itemsize if len(out) > 1 else rows
        # cuBLAS is column-major, so it is asked for out^T = weight x^T.
        api.gemm_ex(
            *(self.handle, api.Operation.T, api.Operation.N, rows, x.shape[0], features),
            *(alpha, weight.data.ptr, in_type, features, x.data.ptr, in_type, features),
            *(beta, out.data.ptr, CUDA_TYPES[out.dtype], out_stride),
            *(api.ComputeType.COMPUTE_32F, api.GemmAlgo.DEFAULT),
        )


def _destroy(api: Any, handle: int, gpu: int) -> None:
    with using_gpu(gpu):  # the last reference may go in any thread
        api.destroy(handle)
