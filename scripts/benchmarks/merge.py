"""The Helix merge, beside torch and the recorded times of two other kernels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import torch

from pyruntime import helix_post_process, to_torch
from pyruntime.dtypes import BFLOAT16, FLOAT32
from scripts.benchmarks import timing
from scripts.benchmarks.results import Result

# (cp, tokens, heads, head size): microseconds recorded on an H200, by the same method.
RECORDED = {
    (4, 1, 16, 512): {"FlashInfer": 1.7, "TensorRT-LLM": 1.7},
    (8, 32, 16, 512): {"FlashInfer": 5.8, "TensorRT-LLM": 3.2},
    (16, 16, 64, 512): {"FlashInfer": 9.1, "TensorRT-LLM": 6.6},
    (64, 8, 2, 512): {"FlashInfer": 5.0, "TensorRT-LLM": 6.9},
    (8, 1024, 32, 128): {"FlashInfer": 24.1, "TensorRT-LLM": 31.2},
    (4, 1024, 128, 512): {"TensorRT-LLM": 184.9},
}


def run() -> Iterator[Result]:
    return map(_time_shape, RECORDED)


def torch_merge(o: Any, stats: Any) -> Any:
    maxima, sums = stats.unbind(-1)
    weights = sums * (maxima - maxima.amax(0)).exp()
    weights = (weights / weights.sum(0))[..., None]
    return (o.view(*stats.shape[:3], -1) * weights).sum(0).to(o.dtype).flatten(1)


def _inputs(cp: int, tokens: int, heads: int, head_size: int) -> tuple[Any, Any]:
    stats = timing.random_normal((cp, tokens, heads, 2), FLOAT32)
    stats[..., 1] = 1 + abs(stats[..., 1])
    return timing.random_normal((cp, tokens, heads * head_size), BFLOAT16), stats


def _time_shape(shape: tuple[int, int, int, int]) -> Result:
    cp, tokens, heads, head_size = shape
    moved = tokens * heads * (cp * (2 * head_size + 8) + 2 * head_size)
    sets = [_inputs(*shape) for _ in range(timing.count_input_sets(moved))]
    torch_sets = [tuple(map(to_torch, arrays)) for arrays in sets]
    expected = cupy.from_dlpack(torch_merge(*torch_sets[0]).float())
    timing.check_close(helix_post_process(*sets[0]), expected, 5e-3, f"merge {shape}")

    calls = [partial(helix_post_process, o, stats, out=cupy.empty_like(o[0])) for o, stats in sets]
    peers = {f"{name} (recorded)": value for name, value in RECORDED[shape].items()}
    compiled = torch.compile(torch_merge, dynamic=False)
    for name, function in (("torch.compile", compiled), ("torch", torch_merge)):
        peer_calls = [partial(function, *tensors) for tensors in torch_sets]
        peers[name] = timing.torch_graph_microseconds(timing.repeated(peer_calls))
    ours = timing.graph_microseconds(timing.repeated(calls))
    limit = moved / timing.copy_bandwidth() * 1e6
    return Result("Helix merge", _label(shape), "us", ours, peers, limit)


def _label(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
