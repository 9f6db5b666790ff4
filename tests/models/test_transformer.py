import numpy as np
import pytest

from pyruntime import LLM, Executor
from tests.generating import (
    BACKENDS,
    GPU_BACKENDS,
    SMALL,
    SMOLLM2,
    assert_logits_equal,
    assert_response_equals,
    load_reference,
    make_request,
    random_prompt,
    respond,
)
from tests.tiny import FAMILIES

LOGITS = {"return_context_logits": True, "return_generation_logits": True}
CONFIGURATIONS = [
    ("cpu", "float32"),
    pytest.param("cuda", "float16", marks=pytest.mark.gpu),
    pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu),
    pytest.param("tensorrt", "bfloat16", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("backend", "dtype"), CONFIGURATIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_of_a_batch_of_unequal_prompts_equal_transformers(tiny, family, backend, dtype):
    folder, model = tiny(family)
    prompts = [random_prompt(length) for length in (200, 1, 47)]
    with Executor(folder, backend, dtype, **SMALL) as executor:
        handles = [executor.submit(make_request(prompt, 20, **LOGITS)) for prompt in prompts]
        for prompt, handle in zip(prompts, handles, strict=True):
            assert_response_equals(handle.result(), model, prompt, dtype)


@pytest.mark.hub
@pytest.mark.parametrize("repo", [SMOLLM2, "distilbert/distilgpt2"])
def test_greedy_tokens_of_real_checkpoints_equal_transformers(hub_model, repo):
    model, tokenizer = load_reference(hub_model(repo))
    prompts = ["The capital of France is", "def fibonacci(n):\n", "猫 and café: a story.\n\nOnce"]
    with LLM(hub_model(repo), "cpu") as llm:
        completions = llm.generate(prompts, 24)
    for prompt, completion in zip(prompts, completions, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=24)[
            0, inputs.input_ids.shape[1] :
        ]
        assert completion.token_ids == [t for t in tokens.tolist() if t != tokenizer.eos_token_id]
        assert completion.text == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.hub
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_logits_of_smollm2_equal_transformers(hub_model, backend):
    model, tokenizer = load_reference(hub_model(SMOLLM2))
    prompt = tokenizer(
        "A runtime turns a checkpoint into text, one token at a time. " * 8
    ).input_ids
    with LLM(hub_model(SMOLLM2), backend, **SMALL) as llm:
        assert_response_equals(
            respond(llm.executor, prompt, 32, **LOGITS), model, prompt, "bfloat16"
        )
        assert (
            "Paris"
            in llm.chat([{"role": "user", "content": "What is the capital of France?"}]).text
        )


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_after_warm_up_nothing_is_compiled_or_captured(tiny, backend):
    with LLM(tiny("llama")[0], backend, "bfloat16", **SMALL) as llm:
        llm.executor.warm_up()
        before = llm.executor.statistics()
        prompts = [random_prompt(1 + index * index // 3 + index) for index in range(50)]
        completions = [llm.generate([prompt], 3, ignore_eos=True)[0] for prompt in prompts]
        completions += llm.generate(
            [random_prompt(len(p), 1) for p in prompts], 3, top_p=0.9, ignore_eos=True
        )
        after = llm.executor.statistics()
    assert [len(completion.token_ids) for completion in completions] == [3] * 100
    assert before.graphs > 0
    assert (after.compilations, after.graphs) == (before.compilations, before.graphs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("sinks", "beam_width"), [(0, 1), (5, 1), (20, 3)])
def test_a_window_with_sinks_equals_a_mask_and_runs_in_fixed_memory(
    tiny, backend, sinks, beam_width
):
    import torch

    (folder, model), prompt, window = tiny("llama"), random_prompt(150), 40
    dtype = "float32" if backend == "cpu" else "bfloat16"
    page_bytes = 2 * 2 * 2 * 16 * 64 * (4 if backend == "cpu" else 2)
    pages = 5 if beam_width == 1 else 14  # the whole context has 22
    settings = {**SMALL, "kv_cache_bytes": pages * page_bytes}
    with Executor(
        folder, backend, dtype, max_attention_window=window, sink_token_length=sinks, **settings
    ) as executor:
        response = respond(
            executor, prompt, 200, beam_width=beam_width, return_generation_logits=True
        )
        assert executor.statistics().free_pages == pages
    queries, keys = np.indices((350, 350))
    shown = (keys <= queries) & ((queries - keys < window - sinks) | (keys < sinks))
    for tokens, logits in zip(response.output_ids, response.generation_logits, strict=True):
        mask = torch.from_numpy(shown)[None, None]
        assert_logits_equal(
            logits, model, prompt + tokens, dtype, slice(149, -1), attention_mask=mask
        )
