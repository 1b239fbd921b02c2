"""The process that runs candidates, so that one which hangs or crashes the driver ends only it.

It reads pickled `(device, programs, together)` from its parent, and answers for each in turn. An
error ends it, and the parent reads the cause from its standard error.
"""

import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from vulkite.program import Program
from vulkite.runtime.device import open_device
from vulkite.runtime.slots import Slot, SlotPool

_WARM_SECONDS = 0.3  # An idle GPU is several times slower.


def measure(slot: Slot, warm: float) -> tuple[float, Any]:
    """The first step writes the program's output. The others repeat it, and are timed."""
    recording = slot.recording((), dict)
    recording.clear_outputs()  # A step may write only a part of its block.
    end, [result] = time.monotonic() + warm, recording.run([])
    while time.monotonic() < end:
        recording.run([])
    count = len(recording.dispatches.steps)
    return float(np.median(recording.gpu_seconds([2, count], runs=3))) / (count - 2), result


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Drivers print too.
    last_busy = 0.0
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        index, programs, together = pickle.load(requests)
        device = open_device(index)

        def load(program: Program, device: Any = device) -> SlotPool:
            return SlotPool(program, device, keep_pipelines=False)

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            pools = list(threads.map(load, programs)) if together else map(load, programs)
        for pool in pools:
            with closing(pool):
                warm = min((time.monotonic() - last_busy) / 10, _WARM_SECONDS)
                pickle.dump(pool.use(partial(measure, warm=warm)), answers)
                answers.flush()
            last_busy = time.monotonic()


if __name__ == "__main__":
    serve()
