"""What is particular to Gemma 4. test_cpu_families.py compares its forms with transformers."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from pyruntime import LLM, Executor, InvalidArgument
from pyruntime.checkpoints.weights import parts_of
from pyruntime.dtypes import BFLOAT16
from pyruntime.models.architecture import read_architecture
from tests.generating import (
    SMALL,
    assert_logits_equal,
    assert_response_equals,
    make_request,
    random_prompt,
    respond,
)
from tests.jobs import job_limits
from tests.quantized.files import TOKENS, logits_of, read_tensors, save_as_fp8, saved_with
from tests.support import assert_close
from tests.tiny import GEMMA4_FAMILIES, make_config


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
def test_the_defaults_are_those_of_transformers(model_type):
    from transformers import AutoConfig, AutoModel

    theirs, ours = AutoConfig.for_model(model_type), read_architecture({"model_type": model_type})
    with torch.device("meta"):
        model = AutoModel.from_config(theirs)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert {part.name: part.shape for part in parts_of(ours.model)} == shapes
    windows = [layer.self_attn.sliding_window for layer in model.layers]
    assert [block.mixer.cache.window for block in ours.model.blocks] == windows
    assert (ours.context, ours.end_ids) == (theirs.max_position_embeddings, (theirs.eos_token_id,))


def test_the_published_keys_for_the_full_layers_heads_serve_too(tiny, tmp_path):
    folder, model = tiny("gemma4")
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_logits_equal(logits_of(tmp_path), model, TOKENS, "float32")


def test_keys_and_values_that_a_sharing_layer_stores_are_skipped(tiny, tmp_path, caplog):
    folder, model = tiny("gemma4-e2b")
    at = "model.language_model.layers.3.self_attn"
    unused = {f"{at}.k_proj.weight": torch.ones(16, 64), f"{at}.k_norm.weight": torch.ones(16)}
    saved_with(read_tensors(folder) | unused, folder, tmp_path)
    caplog.clear()
    logits = logits_of(tmp_path)
    assert not caplog.messages
    assert_logits_equal(logits, model, TOKENS, "float32")


@pytest.mark.parametrize(
    ("config", "full_layers", "full_heads", "padding"),
    [
        ({"num_hidden_layers": 60, "num_key_value_heads": 16}, 10, 4, 1),
        ({"num_hidden_layers": 48, "num_key_value_heads": 8}, 8, 1, 1),
        ({"num_hidden_layers": 30, "num_key_value_heads": 8}, 5, 2, 6 / 5),
        ({"num_hidden_layers": 42, "num_key_value_heads": 2, "num_kv_shared_layers": 18}, 4, 2, 1),
    ],
)
def test_a_long_context_costs_the_pages_of_the_full_layers_that_own_some(
    config, full_layers, full_heads, padding
):
    heads = {"num_attention_heads": 16, "num_global_key_value_heads": full_heads}
    config = {"model_type": "gemma4_text", "attention_k_eq_v": True, **heads, **config}
    layout = job_limits(read_architecture(config), BFLOAT16, length=2**17).cache
    frames = layout.peak_frames(2**16, 1, 1) - layout.peak_frames(2**15, 1, 1)
    exact = 2**15 * full_layers * 2 * full_heads * 512 * BFLOAT16.itemsize
    assert math.isclose(frames * layout.frame_bytes, exact * padding)


@pytest.mark.parametrize("limit", [{"max_sequence_length": 24}, {"kv_cache_bytes": 80 << 10}])
def test_groups_of_one_window_and_a_crowded_cache_equal_transformers(tiny, limit):
    folder, model = tiny("gemma4-e2b")
    prompts = [random_prompt(10, seed) for seed in range(8)]
    with Executor(folder, "cpu", **SMALL | limit) as executor:
        requests = [make_request(each, 14, return_generation_logits=True) for each in prompts]
        for prompt, handle in zip(prompts, list(map(executor.submit, requests)), strict=True):
            assert_response_equals(handle.result(), model, prompt, "float32")


def test_the_checkpoints_suppressed_tokens_are_never_generated(tiny, tmp_path):
    (folder, model), prompt = tiny("gemma4"), random_prompt(9)
    with LLM(folder, "cpu", **SMALL) as llm:
        suppressed = sorted(set(llm.generate(prompt, 6)[0].token_ids))
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    options = {"suppress_tokens": suppressed, "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(torch.tensor([prompt]), **options)[0, 9:].tolist()
    with LLM(tmp_path, "cpu", **SMALL) as llm:
        assert llm.generate(prompt, 6)[0].token_ids == expected
    assert not set(expected) & set(suppressed)


@pytest.mark.parametrize("family", GEMMA4_FAMILIES)
def test_an_fp8_checkpoint_equals_its_floats(tiny, tmp_path, family):
    packed, floats = save_as_fp8(tiny(family)[0], tmp_path)
    assert_close(logits_of(packed), logits_of(floats), 1e-4)


def test_experts_may_be_stored_one_by_one_in_a_module_called_moe(tiny, tmp_path):
    folder, model = tiny("gemma4-moe")
    tensors = read_tensors(folder)
    for name in [name for name in tensors if name.endswith(".experts.down_proj")]:
        at = name.removesuffix(".experts.down_proj")
        gates, ups = tensors.pop(f"{at}.experts.gate_up_proj").chunk(2, dim=1)
        for kind, stack in {"gate": gates, "up": ups, "down": tensors.pop(name)}.items():
            for expert, matrix in enumerate(stack):
                tensors[f"{at}.moe.experts.{expert}.{kind}_proj.weight"] = matrix
    saved_with(tensors, folder, tmp_path)
    assert any(".moe." in name for name in tensors)
    assert_logits_equal(logits_of(tmp_path), model, TOKENS, "float32")


def test_virtual_tokens_are_refused_where_layers_have_embeddings(tiny):
    table = {"prompt_embedding_table": np.zeros((1, 2, 64), np.float32)}
    with (
        Executor(tiny("gemma4-e2b")[0], "cpu", **SMALL) as executor,
        pytest.raises(InvalidArgument, match="prompt_embedding_table: .* for every layer"),
    ):
        respond(executor, [320, 5], **table)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers: .* a layer of each kind"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config: expected only head_"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters: .* sliding_attention"),
    ],
)
def test_a_configuration_is_refused_by_name(changes, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read_architecture(make_config("gemma4").to_dict() | changes)
