"""The tensors of a checkpoint's safetensors files, as views of the mapped files."""

import json
import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import safetensors
from numpy.lib.array_utils import byte_bounds

from pyruntime.checkpoints.files import Settings, exists, read_json
from pyruntime.dtypes import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, Array
from pyruntime.errors import InvalidArgument

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

FLOAT_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
QUANTIZED_HINT = "quantised tensors are read only in linear layers, and with a quantization_config"

_PACKED_TYPES = {
    "F8_E4M3": E4M3,
    "F8_E8M0": E8M0,
    "U8": np.dtype(np.uint8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
_SAMPLES = 8  # runs of elements that stand for a tensor
_SAMPLE_LENGTH = 16
_PIECE_LENGTH = 1 << 21


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type_code: str
    shape: tuple[int, ...]
    mapping: mmap.mmap
    offset: int
    strides: tuple[int, ...] | None = None  # set for a view of a larger tensor

    @property
    def dtype(self) -> np.dtype:
        if self.type_code not in FLOAT_TYPES:
            raise InvalidArgument(
                f"tensor {self.name}: expected F32, F16 or BF16, got {self.type_code}; "
                f"{QUANTIZED_HINT}"
            )
        return FLOAT_TYPES[self.type_code]

    def view(self) -> np.ndarray:
        """The values, which are read from the file when they are touched."""
        _ = self.dtype  # refuses all but floats
        return self.raw()

    def raw(self) -> np.ndarray:
        """As `view`, but also of the types that quantised layers are stored in."""
        dtype, size = _PACKED_TYPES.get(self.type_code) or self.dtype, math.prod(self.shape)
        if self.strides is not None:
            return np.ndarray(self.shape, dtype, self.mapping, self.offset, self.strides)
        return np.frombuffer(self.mapping, dtype, size, self.offset).reshape(self.shape)

    def with_view(self, name: str, view: np.ndarray) -> "StoredTensor":
        """The tensor that a view of `raw()` shows."""
        offset = self.offset + view.ctypes.data - self.raw().ctypes.data
        return StoredTensor(name, self.type_code, view.shape, self.mapping, offset, view.strides)

    def release(self, piece: np.ndarray) -> None:
        """Take the pages under a piece of `view()` out of this process's memory."""
        origin = self.raw().ctypes.data - self.offset
        start, stop = (address - origin for address in byte_bounds(piece))
        start -= start % mmap.PAGESIZE
        self.mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def sample(self) -> bytes:
        """A few values from evenly spread places, the first and the last among them."""
        values = self.raw()
        starts = np.linspace(0, max(0, values.size - _SAMPLE_LENGTH), _SAMPLES, dtype=np.int64)
        sample = b"".join(values.flat[at : at + _SAMPLE_LENGTH].tobytes() for at in starts)
        self.release(values)
        return sample

    def equals(self, other: "StoredTensor", rounding: bool = False) -> bool:
        """Whether every value is the same or, with `rounding`, is `other`'s in this one's type."""
        if other is self:
            return True
        if other.shape != self.shape:
            return False
        pairs = zip(self._pieces(), other._pieces(), strict=True)
        if other.type_code == self.type_code:  # NumPy compares its own types fastest
            bits = f"u{self.raw().itemsize}"
            return all(np.array_equal(a.view(bits), b.view(bits)) for a, b in pairs)
        dtype = self.dtype if rounding else FLOAT32
        return all(np.array_equal(a.astype(dtype), b.astype(dtype)) for a, b in pairs)

    def is_zero(self) -> bool:
        return not any(piece.any() for piece in self._pieces())

    def _pieces(self) -> Iterator[np.ndarray]:
        """The values in runs, each of which leaves this process's memory once it has been read."""
        values = np.atleast_1d(self.raw())
        step = max(1, _PIECE_LENGTH * len(values) // max(1, values.size))
        for start in range(0, len(values), step):
            yield (piece := values[start : start + step])
            self.release(piece)


@dataclass(frozen=True)
class GivenTensor:
    """An array of the caller's in the place of a stored tensor."""

    name: str
    array: Array

    def view(self) -> Array:
        return self.array

    raw = view

    def with_view(self, name: str, view: Array) -> "GivenTensor":
        return GivenTensor(name, view)

    def release(self, piece: np.ndarray) -> None:
        """Its memory is the caller's."""


Tensor = StoredTensor | GivenTensor


def weight_files(folder: Path, is_wanted: Callable[[str], bool]) -> list[str]:
    """The names of the files that should hold the wanted tensors."""
    if exists(folder / SINGLE_FILE) or not exists(folder / INDEX_FILE):
        return [SINGLE_FILE]
    index = Settings(read_json(folder / INDEX_FILE), str(folder / INDEX_FILE))
    if not (weight_map := index.section("weight_map")):
        index.refuse("weight_map", "a file for each tensor")
    names = [file for name, file in weight_map.items() if is_wanted(name)]
    for name in names:
        # Only the name is judged: the files of a hub snapshot are links that lead out of it.
        if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InvalidArgument(f"{index.source} names {name!r}, not a file inside its folder")
    return sorted(set(names))


def map_tensors(path: Path) -> dict[str, StoredTensor]:
    if not (exists(path) and path.is_file()):
        raise InvalidArgument(f"the checkpoint is incomplete: {str(path)!r} is missing")
    try:
        # The library checks the header against the file, but gives out only copies of tensors.
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except safetensors.SafetensorError as error:
        raise InvalidArgument(f"{path} is truncated or damaged: {error}") from error
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read: {error}") from error
    data_start = 8 + int.from_bytes(mapping[:8], "little")
    header = json.loads(mapping[8:data_start])
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            name,
            entry["dtype"],
            tuple(entry["shape"]),
            mapping,
            data_start + entry["data_offsets"][0],
        )
        for name, entry in header.items()
    }
