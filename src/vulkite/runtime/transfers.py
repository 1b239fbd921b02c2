"""Copying between a caller's arrays and the memory that the GPU sees."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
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

    def write_part(self, array: NDArray[Any], start: int, end: int) -> None:
        """Along the first axis, where there is one view."""
        _copy(self.views[0][start:end], array[start:end])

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


def _copy(destination: NDArray[Any], source: NDArray[Any]) -> None:
    count = min(_CORES, 2 * destination.nbytes // _LARGE_BYTES)
    if count < 2 or not (source.flags.c_contiguous and destination.flags.c_contiguous):
        destination[...] = source
        return
    targets, sources = destination.reshape(-1), source.reshape(-1)
    length = -(-destination.size // count)
    parts = [slice(start, start + length) for start in range(0, destination.size, length)]
    others = []
    try:
        for part in parts[1:]:
            others.append(_pool.submit(np.copyto, targets[part], sources[part]))
        np.copyto(targets[parts[0]], sources[parts[0]])
    finally:
        wait(others)
