import numpy as np
import pytest

from pyruntime.decoding.batch import Draft
from pyruntime.errors import InvalidArgument
from tests.decoding.driver import Driver, assert_fits, log_softmax, random_model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5, "random_seed": 1, "repetition_penalty": 1.4, "no_repeat_ngram_size": 3},
        {"top_p": 0.9, "random_seed": 2, "end_ids": [3], "min_length": 12},
        {"temperature": 2, "random_seed": 3, "stop_words": [[1, 2], [4, 4], [5, 0]]},
    ],
)
def test_drafts_change_no_token(device, options):
    driver, model, rng = Driver(device, 8), random_model(8), np.random.default_rng(0)
    plain = driver.sample(model, max_new_tokens=50, **options)
    driver.start(3, max_new_tokens=50, **options)
    tokens, log_probs, steps, reason = [], [], 0, None
    while not reason:
        guess = (plain.tokens + [0] * 32)[len(tokens) :][: rng.choice([0, 3, 32])]
        guess = [token if rng.random() < 0.9 else (token + 1) % 8 for token in guess]
        logits = [np.zeros(8), *(model([0, *tokens, *guess[:i]]) for i in range(len(guess) + 1))]
        (report,) = driver.step_with_drafts(logits, [Draft(3, 1, guess)])
        tokens += report.tokens
        log_probs += report.log_probs
        steps, reason = steps + 1, report.finish_reason
    assert (tokens, log_probs, report.cum_log_prob, reason) == plain
    assert steps < len(tokens)


def test_rejection_sampling_keeps_the_target_distribution(device):
    rng, count = np.random.default_rng(0), 500
    target, guess = rng.normal(size=(2, 6)), rng.normal(size=(1, 6))
    q = np.exp(log_softmax(guess[0]))
    p = np.exp(log_softmax(np.where(target[0] >= np.sort(target[0])[-4], target[0], -np.inf)))
    driver = Driver(device, 6, count)
    for row in range(count):
        driver.start(row, top_k=4, random_seed=row, max_new_tokens=100)
    reports = []
    for _ in range(40 if device.is_gpu else 4):
        drafted = rng.choice(6, count, p=q).tolist()
        drafts = [Draft(row, 0, [token], guess) for row, token in enumerate(drafted)]
        reports += driver.step_with_drafts(target, drafts)
    assert_fits([report.tokens[0] for report in reports], p)
    acceptance = np.minimum(p, q).sum()
    lengths = [len(report.tokens) for report in reports]
    assert_fits(lengths, np.array([0, 1 - acceptance, acceptance]))


def test_one_report_covers_a_plain_step_and_a_step_with_drafts(device):
    driver = Driver(device, 3)
    for row in range(3):
        driver.start(row, top_k=2)
    logits = driver.upload(99 * np.eye(3))
    driver.decoder.step(logits, device.upload(np.array([-1, 0, -1], np.int32)))
    unusable = np.full((1, 3), np.nan)
    driver.decoder.step_with_drafts(logits, [Draft(1, 0, [0, 1]), Draft(2, 0, [0], unusable)])
    report = driver.decoder.report()()
    assert [report.of(row).tokens for row in range(3)] == [[1], [0, 1, 2], []]
    assert report.of(2).finish_reason == "error"


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (Draft(0, 0, [3]), "draft_ids: expected token ids from 0 to 2"),
        (Draft(0, 0, [0] * 33), "draft_ids: expected at most 32"),
        (Draft(0, 38, [0, 0]), "draft_ids: expected at most 1"),
        (Draft(0, 0, [0], np.zeros((2, 3))), r"draft_logits: expected shape \[1, 3\]"),
    ],
)
def test_bad_drafts(device, draft, message):
    with pytest.raises(InvalidArgument, match=message):
        Driver(device, 3).step_with_drafts(np.zeros((40, 3)), [draft])
