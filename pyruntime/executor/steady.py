"""The sequences that only decode, kept as arrays so that a step advances them all at once."""

import numpy as np

from pyruntime.executor.plan import Decodes
from pyruntime.executor.sequence import Sequence


class SteadyBatch:
    """A member's `computed` and `length` stand still, and catch up when it leaves."""

    def __init__(self, rows: int) -> None:
        self._sequences = np.empty(rows, object)
        self._is_member = np.zeros(rows, bool)
        self._positions, self._ends, self._adapter_slots = np.zeros((3, rows), np.int32)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._is_member))

    def join(self, sequence: Sequence, end: int) -> None:
        """It needs nothing from the scheduler to run the positions before `end`."""
        row = sequence.row
        self._sequences[row], self._adapter_slots[row] = sequence, sequence.adapter_slot
        self._positions[row], self._ends[row] = sequence.computed, end
        self._is_member[row] = sequence.is_steady = True

    def leave(self, sequence: Sequence) -> None:
        if sequence.is_steady:
            row = sequence.row
            sequence.computed = self._positions.item(row)
            sequence.length = sequence.computed + 1
            self._sequences[row] = None
            self._is_member[row] = sequence.is_steady = False

    def dismiss_due(self) -> None:
        """Those that have reached their end leave."""
        for sequence in self._sequences[self._is_member & (self._positions == self._ends)]:
            self.leave(sequence)

    def advance(self) -> Decodes:
        (rows,) = self._is_member.nonzero()
        positions = self._positions[rows]
        self._positions[rows] = positions + 1
        return Decodes(self._sequences[rows], rows, positions, self._adapter_slots[rows])
