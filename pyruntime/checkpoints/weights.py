"""Declarations of weights: which stored tensors make up each array, and how ranks share it.

A model is a tree of frozen dataclasses and tuples. As declared, its leaves are `Weight`s and
`Constant`s. Loading gives the same tree with arrays in their places.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from pyruntime.kernels.arguments import Shard

T = TypeVar("T")

# The fastest products take so many columns at a time. Only a tiny matrix is cut finer.
SPLIT_MULTIPLE = 64


@dataclass(frozen=True)
class Part:
    """A stored matrix or vector, and the slice of it that is kept."""

    name: str
    shape: tuple[int, ...]  # [out, in] or [out]
    kept: tuple[range, ...]  # for each axis of `shape`
    transposed: bool = False  # stored as [in, out]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def select(self, stored: np.ndarray) -> np.ndarray:
        values = stored.T if self.transposed else stored
        return values[tuple(slice(axis.start, axis.stop) for axis in self.kept)]


class Split(enum.Enum):
    """What each rank holds of a weight."""

    ALL = enum.auto()
    ROWS = enum.auto()  # its run of each part's rows
    COLUMNS = enum.auto()
    FIRST_RANK_ONLY = enum.auto()  # a bias, where the ranks' outputs are summed


@dataclass(frozen=True)
class Weight:
    """One array on the device: the rows of its parts, one after the other."""

    parts: tuple[Part, ...]
    split: Split = Split.ALL
    split_multiple: int = SPLIT_MULTIPLE
    float32: bool = False  # whatever the model's type, which would round it too coarsely

    @classmethod
    def whole(cls, name: str, *shape: int) -> Self:
        return cls((Part(name, shape, tuple(map(range, shape))),))

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(len(part.kept[0]) for part in self.parts)
        return (rows, *map(len, self.parts[0].kept[1:]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def on_rank(self, shard: Shard) -> Self | None:
        if self.split is Split.FIRST_RANK_ONLY and shard.rank:
            return None
        if self.split not in (Split.ROWS, Split.COLUMNS):
            return self
        axis, parts = int(self.split is Split.COLUMNS), []
        for part in self.parts:
            kept = list(part.kept)
            run = shard_range(len(kept[axis]), shard, self.split_multiple)
            kept[axis] = kept[axis][run.start : run.stop]
            parts.append(dataclasses.replace(part, kept=tuple(kept)))
        return dataclasses.replace(self, parts=tuple(parts))


@dataclass(frozen=True)
class Constant:
    """A float32 vector that is worked out from the configuration."""

    values: tuple[float, ...]


def shard_range(size: int, shard: Shard, multiple: int = 8) -> range:
    """A rank's run of `size` items. It starts at a multiple of `multiple`, or else of 8."""
    step = next((step for step in (multiple, 8) if size >= step * shard.size), 1)
    start, stop = (
        size // step * rank // shard.size * step for rank in (shard.rank, shard.rank + 1)
    )
    return range(start, size if shard.rank == shard.size - 1 else stop)


def on_rank(tree: T, shard: Shard) -> T:
    """The declarations of one rank's share of `tree`."""
    return tree if shard.size == 1 else replace_all(tree, Weight, lambda each: each.on_rank(shard))


def find_all(tree: Any, kind: type[T]) -> list[T]:
    """The distinct nodes of this kind, in order."""

    def visit(node: Any) -> Iterator[T]:
        if isinstance(node, kind):
            yield node
        else:
            for child in _children(node).values():
                yield from visit(child)

    return list(dict.fromkeys(visit(tree)))


def parts_of(tree: Any) -> list[Part]:
    return [part for weight in find_all(tree, Weight) for part in weight.parts]


def loaded_arrays(declared: Any, loaded: Any) -> dict[Weight, Any]:
    """The array that stands in `loaded` for each weight of `declared`."""
    if isinstance(declared, Weight):
        return {declared: loaded}
    arrays, counterparts = {}, _children(loaded)
    for key, child in _children(declared).items():
        arrays.update(loaded_arrays(child, counterparts[key]))
    return arrays


def replace_all(tree: Any, kind: type[T], replacement: Callable[[T], Any]) -> Any:
    if isinstance(tree, kind):
        return replacement(tree)
    children = {key: replace_all(each, kind, replacement) for key, each in _children(tree).items()}
    if not children:
        return tree
    return tuple(children.values()) if isinstance(tree, tuple) else type(tree)(**children)


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, tuple):
        return dict(enumerate(node))
    kind: type = type(node)
    return {name: getattr(node, name) for name in _branches(kind)}


@functools.cache
def _branches(kind: type) -> tuple[str, ...]:
    if issubclass(kind, Weight | Constant) or not dataclasses.is_dataclass(kind):
        return ()
    return tuple(field.name for field in dataclasses.fields(kind))
