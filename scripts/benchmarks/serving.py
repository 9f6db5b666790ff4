"""The executor's features on the 1B shape: shared prefixes, adapters and a long queue."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyruntime import LLM, Executor, RequestHandle
from scripts.benchmarks.generation import (
    KV_CACHE_BYTES,
    OUTPUT,
    PROMPT,
    generation_seconds,
    make_request,
    median_seconds,
)
from scripts.benchmarks.results import Result
from scripts.benchmarks.shapes import SHAPES, fresh_prompts, random_llm

BATCH, ADAPTERS, RANK = 32, 8, 16
QUEUE_ROUNDS, WINDOW_STEPS = 12, 16


def run() -> Iterator[Result]:
    with random_llm("1B", "cuda", kv_cache_bytes=KV_CACHE_BYTES, max_batch_size=BATCH) as llm:
        yield _cached_prefix(llm)
        yield _adapters(llm)
        yield _long_queue(llm)


def _cached_prefix(llm: LLM) -> Result:
    cold, (prefix,) = generation_seconds(llm, 1, 2016, 1, 9), fresh_prompts(1, 2000)
    prompts = [prefix + question for question in fresh_prompts(10, 16)]
    warm = median_seconds(lambda: llm.generate([prompts.pop()], 1), 9)
    if llm.executor.statistics().cached_tokens != 9 * len(prefix):
        raise AssertionError("expected the prefix, and nothing else, to come from the cache")
    return Result(
        "First token",
        "1B, 2,000 tokens cached and 16 new",
        "ms",
        1e3 * warm,
        {"uncached": 1e3 * cold},
    )


def _random_adapter(seed: int) -> dict[str, Any]:
    """On all seven projections of every layer."""
    hidden, inner = SHAPES["1B"]["hidden_size"], SHAPES["1B"]["intermediate_size"]
    features = {1: hidden, 2: hidden // 4, 3: hidden // 4, 4: hidden, 5: inner, 6: inner, 7: inner}
    config = [
        (module, layer, RANK)
        for layer in range(SHAPES["1B"]["num_hidden_layers"])
        for module in features
    ]
    row = 0.02 * np.random.default_rng(seed).standard_normal(RANK * (hidden + inner), np.float32)
    weights = np.tile(row, (len(config), 1))
    for values, (module, _, _) in zip(weights, config, strict=True):
        values[RANK * (hidden + features[module]) :] = 0
    return {"lora_weights": weights, "lora_config": config}


def _adapters(llm: LLM) -> Result:
    (prompt,) = fresh_prompts(1, 8)
    answers = set()
    for task in range(ADAPTERS):
        request = make_request(prompt, 8, lora_task_id=task, **_random_adapter(task))
        answers.add(tuple(llm.executor.submit(request).result().output_ids[0]))
    if len(answers) != ADAPTERS:
        raise AssertionError("expected each adapter to change the answer in its own way")

    def speed(with_adapters: bool) -> float:
        def generate() -> None:
            requests = [
                make_request(
                    prompt, OUTPUT, lora_task_id=index % ADAPTERS if with_adapters else None
                )
                for index, prompt in enumerate(fresh_prompts(BATCH, PROMPT))
            ]
            for handle in list(map(llm.executor.submit, requests)):
                if len(handle.result().output_ids[0]) != OUTPUT:
                    raise AssertionError(handle.result().error)

        return BATCH * OUTPUT / median_seconds(generate)

    return Result(
        "LoRA",
        "1B, batch 32, 8 adapters of rank 16",
        "tokens/s",
        speed(True),
        {"plain": speed(False)},
    )


def _long_queue(llm: LLM) -> Result:
    """The short queue is timed before and after the long one, beside the same running batch."""

    def submit(count: int) -> list[RequestHandle]:
        return [llm.executor.submit(make_request(ids, 50_000)) for ids in fresh_prompts(count, 4)]

    short, long = [], []
    for _ in range(QUEUE_ROUNDS):
        first = submit(BATCH + 500)
        short += _host_microseconds_a_step(llm.executor, 500, windows=10)
        more = submit(4500)
        long += _host_microseconds_a_step(llm.executor, 5000, windows=20)
        _cancel(more)
        short += _host_microseconds_a_step(llm.executor, 500, windows=10)
        _cancel(first)
    peers = {"500 waiting": statistics.median(short)}
    return Result(
        "Host time of a step", "1B, batch 32, 5,000 waiting", "us", statistics.median(long), peers
    )


def _cancel(handles: list[RequestHandle]) -> None:
    for handle in reversed(handles):
        handle.cancel()
    for handle in handles:
        handle.result()


def _host_microseconds_a_step(executor: Executor, waiting: int, windows: int) -> list[float]:
    """The mean in each window. One lasts until it holds WINDOW_STEPS steps."""
    samples = [executor.statistics()]
    while len(samples) < windows + 2:  # the first window, in which requests arrive, is dropped
        time.sleep(0.01)
        now = executor.statistics()
        if (total := now.running_requests + now.waiting_requests) != BATCH + waiting:
            raise AssertionError(f"expected {BATCH + waiting} requests in flight, got {total}")
        if now.steps >= samples[-1].steps + WINDOW_STEPS:
            samples.append(now)
    if now.waiting_requests != waiting:
        raise AssertionError(f"expected {waiting} requests to wait, got {now.waiting_requests}")
    return [
        1e6 * (after.host_seconds - before.host_seconds) / (after.steps - before.steps)
        for before, after in itertools.pairwise(samples[1:])
    ]
