"""Launches the attention kernels of cuda_src/attention/: decode, prefill, and their merge."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pyruntime.dtypes import FLOAT32, Array, ceil_div
from pyruntime.kernels.arguments import PAGE_SIZE, CacheScales, TokenBatch, Window
from pyruntime.kernels.attention_plan import PLAN_ATTENTION, Plan, Sharing, Tokens, make_plan
from pyruntime.kernels.loader import KernelSpec, Target, current_target, load, spec
from pyruntime.kernels.paged_cache import batch_struct, cache_struct, cache_type, window_struct
from pyruntime.kernels.tensor_map import Axis, tensor_map
from pyruntime.memory.cuda import cupy

_DECODE_STAGES = 3
_HOPPER_BARRIER_BYTES = 1024


class _Launch(NamedTuple):
    kernel: KernelSpec
    threads: int
    shared_bytes: int
    tile_queries: int
    sharing: Sharing


def specs(dtype: np.dtype, head_size: int, target: Target, fp8: bool = False) -> list[KernelSpec]:
    launches = (_decode(dtype, head_size, target, fp8), _prefill(dtype, head_size, target, fp8))
    return [PLAN_ATTENTION, *(launch.kernel for launch in launches), _merge_spec(dtype)]


def attend(
    queries: Array,
    cache: Array,
    batch: TokenBatch,
    window: Window,
    scale: float,
    out: Array,
    stats: Array | None = None,
    scales: CacheScales | None = None,
) -> None:
    """Attention of `queries` [tokens, heads, head_size] over one layer's `cache`.

    `out` is [tokens, heads, head_size] or, for Helix, [groups, tokens, heads / groups, head_size].
    `stats` has the same leading axes, and holds (max, sum). An FP8 cache, and no other, comes
    with `scales`.
    """
    _, heads, head_size = queries.shape
    target, plans = current_target(), {} if batch.plans is None else batch.plans
    fp8, scale = scales is not None, scale * (scales.key if scales else 1)
    if queries.strides[0] <= 0:  # a tensor map cannot step backwards
        target = replace(target, hopper=False)
    context = (
        batch_struct(batch),
        window_struct(window),
        float(scale),
        cache_struct(cache, scales),
    )
    by_pointer = (queries, queries.strides[0] // queries.itemsize)
    for wanted in (Tokens.RUNS, Tokens.SINGLES) if batch.has_runs else (Tokens.ALL,):
        choose = _prefill if wanted is Tokens.RUNS else _decode
        launch = choose(queries.dtype, head_size, target, fp8)
        key = (window, wanted, launch.sharing, heads, cache.shape[2], launch.tile_queries)
        if not (planned_earlier := key in plans):
            plans[key] = make_plan(batch, *key)
        plan: Plan = plans[key]

        inputs: tuple[Any, ...] = (*context, *by_pointer)
        if wanted is not Tokens.RUNS:
            inputs = (planned_earlier, *inputs)
        elif _suits_hopper(head_size, target):
            inputs = (*context, _tensor_maps(cache, queries, plan, fp8))
        parts = cupy.empty(plan.most_part_queries * (head_size + 2), FLOAT32)
        part_stats = parts.data.ptr + plan.most_part_queries * head_size * parts.itemsize
        outputs = ((out, stats, out.shape[-2], parts, part_stats), plan.struct)
        blocks = launch.sharing.blocks
        load(launch.kernel)(blocks, launch.threads, *outputs, *inputs, shared=launch.shared_bytes)
        merge_threads = 512 if wanted is Tokens.RUNS else 128
        merge_blocks = min(blocks, 2 * target.multiprocessors)
        load(_merge_spec(queries.dtype))(merge_blocks, merge_threads, *outputs, head_size)


def _tensor_maps(cache: Array, queries: Array, plan: Plan, fp8: bool) -> tuple[int, ...]:
    tokens, heads, head_size = queries.shape
    row, rows, slabs = 2 * head_size, max(cache.size // head_size, PAGE_SIZE), head_size // 64
    every_slab, token = Axis(slabs, 128, slabs), queries.strides[0]
    tile = Axis(heads, row, plan.tile_heads), Axis(tokens, token, plan.tile_tokens)
    of_queries = tensor_map(queries, *tile, Axis(slabs, 128, 1))
    if fp8:  # the other two are not read
        return of_queries * 3
    return (
        *of_queries,
        *tensor_map(cache, Axis(8, row, 8), every_slab, Axis(rows // 8, 8 * row, PAGE_SIZE // 8)),
        *tensor_map(cache, Axis(PAGE_SIZE, row, PAGE_SIZE), every_slab, Axis(rows, row, 1)),
    )


def _suits_hopper(head_size: int, target: Target) -> bool:
    return target.hopper and head_size % 64 == 0


def _row_bytes(head_size: int) -> int:
    return ceil_div(head_size, 64) * 128


# Wide heads get fewer warps, so that every portable block fits the 99 KiB of the smallest GPUs.
@functools.cache
def _decode(dtype: np.dtype, head_size: int, target: Target, fp8: bool) -> _Launch:
    row_bytes, queries = (_row_bytes(head_size // 2), 8) if fp8 else (_row_bytes(head_size), 16)
    ring_bytes = _DECODE_STAGES * 2 * PAGE_SIZE * row_bytes
    warps, team_pages = (4, 24) if head_size <= 128 else (2, 0)
    shape = (head_size, warps, _DECODE_STAGES, *cache_type(fp8))
    kernel = spec("attention/decode_attention.cu", "decode_attention", dtype, *shape)
    blocks = target.multiprocessors * (min(target.max_shared_bytes // ring_bytes, 12) // warps)
    sharing = Sharing(
        blocks, warps, least_rounds=1, ample_rounds=64, turns=2, team_pages=team_pages
    )
    return _Launch(kernel, 32 * warps, warps * ring_bytes, queries, sharing)


@functools.cache
def _prefill(dtype: np.dtype, head_size: int, target: Target, fp8: bool) -> _Launch:
    if _suits_hopper(head_size, target):
        threads, queries, (keys, stages) = 384, 128, (128, 3) if head_size <= 128 else (64, 2)
        spare = _HOPPER_BARRIER_BYTES
        if fp8:  # a stage makes room for a round's codes, and the claimed task's number
            stages, spare = 2, spare + 2 * keys * head_size + 16
        name, shape = "prefill_attention_hopper", [keys, stages]
    else:
        warps = 8 if head_size <= 128 else 4
        threads, queries, keys, stages = 32 * warps, 16 * warps, 8 * warps, 2
        name, shape, spare = "prefill_attention", [warps], 0
    kernel = spec(f"attention/{name}.cu", name, dtype, head_size, *shape, *cache_type(fp8))
    shared_bytes = (queries + 2 * stages * keys) * _row_bytes(head_size) + spare
    sharing = Sharing(
        target.multiprocessors, keys // PAGE_SIZE, least_rounds=4, ample_rounds=16, turns=2
    )
    return _Launch(kernel, threads, shared_bytes, queries, sharing)


def _merge_spec(dtype: np.dtype) -> KernelSpec:
    return spec("attention/merge_parts.cu", "merge_parts", dtype)
