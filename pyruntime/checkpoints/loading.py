"""Puts declared weights on a device: from stored tensors, or random. Use `device.activate()`."""

import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

import numpy as np

from pyruntime.checkpoints.tensors import StoredTensor, Tensor
from pyruntime.checkpoints.transfer import Copy, transfer
from pyruntime.checkpoints.weights import Constant, Part, Weight, find_all, replace_all
from pyruntime.dtypes import FLOAT32, Array, ceil_div
from pyruntime.memory.arrays import is_gpu_array
from pyruntime.memory.device import Device

T = TypeVar("T")

ALIGNMENT = 256  # bytes between the starts of arrays; TensorRT asks this of its inputs
NOISE_LENGTH = 1_048_583  # a prime, so that no two rows of a matrix begin at the same place
NOISE_DEVIATION = 0.02


Report: TypeAlias = Callable[[int], object]  # takes the bytes that have just been loaded


def no_report(nbytes: int) -> None:
    pass


@contextmanager
def progress_bar(total_bytes: int, wanted: bool) -> Iterator[Report]:
    """One for a whole model. It shows only on a terminal."""
    if wanted and sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(desc="Loading", total=total_bytes, unit="B", unit_scale=True, leave=False) as bar:
            yield bar.update
    else:
        yield no_report


def weight_bytes(tree: object, dtype: np.dtype) -> int:
    """The device memory that the weights of `tree` take."""
    return sum(_padded_bytes(weight, dtype) for weight in find_all(tree, Weight))


def load_weights(
    tree: T,
    tensor_of: Callable[[Part], StoredTensor],
    device: Device,
    dtype: np.dtype,
    report: Report = no_report,
) -> T:
    weights = find_all(tree, Weight)
    # A bad checkpoint is refused before any memory is taken.
    tensors = {part.name: tensor_of(part) for weight in weights for part in weight.parts}
    arrays = _allocate(weights, device, dtype)
    transfer(_copies(arrays, tensors), device, report)
    return _with_arrays(tree, arrays, device)


def overwrite_weights(
    arrays: Mapping[Weight, Array], tensors: Mapping[str, Tensor], device: Device
) -> None:
    """Write those parts of the loaded `arrays` that `tensors` has, and wait."""
    from_host = []
    for copy in _copies(arrays, tensors):
        if is_gpu_array(copy.source):
            copy.target[...] = copy.source
        else:
            from_host.append(copy)
    transfer(from_host, device, no_report)


def random_weights(tree: T, device: Device, dtype: np.dtype) -> T:
    """Seeded weights for benchmarks, the same on every device.

    The device fills each array from one small block of normal noise, starting at its own offset.
    """
    normal = np.random.default_rng(0).standard_normal(NOISE_LENGTH, np.float32)
    noise = device.upload((NOISE_DEVIATION * normal).astype(dtype))
    arrays = _allocate(find_all(tree, Weight), device, dtype)
    for weight, array in arrays.items():
        if array.ndim == 1 and weight.parts[0].name.endswith(".weight"):  # a norm's gain
            device.write(array, np.ones(array.shape, dtype))
        elif weight.float32:
            device.write(array, np.zeros(array.shape, FLOAT32))
        else:
            offset = zlib.crc32(repr(weight.parts).encode()) % NOISE_LENGTH
            tile(device, array.reshape(-1), noise, offset)
    return _with_arrays(tree, arrays, device)


def _copies(arrays: Mapping[Weight, Array], tensors: Mapping[str, Tensor]) -> list[Copy]:
    copies = []
    for weight, array in arrays.items():
        row = 0
        for part in weight.parts:
            rows, row = array[row : row + len(part.kept[0])], row + len(part.kept[0])
            if tensor := tensors.get(part.name):
                copies.append(Copy(tensor, part.select(tensor.view()), rows))
    return copies


def _type_of(weight: Weight, dtype: np.dtype) -> np.dtype:
    return FLOAT32 if weight.float32 else dtype


def _padded_bytes(weight: Weight, dtype: np.dtype) -> int:
    return ceil_div(weight.size * _type_of(weight, dtype).itemsize, ALIGNMENT) * ALIGNMENT


def _allocate(weights: list[Weight], device: Device, dtype: np.dtype) -> dict[Weight, Array]:
    """Views of one allocation: hundreds of separate ones would be slow, and each rounded up."""
    memory = device.empty(sum(_padded_bytes(weight, dtype) for weight in weights), np.uint8)
    arrays, start = {}, 0
    for weight in weights:
        own = _type_of(weight, dtype)
        flat = memory[start : start + weight.size * own.itemsize]
        arrays[weight] = flat.view(own).reshape(weight.shape)
        start += _padded_bytes(weight, dtype)
    return arrays


def _with_arrays(tree: T, arrays: dict[Weight, Array], device: Device) -> T:
    constants = {
        constant: device.upload(np.array(constant.values, FLOAT32))
        for constant in find_all(tree, Constant)
    }
    return replace_all(replace_all(tree, Weight, arrays.get), Constant, constants.get)


def tile(device: Device, target: Array, noise: Array, offset: int) -> None:
    """Fill `target` with `noise` over and over, the first time from `offset` on."""
    for start in range(-offset, target.size, noise.size):
        source = noise[max(0, -start) : target.size - start]
        piece = target[max(0, start) : start + noise.size]
        if device.is_gpu:
            piece.data.copy_from_device_async(source.data, source.nbytes, device.stream)
        else:
            piece[...] = source
