"""How far quantised models are from their original in float32.

On `cuda`, steps of up to 64 tokens are weight-only, and longer ones round the activations of FP8
matrices, so each variant is run both ways.
"""

import argparse
import itertools
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from pyruntime import LLM, Executor, InferenceRequest

_PASSAGES = ("assignment", "execmodel", "function", "import", "objects", "string-methods", "try")
_PASSAGE_TOKENS = 512
_STEP_TOKENS = {"cpu": [_PASSAGE_TOKENS], "cuda": [64, _PASSAGE_TOKENS]}
_ON_LOAD = {"unquantised": None, "fp8": "fp8", "int4": "int4"}
_LIMITS: dict[str, Any] = {"max_batch_size": 1, "max_beam_width": 1, "kv_cache_bytes": 1 << 30}


def log_probs(executor: Executor, tokens: list[int]) -> np.ndarray:
    fields = {"input_ids": tokens, "max_new_tokens": 1, "return_context_logits": True}
    logits: Any = executor.submit(InferenceRequest(1, fields)).result().context_logits
    shifted = logits - logits.max(axis=1, keepdims=True)
    totals = np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)
    return shifted - np.log(totals).astype(np.float32)


def loss(executor: Executor, passages: list[list[int]], originals: list[np.ndarray]) -> str:
    divergence = agreeing = 0.0
    for tokens, original in zip(passages, originals, strict=True):
        rounded = log_probs(executor, tokens)
        divergence += (np.exp(original) * (original - rounded)).sum(dtype=np.float64)
        agreeing += (original.argmax(axis=1) == rounded.argmax(axis=1)).sum()
    count = sum(map(len, passages))
    return (
        f"KL {divergence / count:.4f}, the same top token at {agreeing / count:.0%} of {count} "
        "positions"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("variants", nargs="+", help=f"{', '.join(_ON_LOAD)} or a quantised folder")
    parser.add_argument("--backend", choices=_STEP_TOKENS, default="cpu")
    parser.add_argument("--kv-cache-dtype", nargs="+", choices=("auto", "fp8"), default=["auto"])
    parser.add_argument("--context", type=int, help="read one text of this many tokens instead")
    flags = parser.parse_args()
    with LLM(flags.model, "cpu") as llm:
        passages = [llm.tokenizer.encode(topics[name])[:_PASSAGE_TOKENS] for name in _PASSAGES]
        if flags.context:
            text = "\n".join(topics[name] for name in _PASSAGES)
            passages = [llm.tokenizer.encode(text)[: flags.context]]
        originals = [log_probs(llm.executor, tokens) for tokens in passages]
    for variant, cache in itertools.product(flags.variants, flags.kv_cache_dtype):
        limits = {**_LIMITS, "kv_cache_dtype": cache}
        source, setting = flags.model if variant in _ON_LOAD else variant, _ON_LOAD.get(variant)
        for step in _STEP_TOKENS[flags.backend]:
            with Executor(
                source, flags.backend, quantization=setting, max_step_tokens=step, **limits
            ) as executor:
                figures = loss(executor, passages, originals)
            print(f"{variant}, {cache} cache, steps of {step} tokens: {figures}", flush=True)


if __name__ == "__main__":
    main()
