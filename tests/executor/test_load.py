"""Thousands of mixed requests from many threads."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pyruntime import Executor, InvalidArgument, pack_words
from pyruntime.memory.cuda import cupy
from tests.generating import make_request

pytestmark = pytest.mark.gpu

KINDS = [
    {},
    {"is_streaming": True, "runtime_top_k": 20, "runtime_top_p": 0.9},
    {"temperature": 1.2, "repetition_penalty": 1.3, "return_log_probs": True},
    {"beam_width": 3},
    {"prompt_lookup": 3},
    {"return_generation_logits": True, "bad_words_list": pack_words([[5], [6, 7]])},
    {"prompt_embedding_table": np.ones((2, 64)), "return_context_logits": True},
    {"lora_weights": np.full((1, 1, 640), 0.01), "lora_config": [[1, 0, 2]], "lora_task_id": 1},
    {"logits_post_processor": lambda *_: 1 / 0},
    {"temperature": -1.0},
]


def client(executor, seed, count):
    """Returns how many requests were refused, and how each of the others ended."""
    random, outcomes = np.random.default_rng(seed), []
    for _ in range(count // 25):
        handles = []
        for _ in range(25):
            prompt = random.integers(3, 300, random.integers(1, 150))
            request = make_request(
                prompt, int(random.integers(1, 24)), end_id=2, **random.choice(KINDS)
            )
            try:
                handles.append(executor.submit(request))
            except InvalidArgument:
                outcomes.append("refused")
        for handle in handles:
            if random.random() < 0.1:
                handle.cancel()
            *earlier, last = handle
            assert last.is_final and not any(response.is_final for response in earlier)
            assert last.error is None or "ZeroDivisionError" in last.error
            outcomes.append(last.finish_reason)
    return outcomes


def run_clients(executor, first_seed, count):
    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(
            lambda seed: client(executor, seed, count // 8), range(first_seed, first_seed + 8)
        )
        return sum(outcomes, [])


@pytest.fixture
def pinned_bytes():
    """Counts what a fresh pinned pool takes from the driver."""
    taken = []

    def allocate(size):
        taken.append(size)
        return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)

    cupy.cuda.set_pinned_memory_allocator(cupy.cuda.PinnedMemoryPool(allocate).malloc)
    yield lambda: sum(taken)
    cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)


def test_5000_mixed_requests_are_all_answered_in_flat_memory(tiny, pinned_bytes):
    def megabytes():
        gc.collect()
        device = (
            cupy.get_default_memory_pool().total_bytes() + executor._backend._scratch.total_bytes()
        )
        host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return np.array([device, pinned_bytes(), host]) / 2**20

    with Executor(
        tiny("llama")[0], "cuda", "bfloat16", kv_cache_bytes=4 << 20, max_batch_size=64
    ) as executor:
        executor.warm_up()
        run_clients(executor, 0, 1000)
        before = megabytes()
        outcomes = run_clients(executor, 8, 5000)
        growth, statistics = megabytes() - before, executor.statistics()
    print(f"growth of device, pinned and host memory: {growth} MiB; {statistics}")
    assert len(outcomes) == 5000
    assert set(outcomes) == {"length", "end_id", "cancelled", "error", "refused"}
    assert statistics.free_pages == statistics.total_pages and statistics.preemptions > 0
    assert (growth < [1, 2, 16]).all()
