"""Copying large arrays on several cores, since one reaches a fraction of memory's bandwidth."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

LARGE_BYTES = 2 << 20  # Below this, waking threads costs more than they save.
_CORES = min(os.cpu_count() or 1, 4)
_pool = ThreadPoolExecutor(_CORES, "vulkite-copy")


def copy_large(destination: NDArray[Any], source: NDArray[Any]) -> NDArray[Any]:
    """`destination` is contiguous, and has the shape of `source` and at least `LARGE_BYTES`."""
    count = min(_CORES, 2 * destination.nbytes // LARGE_BYTES)
    if not source.flags.c_contiguous:
        destination[...] = source
        return destination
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
    return destination
