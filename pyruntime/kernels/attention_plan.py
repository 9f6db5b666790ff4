"""Launches cuda_src/attention/plan_attention.cu."""

import enum
from typing import NamedTuple

import numpy as np

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels.arguments import TokenBatch, Window
from pyruntime.kernels.loader import load, spec
from pyruntime.kernels.paged_cache import batch_struct, window_struct
from pyruntime.memory.cuda import cupy

PLAN_ATTENTION = spec("attention/plan_attention.cu", "plan_attention")

_MOST_HEADS_OF_RUNS = 16
_ITEM_WORDS = 8


class Tokens(enum.IntEnum):
    ALL = 0
    SINGLES = 1
    RUNS = 2


class Sharing(NamedTuple):
    """The kernel's struct of this name."""

    blocks: int
    round_pages: int
    least_rounds: int
    ample_rounds: int
    turns: int
    team_pages: int = 0
    rounds_down: bool = False


class Plan(NamedTuple):
    memory: Array
    struct: tuple[int, ...]
    tile_tokens: int
    tile_heads: int
    most_part_queries: int  # in all of its split tasks


def make_plan(
    batch: TokenBatch,
    window: Window,
    wanted: Tokens,
    sharing: Sharing,
    heads: int,
    kv_heads: int,
    tile_queries: int,
) -> Plan:
    tokens, group = batch.positions.size, heads // kv_heads
    most_heads = min(tile_queries, _MOST_HEADS_OF_RUNS) if wanted is Tokens.RUNS else tile_queries
    tile_heads = ceil_div(group, ceil_div(group, most_heads))
    head_tiles = kv_heads * ceil_div(group, tile_heads)
    tile_tokens = tile_queries // tile_heads if wanted is Tokens.RUNS else 1
    # At worst, an item of just over two parts' rounds makes three parts.
    workers = sharing.blocks * (2 if sharing.team_pages else 1)
    split_items = 3 * sharing.turns * workers // (2 * head_tiles)
    memory = cupy.empty((1 + split_items + tokens, _ITEM_WORDS), np.int32)
    counts = memory.data.ptr
    items = counts + memory.strides[0]
    struct = (counts, items, tokens, heads, group, tile_tokens, tile_heads, head_tiles)
    threads = min(1024, 32 * ceil_div(tokens, 32))
    load(PLAN_ATTENTION)(
        1, threads, struct, batch_struct(batch), window_struct(window), wanted, sharing
    )
    part_queries = split_items * head_tiles * tile_tokens * tile_heads
    return Plan(memory, struct, tile_tokens, tile_heads, part_queries)
