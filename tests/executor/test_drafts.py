import numpy as np
import pytest
from scipy import special, stats

from pyruntime.executor.lookup import NgramIndex
from tests.generating import assert_response_equals, make_request, random_prompt, respond

PROMPT = random_prompt(30)


def respond_counting_steps(executor, *arguments, **fields):
    before = executor.statistics().steps
    response = respond(executor, *arguments, return_generation_logits=True, **fields)
    return response, executor.statistics().steps - before


def check_greedy(response, plain, executor, model, prompt):
    """16-bit logits depend on the batch, so there the tokens are judged by their own logits."""
    assert_response_equals(response, model, prompt, executor.dtype)
    assert response.output_ids[0] == response.generation_logits[0].argmax(-1).tolist()
    if executor.backend == "cpu":
        assert response.output_ids == plain.output_ids


@pytest.mark.parametrize("prompt", [PROMPT, random_prompt(110)], ids=["short", "long"])
@pytest.mark.parametrize("right", [0, 3, 6])
def test_right_drafts_cut_steps_and_wrong_ones_change_nothing(executor, model, prompt, right):
    plain = respond(executor, prompt, 12)
    drafts = [token ^ (index >= right) for index, token in enumerate(plain.output_ids[0][:6])]
    response, steps = respond_counting_steps(executor, prompt, 12, draft_input_ids=drafts)
    check_greedy(response, plain, executor, model, prompt)
    agreed = np.argmin([*np.equal(response.output_ids[0][:6], drafts), False])
    assert steps == 12 - agreed
    assert agreed == right or executor.backend != "cpu"


def test_drafts_stop_at_the_length_limit_and_at_an_end_token(executor):
    bias = np.where(np.arange(320) == 9, 100, 0)
    fields = {"draft_input_ids": [9] * 8, "embedding_bias": bias}
    assert respond(executor, PROMPT, 3, **fields).output_ids == [[9, 9, 9]]
    ended = respond(executor, PROMPT, 8, end_id=9, min_length=0, **fields)
    assert (ended.output_ids, ended.finish_reason) == ([[]], "end_id")


def test_prompt_lookup_keeps_greedy_output_in_fewer_steps(executor, model):
    few_tokens = np.where(np.arange(320) < 3, 0, -np.inf)  # so that the output repeats itself
    plain = respond(executor, PROMPT, 80, embedding_bias=few_tokens)
    response, steps = respond_counting_steps(
        executor, PROMPT, 80, embedding_bias=few_tokens, prompt_lookup=4
    )
    assert_response_equals(response, model, PROMPT, executor.dtype)
    assert response.output_ids[0] == response.generation_logits[0][:, :3].argmax(-1).tolist()
    assert response.output_ids == plain.output_ids or executor.backend != "cpu"
    assert steps < 70


def test_rejection_sampling_keeps_the_target_distribution(executor):
    random, allowed, draws = np.random.default_rng(0), np.arange(320) < 4, 1200
    target = respond(executor, PROMPT[:2], 1, return_generation_logits=True).generation_logits[0][0]
    bias = np.where(allowed, -target, -np.inf)
    bias[:4] += np.log([0.1, 0.2, 0.3, 0.4])
    draft_logits = np.where(allowed, -np.arange(320), -np.inf)[None]
    before, handles = executor.statistics(), []
    for seed in range(draws):
        draft = random.choice(320, p=special.softmax(draft_logits[0]))
        fields = {"draft_input_ids": [draft], "draft_logits": draft_logits, "random_seed": seed}
        handles.append(
            executor.submit(
                make_request(PROMPT[:2], 2, temperature=1.0, embedding_bias=bias, **fields)
            )
        )
    counts = np.bincount([handle.result().output_ids[0][0] for handle in handles])
    assert stats.chisquare(counts, draws * np.array([0.1, 0.2, 0.3, 0.4])).pvalue > 1e-3
    # Matching by equality would accept 15% of these drafts; rejection sampling accepts 42%.
    accepted = executor.statistics().accepted_draft_tokens - before.accepted_draft_tokens
    assert 0.36 < accepted / draws < 0.48


def test_lookup_prefers_the_longest_and_then_the_latest_match():
    assert NgramIndex().continuation([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 2) == [4, 5]
    assert NgramIndex().continuation([2, 3, 4, 2, 3, 7, 8, 2, 3], 2) == [7, 8]
    assert NgramIndex().continuation([5, 6, 5, 6], 5) == [5, 6, 5, 6, 5]
    assert NgramIndex().continuation([1, 2, 3], 2) == NgramIndex().continuation([1], 2) == []
