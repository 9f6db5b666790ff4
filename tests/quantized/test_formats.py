"""Files from the formats' own writers, against transformers on those libraries' own weights."""

import json

import numpy as np
import pytest
import torch

from pyruntime.kernels.packed import FourBitMatrix, Fp8Matrix, Stack
from pyruntime.models.stored_model import StoredModel
from pyruntime.reference.packed import dequantize, multiply
from tests.quantized.files import (
    DOWN,
    FORMATS,
    GATE,
    UP,
    WRITTEN,
    changed_copy,
    expected_logits,
    logits_of,
    packed_model,
    read_tensors,
)
from tests.support import assert_close


def mlp_of(folder):
    return packed_model(folder).blocks[0].feed_forward


@pytest.mark.parametrize("name", FORMATS)
def test_logits_equal_the_reference(name, caplog):
    assert_close(logits_of(WRITTEN / name), expected_logits(name), 1e-5)
    assert not caplog.messages


@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"compressed-mixed"}))
def test_fused_projections_become_one_packed_matrix(name):
    matrix = mlp_of(WRITTEN / name).up.weight
    assert isinstance(matrix, Fp8Matrix if "fp8" in name else FourBitMatrix)
    assert matrix.codes.nbytes == 2 * 96 * 64 // (1 if "fp8" in name else 2)
    assert matrix.codes.flags.c_contiguous
    assert matrix.scales.flags["F" if "fp8" in name else "C"]


def test_formats_mix_within_a_fused_projection_and_the_head_may_be_packed():
    model = packed_model(WRITTEN / "compressed-mixed")
    qkv = model.blocks[0].mixer.qkv.weight
    assert isinstance(qkv, Stack)
    assert [type(each).__name__ for each in qkv.matrices] == [
        "Fp8Matrix",
        "Weight",
        "FourBitMatrix",
    ]
    assert isinstance(model.head.weight, Fp8Matrix)


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4"])
def test_older_modelopt_configurations(name, tmp_path):
    folder = changed_copy(WRITTEN / name, tmp_path, quant_method=None)
    assert_close(logits_of(folder), expected_logits(name), 1e-5)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]  # which leaves hf_quant_config.json
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(logits_of(folder), expected_logits(name), 1e-5)


def test_modelopt_may_mix_fp8_and_nvfp4(tmp_path):
    fp8 = read_tensors(WRITTEN / "modelopt-fp8")
    tensors = {f"{DOWN}.{word}": fp8[f"{DOWN}.{word}"] for word in ("weight", "weight_scale")}
    layers = {DOWN: {"quant_algo": "FP8"}, GATE: {"quant_algo": "NVFP4"}}
    folder = changed_copy(
        WRITTEN / "modelopt-nvfp4",
        tmp_path,
        tensors | {f"{DOWN}.weight_scale_2": None},
        quant_algo="MIXED_PRECISION",
        quantized_layers=layers,
    )
    for linear, origin in (("up", "modelopt-nvfp4"), ("down", "modelopt-fp8")):
        ours, theirs = (getattr(mlp_of(each), linear).weight for each in (folder, WRITTEN / origin))
        assert_close(dequantize(ours), dequantize(theirs), 0)


def test_fused_projections_keep_their_own_global_scales(tmp_path):
    ones = {}
    for module, factor in ((GATE, 0.5), (UP, 2.0)):
        ones[f"{module}.weight"] = torch.full((96, 32), 0x22, dtype=torch.uint8)
        ones[f"{module}.weight_scale"] = torch.ones(96, 4).to(torch.float8_e4m3fn)
        ones[f"{module}.weight_scale_2"] = torch.tensor(factor)
    matrix = mlp_of(changed_copy(WRITTEN / "modelopt-nvfp4", tmp_path, ones)).up.weight
    assert multiply(np.ones((1, 64), np.float32), matrix).tolist() == [[32] * 96 + [128] * 96]


@pytest.mark.parametrize(
    ("label", "symmetric", "stored_zero", "weight"),
    [
        ("gptq", False, 7, 0),
        ("gptq_v2", False, 8, 0),
        ("gptq", False, 8, -0.25),
        ("gptq_v2", False, 7, 0.25),
        ("gptq", True, 8, 0),
        ("gptq_v2", True, 7, 0),
    ],
)
def test_gptq_zeros_follow_the_label_unless_symmetric(
    tmp_path, label, symmetric, stored_zero, weight
):
    def nibbles(value, *shape):
        return torch.from_numpy(np.full(shape, value * 0x1111_1111, np.uint32).view(np.int32))

    tensors = {
        f"{DOWN}.qweight": nibbles(8, 12, 64),
        f"{DOWN}.qzeros": nibbles(stored_zero, 3, 8),
        f"{DOWN}.scales": torch.full((3, 64), 0.25, dtype=torch.float16),
    }
    changed_copy(WRITTEN / "gptq", tmp_path, tensors, checkpoint_format=label, sym=symmetric)
    assert (dequantize(mlp_of(tmp_path).down.weight) == weight).all()


def test_a_gptq_zero_of_0_borrows_from_its_neighbour():
    first, second = (mlp_of(WRITTEN / name).down.weight for name in ("gptq-asymmetric", "gptq-v2"))
    assert (second.zeros.min(), second.zeros.max()) == (0, 15)
    assert np.array_equal(first.zeros, second.zeros)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gptq-asymmetric", {"sym": None}),
        ("gptq", {"desc_act": True, "static_groups": True}),
        ("gptq", {"group_size": 128, "dynamic": {"+:.*_proj": {"group_size": 32}, "-:x": {}}}),
        ("awq", {"version": "GEMM"}),
        ("compressed-w4a16", {"sparsity_config": {"format": "dense"}}),
    ],
)
def test_other_ways_to_describe_the_same_tensors(tmp_path, name, settings):
    changed_copy(WRITTEN / name, tmp_path, **settings)
    assert_close(logits_of(tmp_path), expected_logits(name), 1e-5)


def test_tensors_overrule_the_list_of_ignored_layers(tmp_path):
    up = torch.from_numpy(dequantize(mlp_of(WRITTEN / "block-fp8").up.weight)[96:])
    tensors = {f"{UP}.weight": up, f"{UP}.weight_scale_inv": None}
    ignored = ["model.layers.0.mlp.gate", DOWN]
    changed_copy(WRITTEN / "block-fp8", tmp_path, tensors, modules_to_not_convert=ignored)
    assert_close(logits_of(tmp_path), expected_logits("block-fp8"), 1e-5)


@pytest.mark.parametrize("scale_type", ["float32", "bfloat16", "uint8", "float8_e8m0fnu"])
def test_the_last_fp8_block_may_be_short_whatever_the_scales_type(tmp_path, scale_type):
    """Two scales for 96 columns are for 64 and 32, not for 48 each."""
    old, tensors = read_tensors(WRITTEN / "block-fp8"), {}
    for name in (name for name in old if name.endswith("_inv")):
        grid = [-(-size // 64) for size in old[name.removesuffix("_scale_inv")].shape]
        exponents = torch.arange(grid[0] * grid[1]).reshape(grid) - 3
        scales = exponents + 127 if scale_type == "uint8" else 2.0**exponents
        tensors[name] = scales.to(getattr(torch, scale_type))
    changed_copy(WRITTEN / "block-fp8", tmp_path, tensors, weight_block_size=[64, 64])
    expected = old[f"{DOWN}.weight"].double().numpy() * np.repeat([1 / 8, 1 / 4], [64, 32])
    assert_close(dequantize(mlp_of(tmp_path).down.weight), expected, 0)


def test_the_fingerprint_sees_scales_and_the_setting(tiny, tmp_path):
    name = f"{DOWN}.scales"
    changed_copy(WRITTEN / "awq", tmp_path, {name: 2 * read_tensors(WRITTEN / "awq")[name]})
    models = [StoredModel(WRITTEN / "awq"), StoredModel(tmp_path)]
    models += [StoredModel(tiny("llama")[0], quantization=each) for each in (None, "fp8", "int4")]
    assert len({model.fingerprint() for model in models}) == 5
