"""Preparing measurements in parallel processes, and taking them one at a time."""

import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import numpy as np


def median_seconds(call, warm=0.2, window=0.1):
    """The median of the calmest of three windows, after keeping the GPU busy for a while."""
    medians = []
    for seconds in warm, window, window, window:
        times, end = [], time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        medians.append(float(np.median(times)))
    return min(medians[1:])


def _work(prepare, job, pipe):
    try:
        measure = prepare(*job)
        pipe.send("ready")
        warm_until = pipe.recv()
        while time.monotonic() < warm_until:
            measure()
        pipe.send(measure())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()[-600:]))
    os._exit(0)  # Some peers crash while shutting down.


def _receive(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return RuntimeError("its process died")


def in_turns(prepare, jobs):
    """For each job, `prepare(*job)()`, or an exception. The second call runs alone."""
    context, pipes, starting, results = multiprocessing.get_context("spawn"), [], [], {}

    processes = {}

    def settle(limit):
        while len(starting) > limit:
            for pipe in wait(starting):
                starting.remove(pipe)
                results[pipe] = _receive(pipe)

    for job in jobs:
        settle(os.cpu_count() - 1)
        ours, theirs = context.Pipe()
        processes[ours] = context.Process(target=_work, args=(prepare, job, theirs))
        processes[ours].start()
        theirs.close()
        pipes.append(ours)
        starting.append(ours)
    settle(0)
    warm_until = time.monotonic() + 1.5  # After idling, a GPU is several times slower at first.
    for pipe in pipes:
        if results[pipe] == "ready":
            pipe.send(warm_until)
            results[pipe] = _receive(pipe)
        processes[pipe].join()  # So that its clean-up does not disturb the next.
    return [results[pipe] for pipe in pipes]
