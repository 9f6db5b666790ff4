"""The ExpertTiles of cuda_src/experts/tiles.cuh, by which a linear kernel serves experts."""

from typing import NamedTuple


class ExpertTiles(NamedTuple):
    """A launcher that is given these takes its layer for the first of `experts` in memory."""

    experts: int
    blocks: int  # along grid.z, a tile each
    tokens: int  # the most that one has
    struct: tuple[object, ...]


ONE_TILE = ExpertTiles(1, 1, 0, (None, None, 0, 0))  # of a layer without experts
