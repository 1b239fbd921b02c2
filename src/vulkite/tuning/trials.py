"""Running one step's candidates on made-up data, in a process of their own."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import sizes
from vulkite.planner.steps import Draft
from vulkite.program import Block, Port, Program, Step

WORKER = [sys.executable, "-m", "vulkite.tuning.worker"]
PATIENCE_SECONDS = 30.0
_REPEATS = 6
_AGREEMENT = {1: 2e-2, 2: 4e-3}  # Relative error by item size: sums differ in their order.

Outcome = tuple[float, NDArray[Any]]


def made_up_inputs(draft: Draft) -> dict[Block, Block]:
    """For each block that the step touches, one on the device with random values of its type."""
    rng, blocks = np.random.default_rng(0), {}
    for node, tensor in draft.stored.items():
        block = draft.blocks[node]
        nbytes = sizes.evaluate(block.nbytes, draft.dimensions)
        values = (
            rng.uniform(-1, 1, 4099) if tensor.dtype.kind == "f" else rng.integers(0, 100, 4099)
        )
        data = np.resize(values.astype(tensor.dtype).view(np.uint8), nbytes)
        blocks[block] = Block(block.name, "weights", nbytes, data)
    return blocks


def trial(step: Step, draft: Draft, inputs: dict[Block, Block]) -> Program:
    """The step once into an output, to be checked, and then again and again, to be timed."""
    nbytes, dtype = inputs[step.writes].nbytes, draft.stored[draft.group.root].dtype
    output, scratch = (Block(step.writes.name, role, nbytes) for role in ("output", "activation"))
    step = replace(
        step,
        groups=sizes.evaluate(step.groups, draft.dimensions),
        trip_count=sizes.evaluate(step.trip_count, draft.dimensions),
        parameters=tuple(sizes.evaluate(size, draft.dimensions) for size in step.parameters),
    )

    def writing(target: Block) -> Step:
        bindings = [inputs.get(block, block) for block in step.bindings]
        bindings[step.written] = target
        return replace(step, bindings=tuple(bindings))

    port = Port("result", dtype, (nbytes // dtype.itemsize,), (output,))
    return Program((), (port,), (writing(output), *[writing(scratch)] * (1 + _REPEATS)), (), {}, {})


def agree(result: NDArray[Any], expected: NDArray[Any]) -> bool:
    ours, theirs = (
        np.nan_to_num(x.astype(np.float64), nan=1e9, posinf=2e9, neginf=-2e9)
        for x in (result, expected)
    )
    allowed = _AGREEMENT.get(expected.itemsize, 4e-3 if expected.dtype.kind == "f" else 0)
    return bool(np.linalg.norm(ours - theirs) <= allowed * np.linalg.norm(theirs))


class Runner:
    def __init__(self, device_index: int) -> None:
        self.device_index = device_index
        self.process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  A pipe would fill up.

    def run(self, programs: Sequence[Program]) -> list[Outcome | str]:
        """Seconds and the result for each, or how it ended or stalled the worker.

        The others are compared with the first, so they are left out if that fails.
        """
        answers = self._ask(programs, together=True)
        found: list[Outcome | str] = [x for x in answers if not isinstance(x, str)]
        while len(found) < len(programs) and not (found and isinstance(found[0], str)):
            # One at a time, so that the culprit is known.
            found += self._ask(programs[len(found) :], together=False)
        return found

    def _ask(self, programs: Sequence[Program], together: bool) -> Iterator[Outcome | str]:
        process = self.process = self.process or subprocess.Popen(
            WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        assert process.stdin and process.stdout
        stalled, logged = threading.Event(), self._log.seek(0, os.SEEK_END)

        def give_up() -> None:
            stalled.set()
            process.kill()

        try:
            pickle.dump((self.device_index, programs, together), process.stdin)
            process.stdin.flush()
            for _ in programs:
                watchdog = threading.Timer(PATIENCE_SECONDS, give_up)
                watchdog.start()
                try:
                    yield pickle.load(process.stdout)
                finally:
                    watchdog.cancel()
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)  # Its pipes may close before it has printed why.
            self._stop()
            self._log.seek(logged)
            last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            ending = f"ended with status {process.returncode}"
            if stalled.is_set():
                ending = f"gave no answer in {PATIENCE_SECONDS:g} seconds"
            yield ": ".join([f"The worker {ending}", *last_line])

    def _stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def close(self) -> None:
        self._stop()
        self._log.close()
