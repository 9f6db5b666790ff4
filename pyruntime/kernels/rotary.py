"""Launches cuda_src/attention/rotary.cu."""

import numpy as np

from pyruntime.dtypes import Array, ceil_div
from pyruntime.kernels.arguments import CacheScales, Norm, Rotary, TokenBatch
from pyruntime.kernels.loader import KernelSpec, load, spec
from pyruntime.kernels.paged_cache import batch_struct, cache_struct, cache_type

_NO_ROTATION = Rotary(None)


def specs(
    dtype: np.dtype, head_size: int, rotary: Rotary | None = None, fp8: bool = False
) -> list[KernelSpec]:
    turned = rotary.frequencies.size if rotary else head_size // 2
    return [
        spec("attention/rotary.cu", "rotate_and_append", dtype, head_size, turned, *cache_type(fp8))
    ]


def rotate_and_append(
    qkv: Array,
    cache: Array,
    batch: TokenBatch,
    rotary: Rotary | None,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    scales: CacheScales | None = None,
) -> Array:
    """Store the keys and values of `qkv` [tokens, all heads, head_size]; return its queries.

    An FP8 cache, and no other, comes with `scales`.
    """
    tokens, all_heads, head_size = qkv.shape
    heads = all_heads - 2 * cache.shape[2]
    (kernel,) = specs(qkv.dtype, head_size, rotary, scales is not None)
    rotary = rotary or _NO_ROTATION
    load(kernel)(
        tokens,
        min(512, 32 * ceil_div(all_heads * head_size, 16 * 32)),
        qkv,
        heads,
        cache_struct(cache, scales),
        batch_struct(batch),
        *(rotary.frequencies, float(rotary.scale)),
        *(float(rotary.query_growth), rotary.growth_period),
        query_norm and query_norm.weight,
        key_norm and key_norm.weight,
        float(query_norm.eps if query_norm else 0),
        float(query_norm.unit_offset if query_norm else 0),
    )
    return qkv[:, :heads]
