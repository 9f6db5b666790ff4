"""Whole generations through `LLM` and its executor, on the wall clock, with random weights."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from pyruntime import LLM, InferenceRequest
from scripts.benchmarks import timing
from scripts.benchmarks.results import Result
from scripts.benchmarks.shapes import (
    fresh_prompts,
    kv_bytes_a_token,
    random_llm,
    weight_bytes_read,
)

KV_CACHE_BYTES = 16 << 30
PROMPT, OUTPUT = 128, 256

_request_ids = itertools.count()


def run(backend: str) -> Iterator[Result]:
    for shape in ("1B", "8B"):
        with random_llm(shape, backend, kv_cache_bytes=KV_CACHE_BYTES) as llm:
            for result in _measure(llm, shape):
                yield dataclasses.replace(result, contender=f"pyruntime {backend}")


def median_seconds(action: Callable[[], object], repeats: int = 3) -> float:
    """After one run that is not counted."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def make_request(prompt: list[int], max_new_tokens: int, **fields: Any) -> InferenceRequest:
    request = InferenceRequest(next(_request_ids))
    for name, value in {"input_ids": prompt, "max_new_tokens": max_new_tokens, **fields}.items():
        setattr(request, name, value)
    return request


def generation_seconds(llm: LLM, batch: int, prompt: int, output: int, repeats: int = 3) -> float:
    batches = [fresh_prompts(batch, prompt) for _ in range(repeats + 1)]

    def generate() -> None:
        completions = llm.generate(batches.pop(), output, ignore_eos=True)
        if any(len(completion.token_ids) != output for completion in completions):
            raise AssertionError(f"a request ended early: {[c.error for c in completions]}")

    return median_seconds(generate, repeats)


def _measure(llm: LLM, shape: str) -> Iterator[Result]:
    _check_decoding_against_prefill(llm)
    yield from _batch_of_one(llm, shape)
    if shape == "8B":
        if llm.executor.backend == "cuda":
            yield from (_decode_steps(llm, shape, batch) for batch in (8, 32))
        yield _many_requests(llm)
        yield _prefill(llm)


def _check_decoding_against_prefill(llm: LLM) -> None:
    """The two share neither their attention nor their matrix kernels, and must agree."""
    (prompt,) = fresh_prompts(1, PROMPT - 8)
    decoded = llm.executor.submit(make_request(prompt, 9, return_generation_logits=True)).result()
    whole = make_request(prompt + decoded.output_ids[0][:8], 1, return_context_logits=True)
    context_logits: Any = llm.executor.submit(whole).result().context_logits
    generation_logits: Any = decoded.generation_logits
    timing.check_close(
        generation_logits[0], context_logits[-9:], 0.1, "decode steps against prefill"
    )


def _batch_of_one(llm: LLM, shape: str) -> Iterator[Result]:
    group, limit = "Batch 1", timing.copy_bandwidth() / weight_bytes_read(shape)
    greedy = OUTPUT / generation_seconds(llm, 1, PROMPT, OUTPUT, 2)
    yield Result(group, f"{shape}, greedy", "tokens/s", greedy, limit=limit)
    if llm.executor.backend == "cuda":

        def stream() -> None:
            options: dict[str, Any] = {"top_k": 50, "top_p": 0.9, "ignore_eos": True}
            if len(list(llm.stream(fresh_prompts(1, PROMPT)[0], OUTPUT, **options))) != OUTPUT:
                raise AssertionError("expected a piece of text for each token")

        sampled = OUTPUT / median_seconds(stream, 2)
        yield Result(group, f"{shape}, sampled and streamed", "tokens/s", sampled, limit=limit)


def _decode_steps(llm: LLM, shape: str, batch: int) -> Result:
    """The time of all the tokens, less that of the first."""
    whole, first = (generation_seconds(llm, batch, PROMPT, output) for output in (OUTPUT, 1))
    read = weight_bytes_read(shape) + batch * (PROMPT + OUTPUT / 2) * kv_bytes_a_token(shape)
    speed, limit = batch * (OUTPUT - 1) / (whole - first), batch * timing.copy_bandwidth() / read
    return Result("Decode steps", f"{shape}, batch {batch}", "tokens/s", speed, limit=limit)


def _many_requests(llm: LLM) -> Result:
    speed = 256 * 128 / generation_seconds(llm, 256, 128, 128, 1)
    return Result("256 requests", "8B", "tokens/s", speed)


def _prefill(llm: LLM) -> Result:
    seconds = generation_seconds(llm, 1, 4096, 1)
    return Result("Prefill", "8B, 4,096 tokens", "ms", 1e3 * seconds)
