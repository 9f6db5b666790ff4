"""Launches through the driver, because CuPy's own launch cannot ask for dependent launch."""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pyruntime.errors import PyruntimeError
from pyruntime.memory.cuda import cupy, driver, driver_library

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
        self._dependent_launch = dependent_launch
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
            raise self.error(status)

    def error(self, status: int) -> PyruntimeError:
        return PyruntimeError(f"launching {self.name} failed: {driver.CUresult(status).name}")

    def _configure(self, grid: Extent, block: Extent, shared: int, stream: int) -> None:
        if shared > self._shared_limit:
            self._function.max_dynamic_shared_size_bytes = self._shared_limit = shared
        _set_geometry(self._config, grid, block)
        self._config.sharedMemBytes, self._config.hStream = shared, stream


class RepeatedLaunch(threading.local):
    """One launch of which only the leading arguments change, for calls that count microseconds.

    `changing` shows their types. Each thread runs `__init__` for itself, which spares a lock.
    """

    def __init__(
        self,
        kernel: Kernel,
        stream: int,
        blocks: int,
        threads: int,
        changing: Arguments,
        fixed: Arguments,
    ) -> None:
        cupy.cuda.Device().use()  # a new thread has no context yet, and the driver binds none
        self.error, self._config = kernel.error, _new_config(kernel._dependent_launch)
        self._config.hStream = stream
        _set_geometry(self._config, blocks, threads)
        self._packing = _Packing(changing + fixed)
        addresses = self._config.getPtr(), int(kernel._handle), self._packing.pack(changing + fixed)
        # The bindings would convert these again in every call.
        pointers = map(ctypes.c_void_p.from_param, addresses)
        start = partial(driver_library().cuLaunchKernelEx, *pointers, None)
        self.steps = self._packing.writer(len(changing)), start

    def queue(self, *values: float) -> None:
        """Takes the changing arguments as plain numbers, addresses included."""
        write, start = self.steps
        write(*values)
        if status := start():
            raise self.error(status)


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
        self._codes, self._slots = codes, (ctypes.c_int64 * len(codes))()
        self._write_all = self.writer(len(codes))
        start = ctypes.addressof(self._slots)
        addresses = [start + slot * _SLOT_BYTES for slot in first_slots]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._address = ctypes.addressof(self._pointers)
        self._has_structs = any(isinstance(argument, tuple) for argument in arguments)

    def writer(self, slots: int) -> Callable[..., None]:
        """A function that fills this many of the leading slots with its arguments."""
        return partial(struct.Struct("<" + "".join(self._codes[:slots])).pack_into, self._slots, 0)

    def pack(self, arguments: Any) -> int:
        if self._has_structs:
            arguments = [
                field
                for argument in arguments
                for field in (argument if isinstance(argument, tuple) else (argument,))
            ]
        array = cupy.ndarray
        values = [value.data.ptr if isinstance(value, array) else value or 0 for value in arguments]
        self._write_all(*values)
        return self._address


def _set_geometry(config: Any, grid: Extent, block: Extent) -> None:
    config.gridDimX, config.gridDimY, config.gridDimZ = _three(grid)
    config.blockDimX, config.blockDimY, config.blockDimZ = _three(block)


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
