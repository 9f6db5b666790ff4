"""Every way in which a family's experts are stored gives the same model."""

import copy

import numpy as np
import pytest
import torch

from pyruntime import LLM, InvalidArgument
from pyruntime.models.stored_model import StoredModel
from tests.generating import BACKENDS, SMALL, assert_logits_equal, respond
from tests.quantized.files import TOKENS, logits_of, read_tensors, saved_with
from tests.tiny import EXPERT_FAMILIES

EXPERTS = "model.layers.0.mlp.experts"
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"


def transposed(tensors):
    return {name: each.mT if name.endswith("_proj") else each for name, each in tensors.items()}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_stacks_in_either_orientation_equal_what_transformers_saves(
    tiny, tmp_path, family, backend
):
    folder, model = tiny(family)
    expected, stacks = logits_of(folder, backend=backend), model.state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in stacks)
    for tensors in (stacks, transposed(stacks)):
        logits = logits_of(saved_with(tensors, folder, tmp_path), backend=backend)
        assert np.array_equal(logits, expected)


def test_a_missing_expert_is_named(tiny, tmp_path):
    for family, name in [
        ("qwen3-moe", f"{EXPERTS}.2.up_proj.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
    ]:
        folder = tiny(family)[0]
        saved_with(read_tensors(folder) | {name: None}, folder, tmp_path)
        with pytest.raises(InvalidArgument, match=f"incomplete: .* has no {name}"):
            logits_of(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {DOWN: torch.ones(5, 64, 32)},
            r"down_proj: expected .*\[6, 64, 32\] or \[6, 32, 64\]",
        ),
        ({GATE_UP: torch.ones(6, 64)}, r"gate_up_proj: expected shape .* got \[6, 64\]"),
        ({DOWN: None}, f"has no {EXPERTS}.0.down_proj.weight"),
        ({f"{EXPERTS}.1.up_proj.weight": torch.ones(32, 64)}, "1.up_proj.weight is also in the st"),
        ({f"{EXPERTS}.6.up_proj.weight": torch.ones(32, 64)}, "6.up_proj.weight would change"),
        ({f"{DOWN}_bias": torch.ones(6, 64)}, "down_proj.bias would change"),
        ({f"{DOWN}_bias": torch.ones(64)}, "down_proj_bias: expected a stack of 6 experts"),
        ({f"{DOWN}_zeros": torch.ones(6, 64)}, "down_proj_zeros would change"),
    ],
)
def test_a_bad_stack_is_named(tiny, tmp_path, changes, cause):
    folder, model = tiny("qwen3-moe")
    with pytest.raises(InvalidArgument, match=cause):
        logits_of(saved_with(model.state_dict() | changes, folder, tmp_path))


def test_ranks_can_tell_one_changed_expert(tiny, tmp_path):
    folder, model = tiny("qwen3-moe")
    tensors = transposed(copy.deepcopy(model.state_dict()))
    before = StoredModel(saved_with(tensors, folder, tmp_path / "before")).fingerprint()
    assert before == StoredModel(folder).fingerprint()
    tensors[DOWN][4] *= 2
    assert before != StoredModel(saved_with(tensors, folder, tmp_path / "after")).fingerprint()


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "granite-moe", "deepseek-v3"])
def test_weights_are_updated_from_a_trainers_stacks_even_one_at_a_time(tiny, family):
    folder, model = tiny(family)
    trained, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for tensor in trained.state_dict().values():
        tensor += 0.03 * torch.randn(tensor.shape, generator=generator)

    def logits():
        return respond(llm.executor, TOKENS, 1, return_context_logits=True).context_logits

    with LLM(folder, "cpu", **SMALL) as llm:
        llm.update_weights(trained.state_dict())
        assert_logits_equal(logits(), trained, TOKENS, "float32")
        for name, tensor in model.state_dict().items():
            if name != "lm_head.weight" or not model.config.tie_word_embeddings:
                llm.update_weights({name: tensor})
        assert_logits_equal(logits(), model, TOKENS, "float32")
