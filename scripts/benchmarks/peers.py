"""transformers on the workloads of generation.py, with random weights."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from scripts.benchmarks.generation import KV_CACHE_BYTES, OUTPUT, PROMPT, median_seconds
from scripts.benchmarks.results import Result
from scripts.benchmarks.shapes import SHAPES, fresh_prompts, kv_bytes_a_token


def run() -> Iterator[Result]:
    for shape in ("1B", "8B"):
        yield from Transformers(shape).run()


class Transformers:
    def __init__(self, shape: str) -> None:
        self.shape = shape
        with torch.device("cuda"):
            config = AutoConfig.for_model(**SHAPES[shape])
            self.model: Any = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="sdpa"
            ).eval()
        self.model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def run(self) -> Iterator[Result]:
        case = f"{self.shape}, greedy"
        yield Result(
            "Batch 1", case, "tokens/s", self._batch_of_one(), contender="transformers, compiled"
        )
        if self.shape == "8B":
            yield Result(
                "Prefill", "8B, 4,096 tokens", "ms", self._prefill(), contender="transformers, SDPA"
            )
            yield Result(
                "256 requests",
                "8B",
                "tokens/s",
                self._many_requests(),
                contender="transformers, continuous",
            )

    def generate_compiled(self) -> None:
        """A static cache makes `generate` compile its decode step, at the first call."""
        prompt = torch.tensor(fresh_prompts(1, PROMPT), device="cuda")
        tokens = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=OUTPUT,
            cache_implementation="static",
        )
        if len(tokens[0].tolist()) != PROMPT + OUTPUT:
            raise AssertionError("transformers ended early")

    def _batch_of_one(self) -> float:
        return OUTPUT / median_seconds(self.generate_compiled, 1)

    def _prefill(self) -> float:
        prompt = torch.tensor(fresh_prompts(1, 4096), device="cuda")
        with torch.no_grad():
            return 1e3 * median_seconds(
                lambda: self.model(prompt, logits_to_keep=1).logits.argmax().item()
            )

    def _many_requests(self) -> float:
        """From the start of the first request, so that setting up does not count."""
        batching = ContinuousBatchingConfig(
            num_blocks=KV_CACHE_BYTES // kv_bytes_a_token(self.shape) // 256, max_batch_tokens=4096
        )
        generation = GenerationConfig(max_new_tokens=128, do_sample=False, eos_token_id=-1)
        outputs = self.model.generate_batch(fresh_prompts(256, 128), generation, batching).values()
        if sum(len(output.generated_tokens) for output in outputs) != 256 * 128:
            raise AssertionError("transformers ended early")
        starts, ends = zip(*(output.lifespan for output in outputs), strict=True)
        return 256 * 128 / (max(ends) - min(starts))
