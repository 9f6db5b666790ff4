import itertools

import numpy as np
import pytest

from tests.decoding.driver import Driver, log_softmax, random_model


def test_a_search_wide_enough_for_everything_ranks_all_sequences(device):
    model, prompt = random_model(4), [2, 1]

    def total(tokens):
        return sum(log_softmax(model([*prompt, *tokens[:i]]))[t] for i, t in enumerate(tokens))

    ranked = sorted(map(list, itertools.product(range(4), repeat=3)), key=total, reverse=True)
    driver = Driver(device, 4, num_rows=70, max_beam_width=70)
    beams = driver.search(model, prompt, beam_width=70, max_new_tokens=3)
    assert [beam.tokens for beam in beams] == ranked
    assert [beam.cum_log_prob for beam in beams] == pytest.approx(list(map(total, ranked)), 1e-5)


def test_the_length_penalty_does_not_count_the_prompt(device):
    def model(sequence):
        """Two tokens at a log prob of -1, or six at -1.5, end token included."""
        output = sequence[100:]
        if not output:
            return [-np.inf, -1.0, -1.5, *np.log([(1 - np.exp(-1) - np.exp(-1.5)) / 4] * 4)]
        token = 2 if output[0] == 2 and len(output) < 5 else 0
        return np.where(np.arange(7) == token, 0, -np.inf)

    options = {"beam_width": 2, "end_ids": [0], "early_stopping": "never"}
    beams = Driver(device, 7).search(model, [1] * 100, **options)
    assert [beam.tokens for beam in beams] == [[2] * 5, [1]]
    assert [beam.score for beam in beams] == pytest.approx([-0.25, -0.5], abs=1e-6)


def test_parents_ids_and_source_beams_agree(device):
    driver, model, rows = Driver(device, 6), random_model(6, seed=3), [2, 3, 4, 5]
    driver.start(2, [1, 2], beam_width=4, end_ids=[0], max_new_tokens=8, early_stopping="never")
    given = [[[1, 2]]]
    reports = driver.step([model([1, 2])], [2])  # the first step needs the first row alone
    while not reports[0].finish_reason:
        sequences = driver.read(driver.decoder.ids)[rows, : 2 + len(given)].tolist()
        parents = driver.read(driver.decoder.parents)[rows] - 2
        assert [sequence[:-1] for sequence in sequences] == [given[-1][p] for p in parents]
        given.append(sequences)
        reports = driver.step([model(sequence) for sequence in sequences], rows)
    beams = driver.decoder.beams(2)
    assert "end_id" in {beam.finish_reason for beam in beams}
    for beam in beams:
        chosen = beam.tokens + [0] * (beam.finish_reason == "end_id")
        sources = [given[step][source] for step, source in enumerate(beam.source_beams)]
        assert sources == [[1, 2, *chosen[:step]] for step in range(len(chosen))]
        log_probs = [log_softmax(model(s))[token] for s, token in zip(sources, chosen, strict=True)]
        assert beam.log_probs == pytest.approx(log_probs[: len(beam.tokens)], abs=1e-5)
        assert beam.cum_log_prob == pytest.approx(sum(log_probs), abs=1e-5)

    driver.step(np.zeros((4, 6)), rows)
    assert driver.read(driver.decoder.parents)[rows].tolist() == rows
    assert driver.decoder.beams(2) == beams


def test_penalties_follow_each_beams_own_history(device):
    options = {"beam_width": 4, "max_new_tokens": 6, "frequency_penalty": 0.8, "temperature": 2}
    model = random_model(5)
    for beam in Driver(device, 5).search(model, **options):
        for step, token in enumerate(beam.tokens):
            before = beam.tokens[:step]
            z = model([0, *before]) - 0.8 * np.bincount(before, minlength=5)
            assert beam.log_probs[step] == pytest.approx(log_softmax(z / 2)[token], abs=1e-5)


def test_a_cancelled_search_gives_its_live_and_finished_beams(device):
    driver = Driver(device, 3)
    driver.start(0, beam_width=2, end_ids=[0])
    assert [beam.tokens for beam in driver.decoder.beams(0)] == [[]]
    driver.step([[1, 2, 0], [np.nan] * 3])  # the second row is not read yet
    beams = driver.decoder.beams(0)
    assert [(b.tokens, b.finish_reason) for b in beams] == [([1], "cancelled"), ([], "end_id")]


def test_nan_in_one_beam_fails_that_search_alone(device):
    driver, logits = Driver(device, 5), np.random.default_rng(0).normal(size=(4, 5))
    driver.start(0, beam_width=2)
    driver.start(2, beam_width=2)
    driver.step(logits)
    logits[1, 3] = np.nan
    assert [report.finish_reason for report in driver.step(logits)[::2]] == ["error", None]
