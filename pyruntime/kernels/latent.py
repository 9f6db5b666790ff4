"""Launches the kernels of cuda_src/latent/ that come before and after `attend`.

A plain key is K c, for a cached latent c. Since q . K c = K^T q . c, the queries can take K on, so
that the cache need not be expanded. In the same way V is applied once, to the weighted latents.
"""

import numpy as np

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels.arguments import PAGE_SIZE, Adapters, CacheScales, Latent, TokenBatch
from pyruntime.kernels.loader import KernelSpec, load, spec
from pyruntime.kernels.packed_matrix import widened, widening_specs
from pyruntime.kernels.paged_cache import batch_struct, cache_struct, cache_type
from pyruntime.memory.cuda import cupy

_TOKENS, _COLUMNS, _THREADS = 32, 64, 128  # of fold.cu
_PAGE_HEADS = spec("latent/expand.cu", "page_heads")


def specs(dtype: np.dtype, latent: Latent, fp8: bool) -> list[KernelSpec]:
    return [
        *(_append_spec(dtype, fp8), _gather_spec(dtype, fp8), _PAGE_HEADS, _lora_spec(dtype)),
        *(_product_spec(dtype, latent.plain_size, True), _product_spec(dtype, latent.size, False)),
        *widening_specs(latent.expansion.weight),
    ]


def append_latent(
    compressed: Array,
    queries: Array,
    cache: Array,
    batch: TokenBatch,
    latent: Latent,
    scales: CacheScales | None = None,
) -> Array:
    """Store `compressed` [tokens, latent + rotary], with its latent normed and its key turned.

    Returns `queries` [tokens, heads, plain + rotary], whose rotary parts are turned in place.
    """
    rotary, norm = latent.rotary, latent.norm
    load(_append_spec(queries.dtype, scales is not None))(
        len(queries),
        256,
        *(_head_rows(queries[:, :, latent.plain_size :]), queries.shape[1]),
        *(compressed, compressed.strides[0] // compressed.itemsize),
        *(cache_struct(cache, scales), batch_struct(batch)),
        *(norm.weight, latent.size, float(norm.eps)),
        *(rotary.frequencies, rotary.frequencies.size, float(rotary.scale), latent.neighbour_pairs),
    )
    return queries


def fold_queries(queries: Array, latent: Latent, adapters: Adapters | None = None) -> Array:
    """From [tokens, heads, plain + rotary] to [tokens, heads, latent + rotary]."""
    tokens, heads, head_size = queries.shape
    out = cupy.empty((tokens, heads, latent.size + head_size - latent.plain_size), queries.dtype)
    _multiply_heads(out, queries, latent, 0, adapters, folds=True)
    return out


def unfold_values(
    mixed: Array, first_head: int, latent: Latent, out: Array, adapters: Adapters | None = None
) -> None:
    """From [tokens, heads, latent] to [tokens, heads, value], for heads from `first_head` on."""
    first_row = first_head * (latent.plain_size + latent.value_size) + latent.plain_size
    _multiply_heads(out, mixed, latent, first_row, adapters, folds=False)


def gather_latents(
    cache: Array, pages: Array, latent: Latent, scales: CacheScales | None = None
) -> tuple[Array, Array]:
    """The latents and the rotary keys of these pages, each [positions, its size]."""
    dtype, sizes = latent.norm.weight.dtype, (latent.size, cache.shape[-1] - latent.size)
    latents, keys = (cupy.empty((len(pages) * PAGE_SIZE, size), dtype) for size in sizes)
    kernel = load(_gather_spec(dtype, scales is not None))
    kernel(len(pages), 256, latents, keys, cache_struct(cache, scales), pages, *sizes)
    return latents, keys


def page_heads(expanded: Array, rotary_keys: Array, latent: Latent) -> Array:
    """An ordinary cache of the pages whose latents became `expanded` [positions, heads, size]."""
    positions, heads, _ = expanded.shape
    pages, sizes = positions // PAGE_SIZE, (latent.plain_size, rotary_keys.shape[1])
    cache = cupy.empty((pages, 2, heads, PAGE_SIZE, sum(sizes)), expanded.dtype)
    vectors = (size // 8 for size in (*sizes, latent.value_size))
    load(_PAGE_HEADS)((pages, heads), _THREADS, cache, expanded, rotary_keys, *vectors)
    return cache


def _multiply_heads(
    out: Array, x: Array, latent: Latent, first_row: int, adapters: Adapters | None, folds: bool
) -> None:
    (tokens, heads, width), matrix = x.shape, widened(latent.expansion.weight)
    inner, columns = (latent.plain_size, latent.size) if folds else (latent.size, latent.value_size)
    own_rows = (first_row, latent.plain_size + latent.value_size, latent.size)
    both = (_head_rows(out), _head_rows(x))
    load(_product_spec(x.dtype, inner, folds))(
        (ceil_div(tokens, _TOKENS), ceil_div(columns, _COLUMNS), heads),
        _THREADS,
        *(*both, tokens, columns, width - inner),
        *(own_rows, matrix, matrix is latent.expansion.weight),
        shared=(_TOKENS + _COLUMNS) * 128 * ceil_div(inner, 64),
    )
    if adapters:
        bank, slots = adapters
        sizes = (inner, columns, folds, own_rows)
        load(_lora_spec(x.dtype))((tokens, heads), _THREADS, *both, *sizes, slots, bank.table)


def _head_rows(array: Array) -> tuple[object, ...]:
    return (array, *(stride // array.itemsize for stride in array.strides[:2]))


def _append_spec(dtype: np.dtype, fp8: bool) -> KernelSpec:
    return spec("latent/append.cu", "append_latent", dtype, *cache_type(fp8))


def _gather_spec(dtype: np.dtype, fp8: bool) -> KernelSpec:
    return spec("latent/expand.cu", "gather_latents", dtype, *cache_type(fp8))


def _product_spec(dtype: np.dtype, inner: int, folds: bool) -> KernelSpec:
    return spec("latent/fold.cu", "head_product", dtype, inner, folds)


def _lora_spec(dtype: np.dtype) -> KernelSpec:
    return spec("latent/fold.cu", "head_lora", dtype)
