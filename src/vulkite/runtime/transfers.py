"""Copying between a caller's arrays and the memory that the GPU sees."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

# One core reaches a fraction of memory's bandwidth. Below this, waking more costs more than that.
_LARGE_BYTES = 2 << 20
_CORES = min(os.cpu_count() or 1, 4)
_pool = ThreadPoolExecutor(_CORES, "vulkite-copy")


class Mapped:
    """An input or an output, as `views` that make up the whole when joined along `axis`."""

    def __init__(self, views: list[NDArray[Any]], axis: int) -> None:
        self.views, self._axis = views, axis
        self._small = len(views) == 1 and views[0].nbytes < _LARGE_BYTES

    def write(self, array: NDArray[Any]) -> None:
        if self._small:
            self.views[0][...] = array
            return
        for view, part in zip(self.views, self._parts(array)):
            _copy(view, part)

    def write_in_stages(
        self, array: NDArray[Any], stages: Sequence[tuple[int, Callable[[], None]]]
    ) -> None:
        """Each stage is an end along the first axis, and what to do once that much is written."""
        copies: list[list[Future[None]]] = []
        try:
            for start, end in itertools.pairwise([0, *(end for end, _ in stages)]):
                copies.append([])
                for piece in _pieces(self.views[0][start:end], array[start:end]):
                    copies[-1].append(_pool.submit(np.copyto, *piece))
            for some, (_, then) in zip(copies, stages):
                for copy in some:
                    copy.result()
                then()
        finally:
            wait(itertools.chain(*copies))

    def read(self) -> NDArray[Any]:
        if self._small:
            return self.views[0].copy()
        shape = list(self.views[0].shape)
        shape[self._axis] = sum(view.shape[self._axis] for view in self.views)
        array = np.empty(shape, self.views[0].dtype)
        for view, part in zip(self.views, self._parts(array)):
            _copy(part, view)
        return array

    def _parts(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        ends = np.cumsum([view.shape[self._axis] for view in self.views])
        return np.split(array, ends[:-1], self._axis)


def _pieces(
    destination: NDArray[Any], source: NDArray[Any]
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """One copy as several, for as many cores as are worth waking."""
    count = min(_CORES, 2 * destination.nbytes // _LARGE_BYTES)
    if count < 2 or not (source.flags.c_contiguous and destination.flags.c_contiguous):
        return [(destination, source)]
    targets, sources, length = destination.reshape(-1), source.reshape(-1), -(-source.size // count)
    return [
        (targets[at : at + length], sources[at : at + length])
        for at in range(0, source.size, length)
    ]


def _copy(destination: NDArray[Any], source: NDArray[Any]) -> None:
    own, *rest = _pieces(destination, source)
    others = []
    try:
        for piece in rest:
            others.append(_pool.submit(np.copyto, *piece))
        np.copyto(*own)
    finally:
        wait(others)
