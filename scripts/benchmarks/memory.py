"""GPU memory beyond weights and KV pages, of a process of its own, CUDA's context included."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import cupy

from scripts.benchmarks.generation import KV_CACHE_BYTES
from scripts.benchmarks.results import Result
from scripts.benchmarks.shapes import (
    SHAPES,
    VOCAB_SIZE,
    fresh_prompts,
    random_llm,
    weight_bytes_read,
)


def run() -> Iterator[Result]:
    before = _free_bytes()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        after = process.submit(_free_bytes_after_full_batches).result()
    weights = weight_bytes_read("8B") + 2 * VOCAB_SIZE * SHAPES["8B"]["hidden_size"]
    extra = before - after - weights - KV_CACHE_BYTES
    yield Result("GPU memory", "8B, beyond weights and KV pages", "GiB", extra / 2**30)


def _free_bytes() -> int:
    return int(cupy.cuda.Device().mem_info[0])


def _free_bytes_after_full_batches() -> int:
    """No pool gives memory back, so this is the peak."""
    with random_llm("8B", "cuda", kv_cache_bytes=KV_CACHE_BYTES) as llm:
        llm.executor.warm_up()
        llm.generate(fresh_prompts(256, 128) + fresh_prompts(1, 4096), 16)
        return _free_bytes()
