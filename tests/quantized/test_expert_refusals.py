"""Stacks of quantised experts that cannot be read are refused by name."""

import json

import pytest
import torch

from pyruntime import InvalidArgument
from tests.quantized.files import WRITTEN_EXPERTS, changed_copy, logits_of, read_tensors
from tests.quantized.gpt_oss import save_mxfp4

EXPERTS = "model.layers.0.mlp.experts"
TRANSPOSED = WRITTEN_EXPERTS / "qwen3-vl-moe-block-fp8"
GATE_UP_SCALES = "model.language_model.layers.0.mlp.experts.gate_up_proj_scale_inv"


def assert_refused(source, target, tensors, cause, **settings):
    changed_copy(source, target, tensors, **settings)
    with pytest.raises(InvalidArgument, match=cause):
        logits_of(target)


@pytest.mark.parametrize(
    "name",
    ["mxfp4", TRANSPOSED.name, "granite-moe-block-fp8", "gpt-oss-modelopt-nvfp4"],
)
def test_no_stack_may_be_missing_or_misshapen(tmp_path, name):
    source = WRITTEN_EXPERTS / name
    if name == "mxfp4":
        save_mxfp4(source := tmp_path / name)
    stacks = {key: each for key, each in read_tensors(source).items() if each.ndim > 2}
    assert len(stacks) >= 4
    for key, tensor in stacks.items():
        doubled = (torch.cat([tensor] * 2, axis) for axis in range(tensor.ndim))
        for replacement in (None, *doubled, tensor[:, :1].contiguous()):
            cause = r"layers\.\d\.(mlp|block_sparse_moe)\.(experts|(in|out)put_linear)"
            assert_refused(source, tmp_path / "changed", {key: replacement}, cause)


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        (None, "the stack .*experts.gate_up_proj has no scales"),
        (torch.ones(2, 4, 4), "gate_up_proj_scale_inv: expected a stack of 3 experts"),
        (torch.ones(3, 4, 1), "gate_up_proj_scale_inv: expected a row for each of the 32 .* got 1"),
        (torch.ones(3, 5, 4), r"0.gate_proj.weight_scale_inv, cut from a stack.* got F32 \[2, 5\]"),
        (torch.full((3, 4, 4), torch.inf), "experts.0.gate_proj.weight has scales that are inf"),
    ],
)
def test_a_bad_stack_of_scales_is_named(tmp_path, scales, cause):
    assert_refused(TRANSPOSED, tmp_path, {GATE_UP_SCALES: scales}, cause)


def test_a_block_may_not_hold_both_gate_and_up_rows(tmp_path):
    cause = "gate_up_proj_scale_inv: a block of scales that holds both gate and up rows"
    tensors = {GATE_UP_SCALES: torch.ones(3, 4, 3)}
    assert_refused(TRANSPOSED, tmp_path, tensors, cause, weight_block_size=[12, 8])

    alternating = WRITTEN_EXPERTS / "gpt-oss-modelopt-fp8"
    tensors = {
        f"{EXPERTS}.gate_up_proj_weight_scale": None,
        f"{EXPERTS}.gate_up_proj_scale_inv": torch.ones(3, 4, 4),
    }
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    assert_refused(alternating, tmp_path / "gpt-oss", tensors, cause, **settings)


def test_the_stacks_of_llmcompressor_s_repack_moe(tmp_path):
    source, stack = WRITTEN_EXPERTS / "gpt-oss-modelopt-fp8", f"{EXPERTS}.gate_up_proj"
    packed = {stack: None, f"{stack}.weight_packed": torch.ones(3, 32, 4, dtype=torch.int32)}
    assert_refused(source, tmp_path, packed, "gate_up_proj.weight_packed: .* not supported")
    packed[f"{stack}_packed"] = packed.pop(f"{stack}.weight_packed")
    assert_refused(source, tmp_path, packed, "gate_up_proj_packed: .* not supported")
    widened = {stack: read_tensors(source)[stack].bfloat16()}  # FP8 codes, which need their scale
    assert_refused(source, tmp_path, widened, "experts.0.gate_proj.*scale would change the result")


def test_gptqmodel_s_gpt_oss_whose_gate_proj_holds_up_rows_too(tmp_path):
    config = json.loads((WRITTEN_EXPERTS / "deepseek-v2-gptq/config.json").read_text())
    meta = config["quantization_config"]["meta"]
    assert_refused(WRITTEN_EXPERTS / "gpt-oss-awq", tmp_path, {}, "GPTQModel's form", meta=meta)


def test_an_expert_may_not_differ_under_its_two_names(tmp_path):
    source = WRITTEN_EXPERTS / "mixtral-compressed-fp8"
    tensors = {"model.layers.0.block_sparse_moe.experts.1.w3.weight_scale": torch.ones(16, 1)}
    assert_refused(source, tmp_path, tensors, "experts.1.w3.weight_scale .* values differ")
