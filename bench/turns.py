"""Preparing measurements in parallel processes, and taking them one at a time."""

import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import numpy as np


def median_seconds(call, warm=0.15, budget=0.25):
    """An idle GPU is several times slower, so it is kept busy first."""
    times = []
    for seconds in warm, budget:
        times, end = [], time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return float(np.median(times))


def _work(prepare, job, pipe):
    try:
        measure = prepare(*job)
        pipe.send("ready")
        pipe.recv()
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

    def settle(limit):
        while len(starting) > limit:
            for pipe in wait(starting):
                starting.remove(pipe)
                results[pipe] = _receive(pipe)

    for job in jobs:
        settle(os.cpu_count() - 1)
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(prepare, job, theirs)).start()
        theirs.close()
        pipes.append(ours)
        starting.append(ours)
    settle(0)
    for pipe in pipes:
        if results[pipe] == "ready":
            pipe.send("go")
            results[pipe] = _receive(pipe)
            _receive(pipe)  # Its exit, so that its clean-up does not disturb the next.
    return [results[pipe] for pipe in pipes]
