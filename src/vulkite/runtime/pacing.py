"""Cutting a run into submits short enough for drivers' watchdogs, and for Ctrl-C."""

from collections.abc import Sequence
from typing import NamedTuple

SECONDS = 0.1  # Watchdogs fire from about half a second.
_FEWEST_GROUPS = 64  # Fewer would leave cores idle without finishing any sooner.
_OPERATIONS_IN_A_BYTE = 10
# Operations a second, of a slow GPU of each kind. The first run corrects this.
_FIRST_GUESS = {"discrete": 5e11}
_SLOWEST = 1e10


class Stretch(NamedTuple):
    """Some of one step's workgroups."""

    step: int
    groups: range


class Pacing:
    """`submits` lists the stretches of each. Estimates of time follow what is measured."""

    def __init__(self, groups: Sequence[int], work: Sequence[tuple[int, int]], kind: str) -> None:
        """`work` is each step's operations and bytes, and `kind` is the device's."""
        speed, self._groups = _FIRST_GUESS.get(kind, _SLOWEST), groups
        self._group_seconds = [
            (max(operations, 1) + _OPERATIONS_IN_A_BYTE * nbytes) / speed / max(count, 1)
            for count, (operations, nbytes) in zip(groups, work)
        ]
        self.submits = self._cut()

    def correct(self, seconds: Sequence[float]) -> bool:
        """Take the time that each submit took, and say whether `submits` has changed."""
        if max(seconds) < 2 * SECONDS and sum(seconds) >= (len(seconds) - 1) * SECONDS / 2:
            return False
        totals = [0.0] * len(self._groups)
        for stretches, measured in zip(self.submits, seconds):
            expected = [len(groups) * self._group_seconds[step] for step, groups in stretches]
            for (step, _), share in zip(stretches, expected):
                totals[step] += measured * share / sum(expected)
        self._group_seconds = [t / max(count, 1) for t, count in zip(totals, self._groups)]
        old, self.submits = self.submits, self._cut()
        return self.submits != old

    def _cut(self) -> list[list[Stretch]]:
        submits, room = [list[Stretch]()], SECONDS
        for step, (count, each) in enumerate(zip(self._groups, self._group_seconds)):
            first = 0
            while first < count:
                if submits[-1] and room < min(count - first, _FEWEST_GROUPS) * each:
                    submits.append([])
                    room = SECONDS
                end = min(first + max(int(room / each), _FEWEST_GROUPS), count)
                submits[-1].append(Stretch(step, range(first, end)))
                first, room = end, room - (end - first) * each
        return submits
