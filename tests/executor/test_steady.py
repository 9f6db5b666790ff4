"""The steady batch changes what a plan costs, and nothing of what it asks for."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from pyruntime.executor.limits import Limits
from pyruntime.executor.packing import PackedStep
from pyruntime.executor.scheduler import Scheduler
from pyruntime.executor.sequence import Sequence
from pyruntime.executor.statistics import Counters
from pyruntime.kernels.arguments import PAGE_SIZE, Window
from pyruntime.kvcache.manager import PageManager
from pyruntime.models.architecture import read_architecture
from pyruntime.requests.to_job import to_job
from tests.generating import make_request, random_prompt
from tests.jobs import job_limits
from tests.tiny import make_config


def limits_of(family, **settings):
    return job_limits(read_architecture(make_config(family).to_dict()), **settings)


def steps_of(seed, family, allows_steady):
    """Yields each step's tokens and edits. As in the loop, tokens are known one step late."""
    random = np.random.default_rng(seed)
    size = int(random.choice([17, 40, 1024]))
    window, ranks = Window(size, int(random.integers(17))), int(random.integers(1, 4))
    allowed = limits_of(family, window=window, ranks=ranks)
    frames = (int(random.integers(12, 30)) // ranks + 2) * allowed.cache.num_tables
    limits = Limits(max_batch_size=6, max_beam_width=2, max_step_tokens=int(random.integers(9, 99)))
    scheduler = Scheduler(limits, PageManager(allowed.cache, frames, limits.rows), Counters(), 320)
    sequences = []
    for _ in range(12):
        prompt = random_prompt(60, random.integers(2))[: random.integers(1, 60)]
        request = make_request(prompt, random.integers(1, 60), beam_width=random.choice([1, 1, 2]))
        job = to_job(request, allowed)
        paced = job.settings.beam_width == 1 and random.random() < 0.3
        sequences.append(sequence := Sequence(replace(job, paced=paced)))
        sequence.is_plain &= allows_steady
        scheduler.add(sequence)

    under_way = []
    while live := [sequence for sequence in sequences if not sequence.finished]:
        step = scheduler.plan()
        packed = PackedStep.of(step)
        yield sorted(zip(packed.rows, packed.positions, strict=True)), step.table_edits
        for sequence in live:
            end = next((c.start + c.count for c in under_way if c.sequence is sequence), None)
            if end and sequence.width == 1:
                sequence.tokens.append(end % 3)
            if random.random() < 0.5:
                sequence.acknowledged = len(sequence.tokens) - sequence.prompt_length
            if end == sequence.max_length - 1 or random.random() < 0.002:
                sequence.finished = True
                scheduler.remove(sequence)
        under_way = [chunk for chunk in step.all_chunks() if chunk.samples]
    assert all(pool.available == pool.size for pool in scheduler.pages.pools)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_steps_are_the_same_as_when_each_request_is_planned_alone(family):
    for seed in range(25):
        runs = steps_of(seed, family, True), steps_of(seed, family, False)
        for number, (steady, alone) in enumerate(itertools.zip_longest(*runs)):
            assert steady == alone and number < 5000, (seed, number)


def test_a_request_that_decodes_is_looked_at_once_a_page(monkeypatch):
    allowed, limits = limits_of("llama"), Limits()
    pages, looks = PageManager(allowed.cache, 1000, limits.rows), []
    scheduler = Scheduler(limits, pages, Counters(), 320)
    for seed in range(20):
        scheduler.add(Sequence(to_job(make_request(random_prompt(1 + seed, seed), 99), allowed)))
    scheduler.plan()
    scheduler.plan()
    monkeypatch.setattr(pages, "publish", looks.append)
    for _ in range(3 * PAGE_SIZE):
        step = scheduler.plan()
        assert len(step.decodes.rows) == 20 and not step.chunks
    assert len(looks) == 3 * 20
