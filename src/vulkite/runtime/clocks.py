"""Timing a program's steps. Mark `i` lies before step `i`, and no steps overlap across a mark.

Each function gives, for each run, the seconds between successive marks.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from vulkite.runtime import vulkan as vk
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import Resources
from vulkite.runtime.dispatches import Dispatches
from vulkite.runtime.pacing import Stretch

_Submits = Sequence[Sequence[Stretch]]
_LEAST_SECONDS = 1e-7


def by_timestamps(
    dispatches: Dispatches, resources: Resources, submits: _Submits, marks: Sequence[int], runs: int
) -> NDArray[np.float64]:
    device, ticks = resources.device, np.empty((runs, len(marks)), np.uint64)
    pool = resources.create("QueryPool", queryType=vk.QUERY_TIMESTAMP, queryCount=len(marks))
    recorded = dispatches.record(resources, submits, marks, pool)
    for row in ticks:
        for commands in recorded:
            commands.run()
        destination = row.nbytes, vk.ffi.from_buffer(row), row.itemsize
        result = device.lib.vkGetQueryPoolResults(
            device.handle, pool, 0, len(marks), *destination, vk.RESULT_64_BIT_AND_WAIT
        )
        device.check(result, "read timestamps")
    elapsed = np.diff(ticks) & np.uint64(2**device.physical.timestamp_bits - 1)
    return elapsed.astype(np.float64) * device.physical.tick_seconds


def by_host(
    dispatches: Dispatches, resources: Resources, submits: _Submits, marks: Sequence[int], runs: int
) -> NDArray[np.float64]:
    """Submits are cut at the marks, and each is timed, less what an empty one takes."""
    pieces = [
        (marks_passed, list(stretches))
        for submit in submits
        for marks_passed, stretches in groupby(submit, lambda x: bisect_right(marks, x.step))
    ]
    *recorded, empty = dispatches.record(resources, [*(piece for _, piece in pieces), []])
    overhead = min(_seconds(empty) for _ in range(5))
    seconds = np.zeros((runs, len(marks) + 1))
    for row in seconds:
        for (marks_passed, _), commands in zip(pieces, recorded):
            row[marks_passed] += _seconds(commands) - overhead
    return np.maximum(seconds[:, 1:-1], _LEAST_SECONDS)


def _seconds(commands: Commands) -> float:
    start = perf_counter()
    commands.run()
    return perf_counter() - start
