"""Copying between a caller's arrays and the memory that the GPU sees."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

# One core reaches a fraction of memory's bandwidth. Below this, waking more costs more than that.
_LARGE_BYTES = 2 << 20
_CORES = min(os.cpu_count() or 1, 4)
_Copy = tuple[NDArray[Any], NDArray[Any]]  # A destination and a source.
_Report = Callable[[Exception | None], object]
_Task = Callable[[_Report], object]
# Each copying thread's tasks. An executor's locks are Python code, which Ctrl-C can leave held.
_queues: list[SimpleQueue[tuple[_Task, _Report]]] = []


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

    def write_in_microbatches(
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

    def take_share(core: int, report: _Report) -> None:
        for destination, source in copies:
            length = -(-source.size // count)
            share = slice(core * length, (core + 1) * length) if count > 1 else ...
            destination[share] = source[share]
            report(None)

    def once_all_have(_: object) -> None:
        for reports in others:
            if error := reports.get():
                raise error
        then(next(numbers))

    numbers = iter(range(len(copies)))
    others = [_hand_over(core - 1, partial(take_share, core)) for core in range(1, count)]
    take_share(0, once_all_have)


def settle() -> None:
    """Wait for the shares of any copy that was abandoned."""
    for thread in range(len(_queues)):
        _hand_over(thread, lambda report: report(None)).get()


def _hand_over(thread: int, task: _Task) -> SimpleQueue[Exception | None]:
    """Returns where the task's reports will arrive, and its error if it has one."""
    while len(_queues) <= thread:
        tasks = SimpleQueue[tuple[_Task, _Report]]()
        threading.Thread(target=_serve, args=[tasks], name="vulkite-copy", daemon=True).start()
        _queues.append(tasks)
    reports = SimpleQueue[Exception | None]()
    _queues[thread].put((task, reports.put))
    return reports


def _serve(tasks: SimpleQueue[tuple[_Task, _Report]]) -> None:
    while True:
        task, report = tasks.get()
        try:
            task(report)
        except Exception as error:
            report(error)
        del task  # It holds the caller's arrays.
