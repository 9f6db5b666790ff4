import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyruntime import LLM, Executor, InvalidArgument
from pyruntime.checkpoints.checkpoint import Checkpoint
from pyruntime.checkpoints.files import Settings
from pyruntime.checkpoints.quantized.config import read_quantization
from tests.generating import SMALL
from tests.quantized.files import (
    DOWN,
    FORMATS,
    WRITTEN,
    changed_copy,
    logits_of,
    read_tensors,
    save_as_fp8,
)


@pytest.fixture
def no_weights_opened(monkeypatch):
    monkeypatch.setattr(Checkpoint, "open_tensors", None)


def compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "format": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"quant_method": "fp8", "spinquant_config": {"r4": True}}, "spinquant_config"),
        ({"quant_method": "gptq", "bits": 8}, "INT8"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down": {"bits": 3}}}, "INT3"),
        ({"quant_method": "gptq", "desc_act": True}, "act-order"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("int-quantized", num_bits=8, type="int"), "INT8"),
        (compressed("marlin-24", num_bits=4), "marlin-24"),
        (compressed(num_bits=4, actorder="group"), "act-order"),
        (compressed(num_bits=8, type="float", strategy="group"), "FP8 with the strategy"),
        (compressed(num_bits=8, type="float", symmetric=False), "asymmetric FP8"),
        (compressed(num_bits=4, type="float", group_size=64), "FP4 with a group_size of 64"),
        (compressed(num_bits=4) | {"transform_config": {"u": {}}}, "transform"),
        (compressed(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
    ],
)
def test_a_scheme_is_refused_by_name(tiny, tmp_path, no_weights_opened, config, cause):
    changed_copy(tiny("llama")[0], tmp_path, **config)
    with pytest.raises(InvalidArgument, match=f"{cause}.* not supported; use the 16-bit original"):
        Executor(tmp_path, "cpu")


def test_tensorrt_refuses_before_any_weights(tiny, no_weights_opened):
    where = "not run on the tensorrt back end; choose cuda"
    for random in (False, True):
        with pytest.raises(InvalidArgument, match=rf"quantised checkpoint \(awq\) does {where}"):
            Executor(WRITTEN / "awq", "tensorrt", random_weights=random)
    with pytest.raises(InvalidArgument, match=f"quantization: .*{where}"):
        LLM(tiny("llama")[0], "tensorrt", quantization="fp8")


def test_bad_values_of_the_setting(tiny, no_weights_opened):
    for value in ("awq", True, "", ["fp8"]):
        with pytest.raises(InvalidArgument, match="quantization: expected fp8 or int4"):
            Executor(tiny("llama")[0], "cpu", quantization=value)
    with pytest.raises(InvalidArgument, match=r"already quantised \(gptq\)"):
        Executor(WRITTEN / "gptq", "cpu", quantization="int4")


@pytest.mark.parametrize("name", FORMATS)
def test_no_tensor_of_a_layer_may_be_missing_or_misshapen(tmp_path, name):
    for key, tensor in read_tensors(WRITTEN / name).items():
        word = key.removeprefix(f"{DOWN}.")
        if word == key or word.startswith("input_") or word == "weight_shape":
            continue
        doubled = torch.cat([torch.atleast_1d(tensor)] * 2)
        for replacement in [doubled] if word == "g_idx" else [doubled, None]:
            changed_copy(WRITTEN / name, tmp_path, {key: replacement})
            with pytest.raises(InvalidArgument, match="layers.0.mlp.down_proj"):
                logits_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "word", "tensor", "cause"),
    [
        ("gptq", "g_idx", torch.arange(96, dtype=torch.int32) % 3, "g_idx: act-order"),
        ("compressed-w4a16", "weight_g_idx", torch.ones(96).int(), "weight_g_idx: act-order"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(96), "pre_quant_scale would change"),
        ("block-fp8", "weight", torch.ones(64, 96), "weight_scale_inv would change"),
        ("block-fp8", "weight", torch.ones(64, 96, dtype=torch.int8), "INT8 is not supported"),
        ("block-fp8", "weight", torch.ones(64, 96).to(torch.float8_e5m2), "F8_E5M2"),
        ("block-fp8", "weight_scale_inv", torch.ones(3, 2), r"\[2, 3\] .*got F32 \[3, 2\]"),
        ("block-fp8", "weight_scale_inv", torch.full((2, 3), torch.nan), "infinite or NaN"),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros(1), "infinite or NaN"),
        ("compressed-nvfp4", "weight_global_scale", torch.tensor(torch.inf), "infinite or NaN"),
        ("compressed-mxfp4", "weight_scale", torch.full((64, 3), 255).byte(), "infinite or NaN"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, word, tensor, cause):
    changed_copy(WRITTEN / name, tmp_path, {f"{DOWN}.{word}": tensor})
    with pytest.raises(InvalidArgument, match=cause):
        logits_of(tmp_path)


@pytest.mark.parametrize("name", ["block-fp8", "awq", "compressed-w4a16"])
def test_quantised_tensors_need_their_configuration(tmp_path, name):
    config = shutil.copytree(WRITTEN / name, tmp_path / name) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": None}))
    with pytest.raises(InvalidArgument, match="with a quantization_config"):
        logits_of(config.parent)


def test_scales_that_fit_two_group_sizes_are_refused(tmp_path):
    changed_copy(WRITTEN / "gptq", tmp_path, dynamic={"+:.*down_proj": {"group_size": 40}})
    with pytest.raises(InvalidArgument, match=r"fits blocks of both \[1, 32\] and \[1, 40\]"):
        logits_of(tmp_path)


def test_weight_updates_are_refused(tiny):
    folder = tiny("llama")[0]
    with LLM(folder, "cpu", quantization="fp8", **SMALL) as llm:
        with pytest.raises(InvalidArgument, match="quantised model cannot be replaced"):
            llm.update_weights(folder)
        assert llm.generate("a", 2)[0].error is None
    with LLM(folder, "cpu", **SMALL) as llm, pytest.raises(InvalidArgument, match="quantised one"):
        llm.update_weights(WRITTEN / "awq")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 130) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=500, deadline=None)
@given(st.sampled_from(FORMATS), VALUES, st.data())
def test_a_damaged_configuration_is_read_or_refused(name, value, data):
    config = json.loads((WRITTEN / name / "config.json").read_text())
    section, key = config, "quantization_config"
    while isinstance(section[key], dict) and section[key] and data.draw(st.integers(0, 4)):
        section, key = section[key], data.draw(st.sampled_from(sorted(section[key])))
    section[key] = value
    try:
        read_quantization(Settings(config, "config.json"))
    except InvalidArgument as error:
        assert "quantization_config" in str(error)


def test_fp8_matrices_that_may_be_transposed_are_refused(tiny, tmp_path):
    packed, _ = save_as_fp8(tiny("gpt2")[0], tmp_path)
    with pytest.raises(InvalidArgument, match=r"c_proj: a matrix that is stored as \[in, out\]"):
        logits_of(packed)
