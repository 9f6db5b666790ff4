"""Launches through the driver, because CuPy's own launch cannot ask for dependent launch."""

import ctypes
import struct
import threading
from typing import Any

import numpy as np

from pyruntime.errors import PyruntimeError
from pyruntime.memory.cuda import cupy, driver

Extent = int | tuple[int, ...]
Arguments = tuple[Any, ...]

_SLOT_BYTES = 8


class Kernel:
    """A loaded kernel. `kernel(grid, block, *arguments)` queues it on the current stream.

    An argument is a CuPy array or None (a pointer), an int (any integer type or an address), a
    float, or a tuple of pointers and ints (a struct whose fields are all eight bytes wide).

    On Hopper and newer a kernel may start before the one ahead of it has ended, so each must call
    wait_for_inputs() (common.cuh) before it touches anything but constants.
    """

    def __init__(self, name: str, function: Any, dependent_launch: bool) -> None:
        self.name = name
        self._function = function
        self._handle = driver.CUfunction(function.kernel.ptr)
        self._launch = driver.cuLaunchKernelEx
        self._config = _new_config(dependent_launch)
        self._geometry: tuple[Extent, Extent, int, int] | None = None
        self._shared_limit = 0
        self._packing: _Packing | None = None
        self._lock = threading.Lock()

    def __call__(self, grid: Extent, block: Extent, *arguments: Any, shared: int = 0) -> None:
        geometry = (grid, block, shared, cupy.cuda.get_current_stream().ptr)
        with self._lock:
            if geometry != self._geometry:
                self._configure(*geometry)
                self._geometry = geometry
            if self._packing is None:
                self._packing = _Packing(arguments)
            (status,) = self._launch(self._config, self._handle, self._packing.pack(arguments), 0)
        if status:
            raise PyruntimeError(f"launching {self.name} failed: {driver.CUresult(status).name}")

    def _configure(self, grid: Extent, block: Extent, shared: int, stream: int) -> None:
        if shared > self._shared_limit:
            self._function.max_dynamic_shared_size_bytes = self._shared_limit = shared
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = _three(grid)
        config.blockDimX, config.blockDimY, config.blockDimZ = _three(block)
        config.sharedMemBytes, config.hStream = shared, stream


class _Packing:
    """Gives each value an eight-byte slot. The driver reads as much of it as the kernel takes."""

    def __init__(self, arguments: Arguments) -> None:
        codes: list[str] = []
        first_slots = []
        for argument in arguments:
            first_slots.append(len(codes))
            if isinstance(argument, tuple):
                codes += "q" * len(argument)
            else:
                codes.append("f4x" if isinstance(argument, float | np.floating) else "q")
        self._slots = (ctypes.c_int64 * len(codes))()
        self._layout = struct.Struct("<" + "".join(codes))
        start = ctypes.addressof(self._slots)
        addresses = [start + slot * _SLOT_BYTES for slot in first_slots]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._address = ctypes.addressof(self._pointers)
        self._has_structs = any(isinstance(argument, tuple) for argument in arguments)

    def pack(self, arguments: Any) -> int:
        if self._has_structs:
            arguments = [
                field
                for argument in arguments
                for field in (argument if isinstance(argument, tuple) else (argument,))
            ]
        array = cupy.ndarray
        values = [value.data.ptr if isinstance(value, array) else value or 0 for value in arguments]
        self._layout.pack_into(self._slots, 0, *values)
        return self._address


def float_pair(first: float, second: float) -> int:
    """Two floats as one field of a struct."""
    return int.from_bytes(struct.pack("<ff", first, second), "little", signed=True)


def _three(extent: Extent) -> tuple[int, ...]:
    return (*extent, 1, 1)[:3] if isinstance(extent, tuple) else (extent, 1, 1)


def _new_config(dependent_launch: bool) -> Any:
    config = driver.CUlaunchConfig()
    if dependent_launch:
        attribute, names = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config
