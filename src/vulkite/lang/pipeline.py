"""Software pipelining: a loop that loads for later trips while it computes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from vulkite import sizes
from vulkite.lang.control import fold
from vulkite.lang.state import State
from vulkite.sizes import Size

Loaded = TypeVar("Loaded")


class Trip(NamedTuple, Generic[Loaded]):
    number: Size
    loaded: Loaded  # What an earlier trip loaded for this one.
    load_ahead: Callable[[], Loaded | None]  # Starts a later trip's loads, if there is one.
    is_last: bool = False  # Known only where the loop is drained.


def pipelined(
    count: Size,
    initial: State,
    step: Callable[[Trip[Loaded], State], tuple[State, Loaded | None]],
    load: Callable[[Size], Loaded],
    in_flight: Sequence[Loaded],
    *,
    drain: bool = True,
    short: bool = False,
) -> State:
    """A `fold` of `count` trips, in which trip `i` uses `load(i)` and starts a later one.

    `in_flight` holds `load(0)`, `load(1)` and so on: the caller starts them early, and their
    number is how far the loop loads ahead. There are no more of them than trips. `step` calls
    `trip.load_ahead()` where the loads should start, and returns that after its new state.

    To `drain` is to trace the last trips after the loop, where they load nothing. Otherwise the
    code is shorter, but `load` is asked for trips beyond the last.
    """
    ahead = len(in_flight)
    laps, left_over = sizes.divide(count, ahead)
    if not isinstance(left_over, int) or (left_over and not drain):
        raise ValueError(f"{count} trips cannot be taken {ahead} at a time")

    def lap(number: Size, carried: tuple[State, list[Loaded]]) -> tuple[State, list[Loaded]]:
        """One trip for each load in flight, so that none moves to another's registers."""
        state, queue = carried
        following = []
        for i, loaded in enumerate(queue):
            at = number * ahead + i
            state, later = step(Trip(at, loaded, partial(load, at + ahead)), state)
            assert later is not None
            following.append(later)
        return state, following

    if drain:
        laps = sizes.maximum(laps - 1, 0)
    state, queue = fold(laps, (initial, list(in_flight)), lap, short)
    remaining = ahead + left_over if drain else 0
    for i in range(remaining):
        at = laps * ahead + i
        load_ahead = partial(load, at + ahead) if i < left_over else lambda: None
        state, later = step(Trip(at, queue.pop(0), load_ahead, i == remaining - 1), state)
        if later is not None:
            queue.append(later)
    return state
