"""LoRA and prompt tuning, against peft."""

import copy
import threading

import numpy as np
import pytest

from pyruntime import Executor, InvalidArgument, QueueFull
from tests.generating import (
    LOGITS,
    SMALL,
    assert_logits_equal,
    assert_response_equals,
    make_request,
    random_prompt,
    reference_logits,
    respond,
)
from tests.support import relative_error
from tests.tiny import save_peft_adapter


def make_adapter(executor, model, folder, rank, targets="all-linear", **options):
    """A peft model, and the request fields for its adapter."""
    import peft
    import torch

    torch.manual_seed(rank)
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=targets, init_lora_weights=False, **options
    )
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder / str(rank))
    weights, table = executor.read_lora(folder / str(rank))
    return adapted, {"lora_task_id": rank, "lora_weights": weights, "lora_config": table}


def test_adapters_of_different_ranks_share_a_batch_but_no_prefix(executor, model, tmp_path):
    variants = [
        (model, {}),
        make_adapter(executor, model, tmp_path, 3, ["q_proj", "v_proj"]),
        make_adapter(executor, model, tmp_path, 16),
    ]
    prompt = random_prompt(40)
    for wanted in (LOGITS, {"return_generation_logits": True}):
        handles = [
            executor.submit(make_request(prompt, 10, **wanted, **fields)) for _, fields in variants
        ]
        for (reference, _), handle in zip(variants, handles, strict=True):
            assert_response_equals(handle.result(), reference, prompt, executor.dtype)
    by_id_alone = respond(executor, prompt, lora_task_id=16, beam_width=2, **LOGITS)
    assert_response_equals(by_id_alone, variants[2][0], prompt, executor.dtype)


def test_an_adapter_of_gpt2(tiny, tmp_path):
    (folder, model), prompt = tiny("gpt2"), random_prompt(20)
    with Executor(folder, "cpu", **SMALL) as executor:
        adapted, fields = make_adapter(executor, model, tmp_path, 4, fan_in_fan_out=True)
        assert_response_equals(
            respond(executor, prompt, **LOGITS, **fields), adapted, prompt, "float32"
        )


def test_the_task_cache_evicts_only_idle_adapters(tiny, tmp_path):
    (folder, model), prompt, release = tiny("llama"), random_prompt(5), threading.Event()
    with Executor(folder, "cpu", max_adapters=2, **SMALL) as executor:
        (_, first), (_, second), (third_model, third) = (
            make_adapter(executor, model, tmp_path, rank) for rank in (1, 2, 3)
        )
        with pytest.raises(InvalidArgument, match="lora_task_id: adapter 1 is not in the cache"):
            respond(executor, prompt, lora_task_id=1)
        held = [
            executor.submit(
                make_request(prompt, logits_post_processor=lambda *_: release.wait(), **fields)
            )
            for fields in (first, second)
        ]
        try:
            with pytest.raises(QueueFull, match="max_adapters"):
                respond(executor, prompt, **third)
            with pytest.raises(InvalidArgument, match="task 1 is cached with other weights"):
                respond(executor, prompt, **{**third, "lora_task_id": 1})
        finally:
            release.set()
        assert [handle.result().error for handle in held] == [None, None]
        respond(executor, prompt, lora_task_id=1)
        assert_response_equals(
            respond(executor, prompt, **LOGITS, **third), third_model, prompt, "float32"
        )
        respond(executor, prompt, lora_task_id=1)
        with pytest.raises(InvalidArgument, match="adapter 2 is not in the cache"):
            respond(executor, prompt, lora_task_id=2)


def test_each_request_has_its_own_prompt_table(executor, model):
    import peft
    import torch

    prompt, count, tuned, handles = random_prompt(30), 20, [], []
    for seed in range(2):
        torch.manual_seed(seed)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=count)
        tuned.append(peft.get_peft_model(copy.deepcopy(model), config).eval())
    for reference in tuned:
        table = reference.get_prompt(1).detach().numpy()
        fields = {
            "prompt_embedding_table": table,
            "prompt_vocab_size": count,
            "repetition_penalty": 1.2,
        }
        request = make_request(
            [*range(320, 320 + count), *prompt], return_generation_logits=True, **fields
        )
        handles.append(executor.submit(request))
    for reference, handle in zip(tuned, handles, strict=True):
        (tokens,), (logits,) = handle.result().output_ids, handle.result().generation_logits
        assert_logits_equal(
            logits, reference, prompt + tokens, executor.dtype, np.s_[count + 29 : -1]
        )


def test_an_fp8_cache_leaves_adapters_and_prompt_tables_in_the_models_type(tiny, tmp_path):
    (folder, model), prompt = tiny("llama"), random_prompt(20)
    expected = reference_logits(save_peft_adapter(model, tmp_path, 4)[1], prompt)
    rows = model.get_input_embeddings().weight[prompt[:3]].detach().numpy()

    def logits(tokens, **fields):
        return respond(executor, tokens, 1, return_context_logits=True, **fields).context_logits

    with Executor(folder, "cpu", kv_cache_dtype="fp8", **SMALL) as executor:
        plain, (weights, table) = logits(prompt), executor.read_lora(tmp_path)
        virtual = logits([320, 321, 322, *prompt[3:]], prompt_embedding_table=rows[None])
        adapted = logits(prompt, lora_task_id=1, lora_weights=weights, lora_config=table)
    assert np.array_equal(virtual, plain)
    assert relative_error(adapted, expected) < 0.1 < relative_error(plain, expected) / 3
