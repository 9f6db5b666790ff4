"""Whole requests on quantised weights, against transformers on the dequantised ones."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pyruntime import Executor
from pyruntime.checkpoints.quantized.loading import load_packed
from pyruntime.checkpoints.quantized.plan import plan_packed
from pyruntime.checkpoints.weights import Weight, parts_of
from pyruntime.dtypes import FLOAT32
from pyruntime.memory.device import HostDevice
from pyruntime.models.stored_model import StoredModel
from pyruntime.reference.packed import dequantize
from tests.generating import (
    SMALL,
    assert_response_equals,
    make_request,
    random_prompt,
    reference_logits,
    respond,
)
from tests.parallel.test_helix import serve
from tests.quantized.files import (
    DOWN,
    FORMATS,
    GATE,
    TOKENS,
    UP,
    WRITTEN,
    changed_copy,
    expected_logits,
    logits_of,
    read_tensors,
)
from tests.quantized.test_running import rounded_reference
from tests.support import assert_close, relative_error
from tests.tiny import save_peft_adapter, save_tiny

BACKENDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LOGITS = {"return_generation_logits": True}
ALL_LOGITS = {"return_context_logits": True, **LOGITS}
LONG_PROMPT = [token % 32 for token in random_prompt(100)]  # more than a weight-only step


@functools.cache
def written_reference(name):
    """Our dequantised weights in transformers, which give the logits of the writer's own."""
    settings = json.loads((WRITTEN / name / "config.json").read_text())
    del settings["quantization_config"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    stored, parameters = StoredModel(WRITTEN / name), dict(model.named_parameters())
    sources = stored.packed_sources()
    for part in parts_of(stored.architecture.model):
        if part.name in sources:
            planned = plan_packed(Weight.whole(part.name, *part.shape), sources)
            values = dequantize(load_packed(planned, HostDevice(), FLOAT32))
        else:
            values = stored.tensor(part).view().astype(FLOAT32)
        parameter = parameters.get(part.name, parameters.get(f"model.{part.name}"))
        parameter.data = torch.from_numpy(np.ascontiguousarray(values))
    assert_close(reference_logits(model.eval(), TOKENS), expected_logits(name), 1e-5)
    return model


def dtype_for(backend, name=""):
    if backend == "cpu":
        return "float32"
    return "float16" if name.startswith(("awq", "gptq")) else "bfloat16"


def assert_within_fp8_rounding(logits, model, prompt, dtype):
    """No further from float32 than twice transformers is, if it rounds its inputs to FP8 too."""

    def round_input(module, inputs):
        (x,) = inputs
        scale = x.float().abs().amax(-1, keepdim=True) / 448
        return ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)

    rounding, expected = copy.deepcopy(model), reference_logits(model, prompt)
    for module in rounding.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_input)
    loss = relative_error(reference_logits(rounding, prompt, dtype), expected)
    assert loss < 0.2
    assert_close(logits, expected, 2 * loss)


def check_short_and_long_prompts(executor, model, dtype, has_fp8):
    assert_response_equals(respond(executor, TOKENS, **ALL_LOGITS), model, TOKENS, dtype)
    response = respond(executor, LONG_PROMPT, **ALL_LOGITS)
    if has_fp8 and dtype != "float32":
        assert_within_fp8_rounding(response.context_logits, model, LONG_PROMPT, dtype)
    else:
        assert_response_equals(response, model, LONG_PROMPT, dtype)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_writers_files(backend, name):
    dtype, has_fp8 = dtype_for(backend, name), "fp8" in name or "mixed" in name
    with Executor(WRITTEN / name, backend, dtype, **SMALL) as executor:
        check_short_and_long_prompts(executor, written_reference(name), dtype, has_fp8)


@pytest.mark.parametrize("name", ["awq", "gptq-asymmetric"])
def test_gpt2_with_the_writers_tensors(tmp_path, name):
    """Its floats are stored as [in, out], but its codes lie like those of any other layer."""
    model = save_tiny("gpt2", tmp_path / "floats", hidden_size=64, n_inner=96, num_hidden_layers=1)
    origins = {"attn.c_attn": [GATE, UP], "mlp.c_fc": [UP], "mlp.c_proj": [DOWN]}
    origins["attn.c_proj"] = ["model.layers.0.self_attn.o_proj"]  # square, so either way fits
    written, tensors = read_tensors(WRITTEN / name), {}
    for layer, modules in origins.items():
        module = f"transformer.h.0.{layer}"
        floats = [written_reference(name).get_submodule(each).weight.data for each in modules]
        model.get_submodule(module).weight.data = torch.cat(floats).T
        tensors[f"{module}.weight"] = None
        for word in ("qweight", "qzeros", "scales"):
            tensors[f"{module}.{word}"] = torch.cat([written[f"{m}.{word}"] for m in modules], 1)
    settings = json.loads((WRITTEN / name / "config.json").read_text())["quantization_config"]
    folder = changed_copy(tmp_path / "floats", tmp_path / name, tensors, **settings)
    assert_close(logits_of(folder), reference_logits(model, TOKENS), 1e-5)


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_adapters_beams_drafts_and_cached_prefixes_after_quantising_on_load(
    tiny, tmp_path, backend, quantization
):
    folder, prompt, dtype = tiny("llama")[0], random_prompt(40), dtype_for(backend)
    model = rounded_reference("llama", folder, quantization)
    adapter, adapted = save_peft_adapter(model, tmp_path, 4)
    with Executor(folder, backend, dtype, quantization=quantization, **SMALL) as executor:
        check_short_and_long_prompts(executor, model, dtype, quantization == "fp8")
        weights, table = executor.read_lora(adapter)
        lora = {"lora_task_id": 1, "lora_weights": weights, "lora_config": table}
        cases = [(model, {"beam_width": 3}), (model, {"draft_input_ids": [4, 5]}), (adapted, lora)]
        for reference, fields in [*cases, (model, {})]:
            response = respond(executor, prompt, **LOGITS, **fields)
            assert_response_equals(response, reference, prompt, dtype)
        assert executor.statistics().cached_tokens > 0


@pytest.mark.gpu
def test_gpu_ranks_that_cut_through_groups(tmp_path):
    names, request = ["block-fp8", "awq", "compressed-mixed"], make_request(TOKENS, **ALL_LOGITS)
    settings = [{"backend": "cuda", "dtype": dtype_for("cuda", name), **SMALL} for name in names]
    tasks = [(WRITTEN / n, each, [[request]]) for n, each in zip(names, settings, strict=True)]
    for name, ((response,), _) in zip(names, serve(2, tasks, tmp_path), strict=True):
        assert_response_equals(response, written_reference(name), TOKENS, dtype_for("cuda", name))
