"""Copying between a caller's arrays and the memory that the GPU sees."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

# One core reaches a fraction of memory's bandwidth. Below this, waking more costs more than that.
_LARGE_BYTES = 2 << 20
_CORES = min(os.cpu_count() or 1, 4)
_pool = ThreadPoolExecutor(_CORES, "vulkite-copy")
_Copy = tuple[NDArray[Any], NDArray[Any]]  # A destination and a source.


class Mapped:
    """An input or an output, as `views` that make up the whole when joined along `axis`."""

    def __init__(self, views: list[NDArray[Any]], axis: int) -> None:
        self.views, self._axis = views, axis
        self._small = len(views) == 1 and views[0].nbytes < _LARGE_BYTES

    def write(self, array: NDArray[Any]) -> None:
        if self._small:
            self.views[0][...] = array
        else:
            _copy([*zip(self.views, self._parts(array))])

    def write_in_stages(
        self, array: NDArray[Any], ends: Sequence[int], then: Callable[[int], None]
    ) -> None:
        """Call `then(i)` once the first axis is written as far as `ends[i]`. There is one view."""
        _copy([(self.views[0][a:b], array[a:b]) for a, b in pairwise([0, *ends])], then)

    def read(self) -> NDArray[Any]:
        if self._small:
            return self.views[0].copy()
        shape = list(self.views[0].shape)
        shape[self._axis] = sum(view.shape[self._axis] for view in self.views)
        array = np.empty(shape, self.views[0].dtype)
        _copy([*zip(self._parts(array), self.views)])
        return array

    def _parts(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        ends = np.cumsum([view.shape[self._axis] for view in self.views])
        return np.split(array, ends[:-1], self._axis)


def _copy(copies: list[_Copy], then: Callable[[int], None] = lambda number: None) -> None:
    """Each core takes a share of each copy in turn, so that it has to be woken only once."""
    count = min(_CORES, 2 * copies[0][0].nbytes // _LARGE_BYTES)
    if count < 2 or not all(x.flags.c_contiguous for pair in copies for x in pair):
        count = 1
    else:
        copies = [(destination.reshape(-1), source.reshape(-1)) for destination, source in copies]

    def take_share(core: int, report: Callable[[int], object]) -> None:
        for number, (destination, source) in enumerate(copies):
            length = -(-source.size // count)
            share = slice(core * length, (core + 1) * length) if count > 1 else ...
            destination[share] = source[share]
            report(number)

    def once_all_have(number: int) -> None:
        for task, reports in zip(tasks, queues):
            if isinstance(reports.get(), Future):  # It has ended early.
                task.result()
        then(number)

    tasks, queues = list[Future[None]](), [SimpleQueue[object]() for _ in range(1, count)]
    try:
        for core, reports in enumerate(queues, 1):
            tasks.append(_pool.submit(take_share, core, reports.put))
            tasks[-1].add_done_callback(reports.put)
        take_share(0, once_all_have)
    finally:
        wait(tasks)
