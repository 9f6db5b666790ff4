"""Where the packed matrix of one module comes from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from pyruntime.checkpoints.tensors import StoredTensor
from pyruntime.checkpoints.weights import Part
from pyruntime.dtypes import Array
from pyruntime.kernels.packed import PackedMatrix
from pyruntime.memory.device import Device


@dataclass(frozen=True)
class Conversion:
    """Work on the device that fills some of a matrix's arrays."""

    fields: tuple[str, ...]  # their names
    input_of: Callable[[Part], np.ndarray]  # what it needs of the host for a part
    run: Callable[[Array, Part, PackedMatrix, Device], None]  # from that, into the part's rows


@dataclass(frozen=True)
class Source:
    # All of it, on the host. Its arrays may be views of `tensors`. Those that `conversion` fills
    # are placeholders.
    read: Callable[[], PackedMatrix]
    tensors: Sequence[StoredTensor] = ()
    conversion: Conversion | None = None


def placeholder(shape: tuple[int, ...], dtype: DTypeLike, value: float = 0) -> np.ndarray:
    """An array of one value, which takes no memory."""
    return np.broadcast_to(np.array(value, dtype), shape)
