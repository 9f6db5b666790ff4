"""The TensorMap of cuda_src/pipeline.cuh, as a launch argument."""

import ctypes
from typing import NamedTuple

from pyruntime.dtypes import Array
from pyruntime.errors import PyruntimeError
from pyruntime.memory.cuda import driver, driver_library

_WORDS, _ALIGNMENT = 16, 64
# The driver's enumerators.
_UINT16, _NOT_INTERLEAVED, _PROMOTE_256_BYTES, _FILL_WITH_ZEROS = 1, 0, 3, 0
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the bytes of a box's row
_Sizes, _Box = ctypes.c_uint64 * 4, ctypes.c_uint32 * 4
_Room = ctypes.c_int64 * (_WORDS + _ALIGNMENT // 8)
_EVERY_ELEMENT = _Box(1, 1, 1, 1)


class Axis(NamedTuple):
    size: int
    stride: int  # in bytes
    box: int  # how much of it one copy takes


SLAB = Axis(64, 2, 64)


def tensor_map(array: Array, *axes: Axis, first: Axis = SLAB) -> tuple[int, ...]:
    """Four axes, innermost first. The `first` counts values of 16 bits that lie side by side.

    It calls the driver through ctypes, because the bindings hide the result's bytes.
    """
    sizes, (_, *strides), box = zip(first, *axes, strict=True)
    room = _Room()
    skipped = -ctypes.addressof(room) % _ALIGNMENT
    status = driver_library().cuTensorMapEncodeTiled(
        *(ctypes.byref(room, skipped), _UINT16, 4, ctypes.c_void_p(array.data.ptr)),
        *(_Sizes(*sizes), _Sizes(*strides), _Box(*box), _EVERY_ELEMENT),
        *(_NOT_INTERLEAVED, _SWIZZLES[2 * first.box], _PROMOTE_256_BYTES, _FILL_WITH_ZEROS),
    )
    if status:
        raise PyruntimeError(f"describing a tensor failed: {driver.CUresult(status).name}")
    return tuple(room[skipped // 8 : skipped // 8 + _WORDS])
