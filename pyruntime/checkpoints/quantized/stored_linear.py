"""Checked access to the tensors of one linear layer in a quantised checkpoint."""

from collections.abc import Collection, Mapping
from typing import NoReturn

from pyruntime.checkpoints.quantized.config import Block, Kind, Quantization, Scheme
from pyruntime.checkpoints.tensors import StoredTensor
from pyruntime.checkpoints.weights import Part
from pyruntime.dtypes import ceil_div
from pyruntime.errors import InvalidArgument

Shape = tuple[int, ...]


class StoredLinear:
    """Tensors go by the last word of their names. Whichever a reader takes count as read."""

    def __init__(
        self, part: Part, tensors: Mapping[str, StoredTensor], quantization: Quantization
    ) -> None:
        self.module, self.transposed = part.name.removesuffix(".weight"), part.transposed
        self.rows, self.columns = part.shape
        self.quantization = quantization
        self.taken: list[StoredTensor] = []
        self._tensors = tensors

    def type_of(self, word: str) -> str | None:
        """None if there is no such tensor."""
        tensor = self._tensors.get(f"{self.module}.{word}")
        return tensor.type_code if tensor else None

    def schemes(self, kind: Kind) -> list[Scheme]:
        return [scheme for scheme in self.quantization.schemes if scheme.kind == kind]

    def grid(self, block: Block) -> tuple[int, int]:
        """How many blocks cover the matrix, down and across."""
        return ceil_div(self.rows, block[0]), ceil_div(self.columns, block[1])

    def take(self, word: str, types: Collection[str], *shapes: Shape) -> StoredTensor:
        tensor = self._find(word)
        if tensor.type_code not in types or tensor.shape not in shapes:
            self._refuse(tensor, types, shapes)
        self.taken.append(tensor)
        return tensor

    def skip(self, *words: str) -> None:
        self.taken += [self._find(word) for word in words if self.type_of(word)]

    def take_scales(
        self, word: str, types: Collection[str], blocks: Collection[Block], transposed: bool = False
    ) -> tuple[StoredTensor, Block]:
        """The scales, and which of config.json's `blocks` they are for.

        Their shape alone cannot tell: two scales for 192 columns may stand for 96 each, or for 128
        and 64.
        """
        fitted = {(min(rows, self.rows), min(columns, self.columns)) for rows, columns in blocks}
        by_shape: dict[Shape, list[Block]] = {}
        for block in sorted(fitted):
            grid = self.grid(block)
            for shape in [grid[::-1] if transposed else grid] + [(), (1,)] * (grid == (1, 1)):
                by_shape.setdefault(shape, []).append(block)
        scales = self.take(word, types, *by_shape)
        block, *others = by_shape[scales.shape]
        if others:
            raise InvalidArgument(
                f"tensor {scales.name} fits blocks of both {list(block)} and {list(others[0])}, "
                "which config.json names; quantise the model with one of them"
            )
        return scales, block

    def _find(self, word: str) -> StoredTensor:
        if (name := f"{self.module}.{word}") not in self._tensors:
            raise InvalidArgument(
                f"the checkpoint is incomplete: a quantised layer has no {name}; download it "
                "again, or use the 16-bit original"
            )
        return self._tensors[name]

    def _refuse(
        self, tensor: StoredTensor, types: Collection[str], shapes: Collection[Shape]
    ) -> NoReturn:
        listed = " or ".join(str(list(shape)) for shape in shapes)
        origin = "" if tensor.strides is None else ", cut from a stack of experts"
        raise InvalidArgument(
            f"tensor {tensor.name}{origin}: expected {' or '.join(types)} of shape {listed} from "
            f"config.json, got {tensor.type_code} {list(tensor.shape)}; use the config.json that "
            "was written with it, or the 16-bit original"
        )
