"""Checks that the public calls share. All of them run before anything is launched."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from pyruntime.errors import InvalidArgument
from pyruntime.memory.cuda import cupy
from pyruntime.operands import Array

INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)


def on_gpu(**arrays: Array | None) -> bool:
    """Whether the arrays lie on the current GPU, rather than all on the host."""
    is_gpu = not isinstance(next(iter(arrays.values())), np.ndarray)
    expected = cupy.cuda.runtime.getDevice() if is_gpu else None
    for name, array in arrays.items():
        if array is None:
            continue
        place = None if isinstance(array, np.ndarray) else array.data.device_id
        if place != expected:
            wanted = f"the current GPU, {expected}" if is_gpu else "the host, like the first input"
            found = "the host" if place is None else f"GPU {place}"
            raise InvalidArgument(f"{name}: expected an array on {wanted}, got one on {found}")
    return is_gpu


def check_dense(array: Array, name: str, alignment: int | None = None) -> None:
    if not array.flags.c_contiguous:
        raise InvalidArgument(f"{name}: expected a contiguous array, got strides {array.strides}")
    if alignment:
        check_aligned(array, name, alignment)


def check_aligned(array: Array, name: str, alignment: int) -> None:
    if not isinstance(array, np.ndarray) and (excess := array.data.ptr % alignment):
        raise InvalidArgument(
            f"{name}: expected an address aligned to {alignment} bytes, got one {excess} past that"
        )


def check_dtype(dtype: np.dtype, name: str, allowed: Collection[np.dtype]) -> None:
    if dtype not in allowed:
        raise InvalidArgument(f"{name}: expected {' or '.join(map(str, allowed))}, got {dtype}")


def check_shape(shape: tuple[int, ...], name: str, **axes: int | None) -> None:
    """Each keyword is an axis, in order, with its extent or None for any."""
    if len(shape) != len(axes) or any(
        extent not in (None, found) for extent, found in zip(axes.values(), shape, strict=True)
    ):
        words = (axis if extent is None else f"{axis}={extent}" for axis, extent in axes.items())
        raise InvalidArgument(f"{name}: expected shape [{', '.join(words)}], got {list(shape)}")


def finite_number(value: Any, name: str) -> float:
    """A number that stays finite in a kernel's float32."""
    if type(value) is float and abs(value) <= FLOAT32_MAX:  # spares the usual case the slow tests
        return value
    number = value.item() if isinstance(value, np.generic) else value
    is_real = isinstance(number, numbers.Real)
    if not (is_real and -FLOAT32_MAX <= number <= FLOAT32_MAX):
        raise InvalidArgument(f"{name}: expected a finite number, got {value!r:.40}")
    return float(value)


def whole_number(value: Any, name: str, low: int, high: int = INT32_MAX) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not low <= int(value) <= high
    ):
        raise InvalidArgument(
            f"{name}: expected an integer from {low} to {high}, got {value!r:.40}"
        )
    return int(value)
