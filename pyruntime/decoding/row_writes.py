"""Fills the beginnings of many rows of a device array, with one copy for all the short ones."""

from collections.abc import Sequence

import numpy as np

from pyruntime.checks import INT32_MAX
from pyruntime.dtypes import Array
from pyruntime.kernels import pages
from pyruntime.memory.device import Device
from pyruntime.reference import pages as host_pages

_LONGEST_SCATTERED = 1024  # values. For more, the indices cost as much as a copy of their own


def write_rows(device: Device, target: Array, writes: Sequence[tuple[int, np.ndarray]]) -> None:
    """`target` is contiguous int32 [rows, width]. A write is a row, none twice, and its values."""
    width, starts, scattered = target.shape[1], [], []
    for row, values in writes:
        if len(writes) == 1 or len(values) > _LONGEST_SCATTERED or (row + 1) * width > INT32_MAX:
            device.write(target[row, : len(values)], values)
        else:
            starts.append(row * width)
            scattered.append(values)
    if scattered:
        sizes = np.array(list(map(len, scattered)))
        edits = np.empty((sizes.sum(), 2), np.int32)
        edits[:, 0] = np.arange(len(edits)) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        edits[:, 1] = np.concatenate(scattered)
        (pages if device.is_gpu else host_pages).edit_table(target, device.upload(edits))
