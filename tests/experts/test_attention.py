"""Latent attention's cache and scale, and sink logits."""

import numpy as np
import pytest
import torch

from pyruntime import Executor
from pyruntime.dtypes import FLOAT32
from pyruntime.kernels.arguments import PAGE_SIZE, Shard, TokenBatch, Window
from pyruntime.models.architecture import read_architecture
from pyruntime.reference.attention import attend
from pyruntime.reference.merge import merge
from tests.generating import SMALL, assert_response_equals, random_prompt, respond
from tests.quantized.files import logits_of
from tests.support import assert_close, relative_error
from tests.tiny import make_model


@pytest.mark.parametrize(("mscale", "expected"), [(0.707, 0.114721), (1.0, 0.135234)])
def test_the_score_scale_has_the_heads_size_and_yarns_square(mscale, expected):
    yarn = {"type": "yarn", "factor": 40, "mscale": mscale, "mscale_all_dim": mscale}
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 1, "rope_scaling": yarn}
    attention = read_architecture(config).model.blocks[0].mixer
    assert attention.score_scale == pytest.approx(expected, abs=1e-6)
    assert attention.latent.rotary.scale == 1


@pytest.mark.parametrize(("kind", "itemsize"), [("auto", 4), ("fp8", 1)])
def test_the_cache_holds_the_latent_and_the_rotary_key_alone(tiny, kind, itemsize):
    layers, latent, rotary = 3, 32, 8
    settings = {"kv_cache_dtype": kind, "kv_cache_bytes": 1 << 20}
    with Executor(tiny("glm4-moe-lite")[0], "cpu", **settings) as executor:
        page_bytes = layers * PAGE_SIZE * (latent + rotary) * itemsize
        assert executor.statistics().total_pages == (1 << 20) // page_bytes


def test_an_fp8_latent_cache_equals_transformers_rounding_alike(tiny, monkeypatch):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as theirs

    def rounded(x):
        return x.to(torch.float8_e4m3fn).float()

    def rotate(*arguments, rotate=theirs.apply_rotary_pos_emb_interleave, **options):
        queries, keys = rotate(*arguments, **options)
        return queries, rounded(keys)

    monkeypatch.setattr(theirs, "apply_rotary_pos_emb_interleave", rotate)
    folder, model = tiny("deepseek-v3")[0], make_model("deepseek-v3")
    prompt = random_prompt(37, seed=27)  # no value so near a tie that last bits decide its code
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, out: rounded(out))
    with Executor(folder, "cpu", kv_cache_dtype="fp8", **SMALL) as executor:
        for fields in ({}, {"beam_width": 3}):
            response = respond(executor, prompt, return_generation_logits=True, **fields)
            assert_response_equals(response, model, prompt, "float32")
    assert relative_error(logits_of(folder, kv_cache_dtype="fp8"), logits_of(folder)) > 1e-3


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("holder", [0, -1])
def test_a_sink_logit_counts_once_on_whichever_rank_has_it(ranks, holder):
    """Two keys of score 0 and values 3 and 6, on two pages. A third rank holds neither."""
    cache = np.zeros((2, 2, 1, PAGE_SIZE, 1), FLOAT32)
    cache[0, 1, 0, -1], cache[1, 1, 0, 0] = 3, 6
    parts, stats = np.empty((ranks, 1, 1, 1), FLOAT32), np.empty((ranks, 1, 1, 2), FLOAT32)
    for rank in range(ranks):
        table = np.array([[0, 1, -1][rank::ranks]])
        batch = TokenBatch(np.array([0]), np.array([PAGE_SIZE]), table, Shard(rank, ranks))
        sinks = np.zeros(1, FLOAT32) if rank == holder % ranks else None
        query = np.ones((1, 1, 1), FLOAT32)
        attend(query, cache, batch, Window(2), 1.0, parts[rank], stats[rank], sink_logits=sinks)
    merge(parts, stats, 0, merged := np.empty((1, 1, 1), FLOAT32))
    assert_close(merged, np.full((1, 1, 1), 3), 1e-6)


def test_sink_logits_count_with_an_fp8_cache(tiny, tmp_path):
    folder, without = tiny("gpt-oss")[0], make_model("gpt-oss")
    for layer in without.model.layers:
        layer.self_attn.sinks.data.fill_(-1e4)
    without.save_pretrained(tmp_path)
    first = logits_of(folder, [5], kv_cache_dtype="fp8")  # one key, beside which a sink weighs most
    assert relative_error(first, logits_of(folder, [5])) < 0.05
    assert relative_error(first, logits_of(tmp_path, [5])) > 0.2
