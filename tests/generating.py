"""Running requests, and judging their logits by transformers'."""

import copy
import itertools

import numpy as np
import pytest

from pyruntime import InferenceRequest
from tests.support import assert_close, relative_error

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "tensorrt")]
BACKENDS = ["cpu", *GPU_BACKENDS]
LOGITS = {"return_context_logits": True, "return_generation_logits": True}
SMALL = {
    "kv_cache_bytes": 32 << 20,
    "max_batch_size": 8,
    "max_beam_width": 8,
    "max_step_tokens": 128,
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_request_ids = itertools.count()


def random_prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(3, 300, length).tolist()


def make_request(prompt, max_new_tokens=8, **fields):
    request = InferenceRequest(next(_request_ids))
    for name, value in {"input_ids": prompt, "max_new_tokens": max_new_tokens, **fields}.items():
        setattr(request, name, value)
    return request


def respond(executor, prompt, max_new_tokens=8, **fields):
    response = executor.submit(make_request(prompt, max_new_tokens, **fields)).result(timeout=300)
    assert response.error is None, response.error
    return response


def load_reference(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32
    ), AutoTokenizer.from_pretrained(folder)


def reference_logits(model, tokens, dtype="float32", **inputs):
    import torch

    is_heavy = len(tokens) * model.num_parameters() > 1e9
    device = "cuda" if is_heavy and torch.cuda.is_available() else "cpu"
    if (dtype, device) != ("float32", "cpu"):
        model = copy.deepcopy(model).to(device)
        for parameter in model.parameters():  # as from_pretrained does: frequencies stay float32
            parameter.data = parameter.data.to(getattr(torch, dtype))
    with torch.no_grad():
        return (
            model(torch.tensor([tokens], device=device), **inputs).logits[0].float().cpu().numpy()
        )


def assert_logits_equal(logits, model, tokens, dtype, rows=slice(None), **inputs):
    """In float32, within 1e-4 of transformers'. In 16 bits, within twice its own 16-bit error."""
    expected, tolerance = reference_logits(model, tokens, **inputs)[rows], 1e-4
    if str(dtype) != "float32":
        tolerance = 2 * relative_error(
            reference_logits(model, tokens, str(dtype), **inputs)[rows], expected
        )
        assert tolerance < 0.2
    assert_close(logits, expected, tolerance)


def assert_response_equals(response, model, prompt, dtype, **inputs):
    """The generation logits of every beam, and the context logits if they were asked for."""
    if response.context_logits is not None:
        assert_logits_equal(response.context_logits, model, prompt, dtype, **inputs)
    for tokens, logits in zip(response.output_ids, response.generation_logits, strict=True):
        assert_logits_equal(
            logits, model, prompt + tokens, dtype, slice(len(prompt) - 1, -1), **inputs
        )
