"""A step that the driver says spills gives way to a later candidate."""

from collections.abc import Callable, Sequence

from vulkite.planner.steps import Draft
from vulkite.program import Step

Spills = Callable[[Sequence[Step]], list[int]]  # The driver's count for each.
# Neighbours in a ranking tend to need as many registers, so the search soon takes longer strides.
_TRIED = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64


def no_spills(steps: Sequence[Step]) -> list[int]:
    return [0] * len(steps)


def without_spills(step: Step, draft: Callable[[], Draft], spills: Spills) -> Step:
    """`step` is the draft's first candidate. If all spill, this is the one that spills least."""
    [fewest] = spills([step])
    if not fewest:
        return step
    drafted = draft()
    candidates = drafted.candidates()
    for config in (candidates[number] for number in _TRIED if number < len(candidates)):
        other = drafted.trace(config)
        if (count := spills([other])[0]) < fewest:
            step, fewest = other, count
        if not fewest:
            break
    return step
