"""Lays a step's work out as one flat batch of tokens."""

from dataclasses import dataclass

from pyruntime.executor.scheduler import Work


@dataclass
class PackedStep:
    """Single tokens come first, and then the runs of prompts and drafts."""

    work: list[Work]
    first_tokens: list[int]  # of each work
    rows: list[int]
    positions: list[int]
    adapter_slots: list[int]
    num_singles: int

    @classmethod
    def of(cls, step_work: list[Work]) -> "PackedStep":
        singles = [work for work in step_work if work.count == 1 and not work.drafts]
        runs = [work for work in step_work if work.count > 1 or work.drafts]
        packed = cls(singles + runs, [], [], [], [], sum(work.beams for work in singles))
        for work in packed.work:
            sequence, count = work.sequence, work.count + len(work.drafts or ())
            packed.first_tokens.append(len(packed.rows))
            if work.beams > 1:
                packed.rows += range(sequence.row, sequence.row + work.beams)
                packed.positions += [work.start] * work.beams
            else:
                packed.rows += [sequence.row] * count
                packed.positions += range(work.start, work.start + count)
            packed.adapter_slots += [sequence.adapter_slot] * (count * work.beams)
        return packed

    def sampled_tokens(self) -> list[tuple[Work, range]]:
        """The tokens whose logits are wanted: a work's last, each beam's, and every draft."""
        sampled = []
        for work, first in zip(self.work, self.first_tokens, strict=True):
            if work.samples:
                last = first + work.count - 1
                sampled.append((work, range(last, last + work.beams + len(work.drafts or ()))))
        return sampled
