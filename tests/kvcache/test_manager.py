"""The page accounting of several ranks under shortage, with tokens in place of keys and values."""

import itertools

import numpy as np
import pytest

from pyruntime.executor.limits import Limits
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


def run_under_shortage(seed, config):
    random = np.random.default_rng(seed)
    ranks, size = int(random.integers(1, 5)), int(random.choice([1, 16, 17, 18, 50, 90, 1024]))
    window = Window(size, int(random.integers(min(size, 40))))
    allowed = job_limits(config, window=window, ranks=ranks)
    layout = allowed.cache
    frames = (int(random.integers(4, 16)) // ranks + 1) * layout.num_tables
    pages = PageManager(layout, frames, rows=6)
    limits = Limits(max_batch_size=6, max_beam_width=3, max_step_tokens=int(random.integers(9, 99)))
    counters, stored = Counters(), {}
    scheduler = Scheduler(limits, pages, counters, 320)
    for _ in range(12):
        prompt = random_prompt(120, random.integers(2))[: random.integers(1, 120)]
        request = make_request(prompt, random.integers(1, 90), beam_width=random.choice([1, 1, 3]))
        job = to_job(request, allowed)
        if (
            layout.peak_frames(len(prompt), job.settings.max_new_tokens, job.settings.beam_width)
            <= frames
        ):
            scheduler.add(Sequence(job))

    def contents(sequence, group, number, end):
        """Each frame of a page, and the context and the layers that it stands for."""
        context = sequence.tokens[: min(end, (number + 1) * PAGE_SIZE)]
        held = sequence.pages[group]
        page = held.shared[number % ranks].get(number) or held.of_beams[number][0]
        tables = layout.groups[group].tables
        return {(number % ranks, f): (t, context) for f, t in zip(page, tables, strict=True)}

    while scheduler.waiting or scheduler.running:
        step = scheduler.plan()
        chunks = step.all_chunks()
        assert chunks and all(sequence.row >= 0 for sequence in step.admitted)
        for chunk, group in itertools.product(chunks, range(len(layout.groups))):
            end = chunk.start + chunk.count
            for number in range(chunk.start // PAGE_SIZE, (end - 1) // PAGE_SIZE + 1):
                stored.update(contents(chunk.sequence, group, number, end))
        for chunk in chunks:
            sequence, end = chunk.sequence, chunk.start + chunk.count
            for index, group in enumerate(layout.groups):
                size, sinks = group.window.size, group.window.sinks
                recent = range(max(chunk.start + 1 - size + sinks, 0), end)
                for number in {seen // PAGE_SIZE for seen in (*range(min(sinks, end)), *recent)}:
                    expected = contents(sequence, index, number, end)
                    assert {place: stored[place] for place in expected} == expected
            if chunk.samples:
                sequence.tokens.extend([int(random.integers(2))] * (sequence.width == 1))
            if chunk.samples and end + 1 == sequence.max_length:
                scheduler.remove(sequence)
    assert all(pool.available == pool.size for pool in pages.pools)
    return counters


@pytest.mark.parametrize("seed", range(0, 100, 25))
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_every_step_makes_progress_and_reads_its_own_context(family, seed):
    config = read_architecture(make_config(family).to_dict())
    runs = [run_under_shortage(seed + offset, config) for offset in range(25)]
    assert any(run.preemptions for run in runs) and any(run.cached_tokens for run in runs)
