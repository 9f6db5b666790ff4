"""Experts and latent attention in 16 bits, and over long prompts, against transformers and peft."""

import functools

import numpy as np
import pytest

from pyruntime import LLM, Executor, InvalidArgument
from pyruntime.backends.cpu import CpuBackend
from pyruntime.checkpoints.checkpoint import Checkpoint
from pyruntime.layers.expanded_heads import LONG_RUN
from tests.clear_routing import save_clearly_routed, spare_the_rankings
from tests.generating import (
    BACKENDS,
    LOGITS,
    SMALL,
    assert_response_equals,
    make_request,
    random_prompt,
    respond,
)
from tests.models.test_cpu_families import save_adapter
from tests.parallel.test_helix import mixed_requests, serve
from tests.quantized.test_experts import mxfp4_reference
from tests.support import assert_close, relative_error
from tests.tiny import EXPERT_FAMILIES, make_config

WANTED = {"return_generation_logits": True}
# Hopper's kernels take heads in slabs of 64.
WIDE_HEADS = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
LONG_STEPS = {**SMALL, "max_step_tokens": LONG_RUN + 50}


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    @functools.cache
    def save(family, **overrides):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_clearly_routed(family, folder, **overrides)

    return save


def dtype_of(backend):
    return "float32" if backend == "cpu" else "bfloat16"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype"), [("cuda", "float16"), ("cuda", "bfloat16"), ("tensorrt", "bfloat16")]
)
@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_a_batch_of_unequal_prompts(routed, family, backend, dtype):
    (folder, model), prompts = routed(family), [random_prompt(length) for length in (200, 1, 47)]
    with Executor(folder, backend, dtype, **SMALL) as executor:
        handles = [executor.submit(make_request(prompt, 20, **LOGITS)) for prompt in prompts]
        for prompt, handle in zip(prompts, handles, strict=True):
            assert_response_equals(handle.result(), model, prompt, dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v3"])
def test_chunks_cached_prefixes_beams_drafts_and_adapters(routed, tmp_path, family, backend):
    (folder, model), prompt, dtype = routed(family), random_prompt(150), dtype_of(backend)
    adapted, sibling = save_adapter(model, tmp_path), prompt[:100] + random_prompt(9)
    spare_the_rankings(adapted)
    adapted.save_pretrained(tmp_path)
    with Executor(folder, backend, dtype, **SMALL | {"max_step_tokens": 80}) as executor:
        weights, table = executor.read_lora(tmp_path)
        lora = {"lora_task_id": 1, "lora_weights": weights, "lora_config": table}
        for tokens, reference, fields in (
            (prompt, model, {}),
            (sibling, model, {"beam_width": 2}),
            (prompt, model, {"draft_input_ids": [4, 5]}),
            (sibling, adapted, lora),
        ):
            response = respond(executor, tokens, 12, **fields, **WANTED)
            assert_response_equals(response, reference, tokens, dtype)
        assert executor.statistics().cached_tokens == 96 + 144


@pytest.mark.parametrize("fields", [LOGITS, WANTED], ids=["all logits", "generated logits"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_prompt_between_short_ones(routed, backend, fields):
    folder, model = routed("deepseek-v3", max_position_embeddings=4096, **WIDE_HEADS)
    prompts = [random_prompt(length) for length in (20, 2800, 30)]
    with Executor(folder, backend, dtype_of(backend), **LONG_STEPS) as executor:
        handles = [executor.submit(make_request(prompt, 9, **fields)) for prompt in prompts]
        for prompt, handle in zip(prompts, handles, strict=True):
            assert_response_equals(handle.result(), model, prompt, dtype_of(backend))


def test_only_long_runs_expand_the_heads_even_of_an_fp8_cache(routed, monkeypatch):
    expanded, page_heads = [], CpuBackend.page_heads
    spy = staticmethod(lambda *given: expanded.append(len(given[0])) or page_heads(*given))
    monkeypatch.setattr(CpuBackend, "page_heads", spy)
    folder, logits = routed("deepseek-v2", num_hidden_layers=1)[0], []
    for settings, positions in ((SMALL, []), (LONG_STEPS, [528])):
        with Executor(folder, "cpu", kv_cache_dtype="fp8", **settings) as executor:
            logits.append(respond(executor, random_prompt(520), 1, **LOGITS).context_logits)
        assert expanded == positions
    assert_close(*logits, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v3"])
def test_an_fp8_cache_is_nearer_to_the_cpu_s_than_no_rounding_is(routed, family):
    def logits(backend, **settings):
        with Executor(routed(family)[0], backend, **SMALL, **settings) as executor:
            return respond(executor, random_prompt(150), 1, **LOGITS).context_logits

    expected = logits("cpu", kv_cache_dtype="fp8")
    loss = relative_error(logits("cpu"), expected)
    assert loss < 0.2
    assert_close(logits("cuda", dtype="float16", kv_cache_dtype="fp8"), expected, loss)


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_two_ranks(routed, tmp_path, backend):
    """On a GPU they talk through NCCL."""
    settings = {"backend": backend, "dtype": dtype_of(backend), **LONG_STEPS}
    deepseek = routed("deepseek-v3", max_position_embeddings=4096, **WIDE_HEADS)
    long = make_request(random_prompt(1700), 2, **LOGITS)
    packed = tmp_path / "mxfp4"
    cases = [
        (routed("gpt-oss"), mixed_requests(6)),
        ((packed, mxfp4_reference(packed, clear_routing=True)), mixed_requests(6)),
        (deepseek, [*mixed_requests(6), long]),
    ]
    tasks = [(folder, settings, [wave]) for (folder, _), wave in cases]
    for ((_, model), wave), (responses, _) in zip(cases, serve(2, tasks, tmp_path), strict=True):
        for request, response in zip(wave, responses, strict=True):
            prompt = request.input_ids[0].tolist()
            assert_response_equals(response, model, prompt, dtype_of(backend))


@pytest.mark.gpu
def test_after_warm_up_nothing_is_compiled_or_captured(routed):
    folder, _ = routed("deepseek-v3", max_position_embeddings=4096, **WIDE_HEADS)
    with LLM(folder, "cuda", "bfloat16", **LONG_STEPS) as llm:
        llm.executor.warm_up()
        before = llm.executor.statistics()
        for length in (1, 5, 70, 300, 1700):
            llm.generate([random_prompt(length)] * 3, 3, ignore_eos=True)
        after = llm.executor.statistics()
    assert (after.compilations, after.graphs) == (before.compilations, before.graphs)


@pytest.mark.gpu
def test_a_selection_bias_keeps_all_its_bits(tmp_path):
    """In 16 bits these biases would be equal, and the router's zeros would then tie."""
    model = save_clearly_routed("glm4-moe", tmp_path)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.weight.data.zero_()
        layer.mlp.gate.e_score_correction_bias.numpy()[:] = 12 + np.arange(12) / 1024
    model.save_pretrained(tmp_path)
    with Executor(tmp_path, "cuda", "bfloat16", **SMALL) as executor:
        prompt = random_prompt(30)
        assert_response_equals(respond(executor, prompt, **LOGITS), model, prompt, "bfloat16")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"moe_intermediate_size": 36}, "moe_intermediate_size that is a multiple of 8, got 36"),
        ({"n_routed_experts": 1028}, "at most 1024 experts in a layer, got 1028"),
        ({"n_routed_experts": 80, "num_experts_per_tok": 33}, "at most 32 experts for a token"),
        ({"n_routed_experts": 80, "n_group": 40}, "at most 32 groups of experts, got 40"),
        ({"v_head_dim": 12}, "v_head_dim that is a multiple of 8, got 12"),
        ({"kv_lora_rank": 48}, "kv_lora_rank among .* got 48, 24 and 8"),
    ],
)
def test_sizes_that_no_kernel_takes_are_refused_before_any_weights(
    tmp_path, monkeypatch, changes, cause
):
    make_config("deepseek-v3", **changes).save_pretrained(tmp_path)
    monkeypatch.setattr(Checkpoint, "open_tensors", None)
    with pytest.raises(InvalidArgument, match=cause):
        Executor(tmp_path, "cuda")
