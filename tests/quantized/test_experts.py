"""Quantised experts and latent attention, against transformers on the dequantised weights."""

import shutil

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pyruntime import Executor
from pyruntime.backends.cpu import CpuBackend
from pyruntime.checkpoints.quantized.config import ON_LOAD_SCHEMES
from pyruntime.checkpoints.quantized.rounding import quantize
from pyruntime.checkpoints.weights import Weight
from pyruntime.dtypes import FLOAT16
from pyruntime.kernels.packed import FourBitMatrix, Fp8Matrix, PackedMatrix
from pyruntime.reference import experts as twin
from pyruntime.reference.packed import dequantize
from tests.generating import (
    LOGITS,
    SMALL,
    assert_response_equals,
    make_request,
    random_prompt,
    reference_logits,
    respond,
)
from tests.parallel.test_helix import serve
from tests.quantized.files import (
    EXPERT_FORMATS,
    TOKENS,
    WRITTEN_EXPERTS,
    changed_copy,
    expected_logits,
    logits_of,
    packed_model,
    read_tensors,
)
from tests.quantized.gpt_oss import save_mxfp4
from tests.support import TOLERANCE, assert_close
from tests.tiny import make_model

MIXED = "qwen3-moe-compressed-mixed"


def mxfp4_reference(folder, **settings):
    """Saves gpt-oss, and returns transformers' model with its own reading of the experts."""
    model, tensors = save_mxfp4(folder, **settings), read_tensors(folder)
    for name, parameter in model.named_parameters():
        if f"{name}_blocks" in tensors:
            stored = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
            parameter.data.copy_(convert_moe_packed_tensors(*stored, dtype=torch.float32))
    return model


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    return folder, reference_logits(mxfp4_reference(folder), TOKENS)


def last_block(folder, **settings):
    return packed_model(folder, **settings).blocks[-1]


@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_logits_equal_the_reference(name, caplog):
    assert_close(logits_of(WRITTEN_EXPERTS / name), expected_logits(name), 1e-5)
    assert not caplog.messages


def test_gpt_oss_s_mxfp4_equals_the_reference(mxfp4, caplog):
    folder, expected = mxfp4
    assert_close(logits_of(folder), expected, 1e-5)
    assert not caplog.messages
    assert last_block(folder).feed_forward.mlps.up.weight.codes.nbytes == 6 * 2 * 96 * 64 // 2


def clearly_routed_tokens(folder, monkeypatch):
    """Those whose experts stay the same when the routers' logits move by a hundredth."""
    random, is_clear = np.random.default_rng(0), np.ones(len(TOKENS), bool)

    def route(logits, *others):
        choice = twin.route(logits, *others)
        for noise in random.uniform(-0.01, 0.01, (20, *logits.shape)):
            moved, _ = twin.route(logits + noise * logits.std(), *others)
            is_clear[np.flatnonzero((np.sort(moved) != np.sort(choice[0])).any(1))] = False
        return choice

    monkeypatch.setattr(CpuBackend, "route", staticmethod(route))
    logits_of(folder)
    return is_clear


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_gpu_logits_equal_the_reference(name, monkeypatch):
    """These models have one layer, so a near tie moves no other token."""
    is_clear = clearly_routed_tokens(WRITTEN_EXPERTS / name, monkeypatch)
    assert is_clear.mean() > 0.75
    with Executor(WRITTEN_EXPERTS / name, "cuda", "float16", **SMALL) as executor:
        logits = respond(executor, TOKENS, 1, **LOGITS).context_logits
    assert_close(logits[is_clear], expected_logits(name)[is_clear], 2 * TOLERANCE[FLOAT16])


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", "float32"), pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu)],
)
def test_gpt_oss_s_mxfp4_generates(tmp_path, backend, dtype):
    model, prompt = mxfp4_reference(tmp_path, clear_routing=True), random_prompt(150)
    with Executor(tmp_path, backend, dtype, **SMALL) as executor:
        assert_response_equals(respond(executor, prompt, **LOGITS), model, prompt, dtype)


def test_two_ranks_equal_the_reference(mxfp4, tmp_path):
    cases = [mxfp4, *((WRITTEN_EXPERTS / name, expected_logits(name)) for name in EXPERT_FORMATS)]
    request, settings = make_request(TOKENS, 1, return_context_logits=True), {"backend": "cpu"}
    tasks = [(folder, settings | SMALL, [[request]]) for folder, _ in cases]
    for (_, expected), ((response,), _) in zip(cases, serve(2, tasks, tmp_path), strict=True):
        assert_close(response.context_logits, expected, 1e-5)


@pytest.mark.parametrize("name", sorted(set(EXPERT_FORMATS) - {MIXED}))
def test_a_layer_s_experts_stay_packed_in_one_matrix(name):
    block, layout = (
        last_block(WRITTEN_EXPERTS / name),
        Fp8Matrix if "fp8" in name else FourBitMatrix,
    )
    experts = block.feed_forward
    linears = [experts.mlps.up, experts.mlps.down]
    if name.startswith(("deepseek", "glm")):
        linears += [experts.shared.up, experts.shared.down]
    if name.startswith(("deepseek", "glm4-moe-lite")):
        linears.append(block.mixer.latent.expansion)
    assert {type(linear.weight) for linear in linears} == {layout}


def test_formats_mix_among_a_layer_s_experts():
    stack = last_block(WRITTEN_EXPERTS / MIXED).feed_forward.mlps.up.weight
    layouts = [FourBitMatrix, Fp8Matrix, FourBitMatrix, Fp8Matrix, Weight]
    assert [type(each) for each in stack.matrices] == layouts


def test_a_router_may_be_quantised(tmp_path):
    """No writer does that under transformers 5, so it takes rows that were written for q_proj."""
    source, layer = WRITTEN_EXPERTS / "mixtral-compressed-fp8", "model.layers.0"
    tensors, router = read_tensors(source), f"{layer}.block_sparse_moe.gate.weight"
    codes, scales = (tensors[f"{layer}.self_attn.q_proj.weight{end}"][:3] for end in ("", "_scale"))
    packed = changed_copy(source, tmp_path / "fp8", {router: codes, f"{router}_scale": scales})
    floats = changed_copy(source, tmp_path / "floats", {router: codes.float() * scales.float()})
    assert isinstance(last_block(packed).feed_forward.router.weight, Fp8Matrix)
    assert_close(logits_of(packed), logits_of(floats), 1e-5)


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
def test_stacks_with_a_scale_for_each_expert(tmp_path, shape):
    """As transformers saves them when weight_block_size is null and activations are static."""
    source, experts = WRITTEN_EXPERTS / "gpt-oss-modelopt-fp8", "model.layers.0.mlp.experts"
    old, factors = read_tensors(source), torch.tensor([0.5, 1, 2])
    packed, floats = {}, {}
    for stack in (f"{experts}.gate_up_proj", f"{experts}.down_proj"):
        scales, gone = old[f"{stack}_weight_scale"] * factors, {f"{stack}_input_scale": None}
        gone[f"{stack}_weight_scale"] = None
        packed |= gone | {f"{stack}_scale_inv": scales.reshape(shape)}
        packed[f"{stack}_activation_scale"] = torch.ones(3)
        floats |= gone | {stack: old[stack].float() * scales[:, None, None]}
    packed = changed_copy(source, tmp_path / "fp8", packed, quant_method="fp8")
    assert_close(logits_of(packed), logits_of(changed_copy(source, tmp_path / "f32", floats)), 1e-5)


@pytest.mark.parametrize("quantization", ON_LOAD_SCHEMES)
@pytest.mark.parametrize("family", ["deepseek-v3", "gpt-oss", "granite-moe"])
def test_quantising_on_load_spares_the_routers(tiny, family, quantization):
    def rounded(matrix):
        return torch.from_numpy(dequantize(quantize(matrix.numpy(), ON_LOAD_SCHEMES[quantization])))

    folder, model = tiny(family)[0], make_model(family)
    for name, parameter in model.model.layers.named_parameters():
        weights = (
            parameter.data.mT if family == "gpt-oss" and parameter.ndim == 3 else parameter.data
        )
        if weights.ndim == 3 or ("proj" in name and name.endswith(".weight")):
            for matrix in weights if weights.ndim == 3 else [weights]:
                matrix.copy_(rounded(matrix))
    logits = logits_of(folder, quantization=quantization)
    assert_close(logits, reference_logits(model, TOKENS), 1e-4)
    experts = last_block(folder, quantization=quantization).feed_forward
    assert isinstance(experts.router.weight, Weight)
    assert isinstance(experts.mlps.down.weight, PackedMatrix)


@pytest.mark.parametrize("name", ["mxfp4", *sorted(set(EXPERT_FORMATS) - {MIXED})])
def test_random_weights_have_the_layouts_of_real_ones(mxfp4, tmp_path, name):
    def layouts(block):
        experts = block.feed_forward
        linears = (experts.mlps.up, experts.mlps.down, experts.router, block.mixer.output)
        return [
            (type(x.weight), x.weight.shape, getattr(x.weight, "group_size", 0)) for x in linears
        ]

    folder = mxfp4[0] if name == "mxfp4" else WRITTEN_EXPERTS / name
    shutil.copy(folder / "config.json", tmp_path)
    assert layouts(last_block(tmp_path, random=True)) == layouts(last_block(folder))
    assert np.isfinite(logits_of(tmp_path, random_weights=True)).all()
