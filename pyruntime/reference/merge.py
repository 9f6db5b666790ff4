"""The twin of kernels/merge.py."""

import math

import numpy as np


def merge(
    outputs: np.ndarray,
    stats: np.ndarray,
    axis: int,
    merged: np.ndarray,
    merged_stats: np.ndarray | None = None,
    scale: float = 1.0,
) -> None:
    if not merged.size:
        return
    is_lse = stats.shape[-1] == 1
    maxima = stats[..., :1]
    sums = np.ones_like(maxima) if is_lse else stats[..., 1:]
    head_size = merged.size // math.prod(stats.shape[:axis] + stats.shape[axis + 1 : -1])
    values = outputs.reshape(*stats.shape[:-1], head_size).astype(np.float32)
    empty = (sums == 0) | np.isinf(maxima)
    with np.errstate(all="ignore"):
        top = np.where(empty, -np.inf, maxima).max(axis, keepdims=True, initial=-np.inf)
        weights = np.where(empty, 0, sums * np.exp(maxima - top))
        total = weights.sum(axis, keepdims=True)
        weighted = (weights * np.where(empty, 0, values)).sum(axis, keepdims=True)
        merged[...] = np.where(total == 0, 0, weighted * (scale / total)).reshape(merged.shape)
        if merged_stats is not None:
            joined = top + np.log(total) if is_lse else np.concatenate([top, total], -1)
            merged_stats[...] = joined.reshape(merged_stats.shape)
