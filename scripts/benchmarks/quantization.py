"""How far quantised models are from their original, on the cpu back end.

Usage: python -m scripts.benchmarks.quantization MODEL [fp8 | int4 | QUANTISED_FOLDER]...
"""

import sys
from pydoc_data.topics import topics

import numpy as np

from pyruntime import LLM, Executor, InferenceRequest

_PASSAGES = ("assignment", "execmodel", "function", "import", "objects", "string-methods", "try")
_PASSAGE_TOKENS = 512


def log_probs(executor: Executor, tokens: list[int]) -> np.ndarray:
    fields = {"input_ids": tokens, "max_new_tokens": 1, "return_context_logits": True}
    logits = executor.submit(InferenceRequest(1, fields)).result().context_logits
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def main(model: str, *variants: str) -> None:
    with LLM(model, "cpu") as llm:
        passages = [llm.tokenizer.encode(topics[name])[:_PASSAGE_TOKENS] for name in _PASSAGES]
        originals = [log_probs(llm.executor, tokens) for tokens in passages]
    count = sum(map(len, passages))
    for variant in variants:
        source, setting = (model, variant) if variant in ("fp8", "int4") else (variant, None)
        divergence = agreeing = 0.0
        with Executor(source, "cpu", quantization=setting) as executor:
            for tokens, original in zip(passages, originals, strict=True):
                rounded = log_probs(executor, tokens)
                divergence += (np.exp(original) * (original - rounded)).sum()
                agreeing += (original.argmax(axis=1) == rounded.argmax(axis=1)).sum()
        print(
            f"{variant}: KL {divergence / count:.3f}, the same top token at "
            f"{agreeing / count:.0%} of {count} positions"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
