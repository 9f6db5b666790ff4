import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyruntime.dtypes import E4M3, FLOAT32
from pyruntime.kernels.arguments import NO_EXPERT, ExpertMlps, Linear, Routing
from pyruntime.kernels.packed import Fp8Matrix
from pyruntime.reference.experts import mix_experts, route
from tests.support import assert_close


def make_mlps(count, hidden=12, width=5):
    random = np.random.default_rng(0)
    up = random.standard_normal((count * 2 * width, hidden), FLOAT32)
    down = random.standard_normal((count * hidden, width), FLOAT32)
    return ExpertMlps(Linear(up, activation="silu", gated=True), Linear(down), count)


def every_expert(x, mlps):
    """float64 [tokens, experts, hidden]."""
    up = mlps.up.weight.astype(np.float64).reshape(mlps.count, 2, -1, x.shape[1])
    gate, up = np.einsum("epwh,th->ptew", up, x)
    down = mlps.down.weight.reshape(mlps.count, x.shape[1], -1)
    return np.einsum("ehw,tew->teh", down, gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize(("logit", "shift"), [(0, 0), (-17, 12)])
def test_groups_rank_by_their_best_two_and_the_bias_stays_out_of_the_weights(logit, shift):
    bias = np.array([-0.6, -0.7, -2, -2, -0.55, -1.5, -2, -2], FLOAT32) + shift
    routing = Routing(2, scale=2.5, selection_bias=bias, groups=2, kept_groups=1)
    chosen, weights = route(np.full((1, 8), logit, FLOAT32), routing, np.zeros(1))
    assert chosen.tolist() == [[0, 1]]
    assert_close(weights, np.array([[1.25, 1.25]]), 1e-6)


@pytest.mark.parametrize("bias", [None, np.zeros(4, FLOAT32)], ids=["softmax", "sigmoid"])
def test_nan_in_padding_reaches_no_expert_and_no_real_token(bias):
    random, mlps = np.random.default_rng(1), make_mlps(4)
    x, router = (random.standard_normal((rows, 12), FLOAT32) for rows in (8, 4))
    rows, results = np.array([0, 1, 2, -1, -1, -1, -1, -1]), []
    for padding in (0, np.nan):
        x[3:] = padding
        chosen, weights = route(x @ router.T, Routing(2, selection_bias=bias), rows)
        assert (chosen[3:] == NO_EXPERT).all()
        results.append(mix_experts(x, mlps, chosen, weights))
    assert np.array_equal(*results)
    assert results[0][:3].all()


def test_nan_in_a_real_token_gives_valid_experts_and_stays_its_own():
    logits, x = np.zeros((2, 4), FLOAT32), np.ones((2, 12), FLOAT32)
    logits[0] = np.nan
    chosen, weights = route(logits, Routing(2), np.arange(2))
    assert chosen.tolist() == [[0, 1], [0, 1]]
    out = mix_experts(x, make_mlps(4), chosen, weights)
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 20), st.booleans(), st.integers(0, 99))
def test_the_mixture_equals_float64_and_reads_no_other_expert(count, top_k, tokens, alike, seed):
    random, mlps, top_k = np.random.default_rng(seed), make_mlps(count), min(top_k, count)
    x, residual = random.standard_normal((2, tokens, 12), FLOAT32)
    logits = random.standard_normal((1 if alike else tokens, count), FLOAT32)
    logits = np.broadcast_to(logits, (tokens, count))
    is_chosen = logits >= np.sort(logits)[:, [-top_k]]
    shares = np.exp(logits.astype(np.float64)) * is_chosen
    expected = np.einsum("te,teh->th", shares / shares.sum(1)[:, None], every_expert(x, mlps))

    for layer in (mlps.up, mlps.down):
        layer.weight.reshape(count, -1)[~is_chosen.any(0)] = np.nan
    chosen, weights = route(logits, Routing(top_k), np.arange(tokens))
    assert_close(mix_experts(x, mlps, chosen, weights, residual), expected + residual, 1e-5)


def test_an_expert_beyond_two_gigabytes_is_found():
    count, hidden, width, one = 257, 2048, 2048, np.array(1, E4M3).view(np.uint8)

    def last_is_ones(rows, columns, scale):
        codes = np.zeros((count * rows, columns), np.uint8)  # untouched, so it takes no memory
        codes[-rows:] = one
        return Fp8Matrix(codes, np.full((len(codes), 1), scale, FLOAT32), columns)

    up = Linear(last_is_ones(2 * width, hidden, 1), activation="relu", gated=True)
    mlps = ExpertMlps(up, Linear(last_is_ones(hidden, width, 1 / 2048**2)), count)
    assert up.weight.codes.size > 2**31
    out = mix_experts(np.ones((1, hidden), FLOAT32), mlps, np.array([[256]]), np.ones((1, 1)))
    assert (out == 2048).all()
