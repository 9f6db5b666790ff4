"""The decoder on a model's logits, against that model's own generate()."""

import functools
import itertools

import numpy as np
import pytest

from pyruntime.memory.device import HostDevice
from tests.decoding.driver import Driver

BEAM_GRID = list(itertools.product([2, 4, 8], [0.0, 1.0, 2.0], [False, True, "never"]))


class Oracle:
    def __init__(self, model, prompt, end_ids, new_tokens):
        self.model, self.prompt, self.end_ids = model.eval(), prompt, end_ids
        self.new_tokens, self.vocab_size = new_tokens, model.config.vocab_size
        self._logits = functools.cache(self._forward)

    def _forward(self, sequence):
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([sequence]), logits_to_keep=1).logits[0, -1].numpy()

    def ours(self, **options):
        driver = Driver(HostDevice(), self.vocab_size, max_beam_width=8)
        run = driver.search if "beam_width" in options else driver.sample
        options.update(end_ids=self.end_ids, max_new_tokens=self.new_tokens)
        with driver.device.activate():
            return run(lambda sequence: self._logits(tuple(sequence)), self.prompt, **options)

    def theirs(self, **options):
        """The new tokens of each sequence, without an end token, and any beam scores."""
        import torch

        ids, pad = torch.tensor([self.prompt]), self.end_ids[0]
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=self.new_tokens,
            eos_token_id=self.end_ids,
            pad_token_id=pad,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
        sequences = [
            list(itertools.takewhile(lambda token: token not in self.end_ids, sequence))
            for sequence in output.sequences[:, len(self.prompt) :].tolist()
        ]
        return sequences, getattr(output, "sequences_scores", None)


@functools.cache
def tiny_oracle(seed):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": 24, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, initializer_range=0.4, bos_token_id=0, eos_token_id=0)
    oracle = Oracle(GPT2LMHeadModel(config), [3, 7, 3, 11], [], 12)
    # End tokens that the model likes, so that they really occur.
    path = oracle.ours(no_repeat_ngram_size=1).tokens
    oracle.end_ids = path[3 : 4 + seed % 2]
    return oracle


@pytest.fixture(scope="module")
def distilgpt2(hub_model):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(hub_model("distilbert/distilgpt2"))
    return Oracle(model, [464, 3290, 290, 262, 3797], [13, 198], 10)  # ends at "." or a new line


def stop_at(word):
    import torch
    from transformers import StoppingCriteria, StoppingCriteriaList

    class EndsWith(StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return (ids[:, -len(word) :] == torch.tensor(word)).all(dim=1)

    return StoppingCriteriaList([EndsWith()])


def presence_and_frequency(prompt_length, presence, frequency):
    import torch

    def subtract(ids, scores):
        counts = torch.bincount(ids[0, prompt_length:], minlength=scores.shape[1])
        return scores - presence * (counts > 0) - frequency * counts

    return [subtract]


def processors(oracle, path):
    """Pairs of our options and theirs, aimed at the tokens of `path`."""
    bias = np.zeros(oracle.vocab_size)
    bias[path[0]], bias[5] = -3, 1
    words = [[oracle.prompt[-1], path[0]], [path[-1]]]
    penalties = presence_and_frequency(len(oracle.prompt), -2.5, 1.5)
    return [
        ({"min_length": 9}, {"min_new_tokens": 9}),
        ({"bad_words": words}, {"bad_words_ids": words}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}),
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
        ({"embedding_bias": bias}, {"sequence_bias": {(path[0],): -3.0, (5,): 1.0}}),
        ({"stop_words": [path[:2]]}, {"stopping_criteria": stop_at(path[:2])}),
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"presence_penalty": -2.5, "frequency_penalty": 1.5}, {"logits_processor": penalties}),
    ]


def check_greedy(oracle):
    path = oracle.ours().tokens
    assert [path] == oracle.theirs()[0]
    outputs = set()
    for ours, theirs in processors(oracle, path):
        tokens = oracle.ours(**ours).tokens
        assert [tokens] == oracle.theirs(**theirs)[0], ours
        outputs.add(tuple(tokens))
    assert len(outputs - {tuple(path)}) >= 3


def check_beams(oracle, width, ours, theirs):
    beams = oracle.ours(beam_width=width, **ours)
    sequences, scores = oracle.theirs(num_beams=width, num_return_sequences=width, **theirs)
    assert [beam.tokens for beam in beams] == sequences, ours
    assert [beam.score for beam in beams] == pytest.approx(scores.tolist(), rel=1e-4)
    return {beam.finish_reason for beam in beams}


def check_beam_grid(oracle, grid):
    reasons = set()
    for width, length_penalty, early_stopping in grid:
        options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
        reasons |= check_beams(oracle, width, options, options)
    assert "end_id" in reasons


@pytest.mark.parametrize("seed", range(4))
def test_greedy_with_each_processor(seed):
    check_greedy(tiny_oracle(seed))


@pytest.mark.parametrize("seed", range(4))
def test_beams(seed):
    check_beam_grid(tiny_oracle(seed), BEAM_GRID)


@pytest.mark.parametrize("seed", range(4))
def test_beams_with_bans_bias_and_stop_words(seed):
    """Their penalties act after the log-softmax, so only those cannot be compared."""
    oracle = tiny_oracle(seed)
    for ours, theirs in processors(oracle, oracle.ours().tokens)[:-2]:
        check_beams(oracle, 3, ours, {"renormalize_logits": True, **theirs})


@pytest.mark.hub
def test_greedy_on_distilgpt2(distilgpt2):
    check_greedy(distilgpt2)


@pytest.mark.hub
def test_beams_on_distilgpt2(distilgpt2):
    check_beam_grid(distilgpt2, BEAM_GRID)
