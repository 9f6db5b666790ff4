"""The executor's features on the 1B shape: shared prefixes, adapters and a long queue."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyruntime import LLM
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


def run() -> Iterator[Result]:
    with random_llm("1B", "cuda", kv_cache_bytes=KV_CACHE_BYTES, max_batch_size=BATCH) as llm:
        yield _cached_prefix(llm)
        yield _adapters(llm)
        short, long = (_host_microseconds_a_step(llm, waiting) for waiting in (500, 5000))
        yield Result(
            "Host time of a step", "1B, batch 32, 5,000 waiting", "us", long, {"500 waiting": short}
        )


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


def _host_microseconds_a_step(llm: LLM, waiting: int) -> float:
    executor = llm.executor
    handles = [
        executor.submit(make_request(prompt, 50_000))
        for prompt in fresh_prompts(BATCH + waiting, 4)
    ]
    time.sleep(0.1)
    before = executor.statistics()
    time.sleep(0.3)
    after = executor.statistics()
    for handle in reversed(handles):
        handle.cancel()
    handles[0].result()
    if after.waiting_requests != waiting:
        raise AssertionError(f"expected {waiting} requests to wait, got {after.waiting_requests}")
    return 1e6 * (after.host_seconds - before.host_seconds) / (after.steps - before.steps)
