"""Running a program at one input size, from commands that are recorded once."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import sizes
from vulkite.program import Port
from vulkite.program.placement import Placement
from vulkite.runtime import clocks, transfers
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import Resources
from vulkite.runtime.dispatches import Dispatches
from vulkite.runtime.loaded import LoadedProgram
from vulkite.runtime.pacing import Pacing
from vulkite.runtime.transfers import Mapped


class Recording:
    """`placements` and `buffers` are by role, and hold all but the weights."""

    def __init__(
        self,
        loaded: LoadedProgram,
        resources: Resources,
        dimensions: Mapping[str, int],
        placements: Mapping[str, Placement],
        buffers: Mapping[str, list[Buffer]],
    ) -> None:
        def mapped(port: Port) -> Mapped:
            views = []
            for block, shape in port.parts():
                spot = placements[block.role].ranges[block]
                lengths = [sizes.evaluate(size, dimensions) for size in shape]
                memory = buffers[block.role][spot.buffer].bytes
                views.append(np.ndarray(lengths, port.dtype, memory.data, spot.offset))
            return Mapped(views, port.axis)

        self.device = device = loaded.device
        self.inputs = [*map(mapped, loaded.program.inputs)]
        self.outputs = [*map(mapped, loaded.program.results)]
        ports = loaded.program.inputs
        self._split = next((number for number, port in enumerate(ports) if port.microbatches), 0)
        self._microbatches = [microbatch for port in ports for microbatch in port.microbatches]
        self._not_coherent = [buffer for buffer in buffers["output"] if not buffer.coherent]
        self.dispatches = Dispatches(loaded, resources, dimensions, placements, buffers)
        self._command_resources, self._timing_resources = Resources(device), Resources(device)
        self._under_way = False  # Whether the device, or a copying thread, may be at work.
        resources.defer(self._command_resources.close)
        resources.defer(self.settle)
        self._pacing = Pacing(self.dispatches.groups, self.dispatches.work(), device.info.kind)
        self._submits = self._record()

    def run(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        try:
            self.start(arrays)
            return self.finish()
        except BaseException:
            self.settle()
            raise

    def start(self, arrays: Sequence[NDArray[Any]]) -> None:
        """With no arrays, the inputs are those already in place."""
        if self._under_way:
            self.settle()
        self._under_way = True
        self._submits = self._submits or self._record()
        if self._ends:
            self._start_in_microbatches(arrays)
            return
        for mapped, array in zip(self.inputs, arrays):
            mapped.write(array)
        self._submits[0].submit()

    def _start_in_microbatches(self, arrays: Sequence[NDArray[Any]]) -> None:
        if not arrays:
            for commands in self._submits:
                commands.submit()
            return
        for number, (mapped, array) in enumerate(zip(self.inputs, arrays)):
            if number != self._split:
                mapped.write(array)
        mapped, array = self.inputs[self._split], arrays[self._split]
        mapped.write_in_microbatches(
            array, self._ends, lambda microbatch: self._submits[microbatch].submit()
        )

    def finish(self) -> list[NDArray[Any]]:
        if self._ends:
            seconds = [sum(map(Commands.wait, self._submits))]
        else:
            first, *others = self._submits
            seconds = [first.wait(), *map(Commands.run, others)]
        if self._pacing.correct(seconds):
            self._submits = []
        for buffer in self._not_coherent:
            buffer.invalidate()
        results = [mapped.read() for mapped in self.outputs]
        self._under_way = False
        return results

    def settle(self) -> None:
        """If a run was abandoned, wait until nothing is using its memory."""
        if self._under_way:
            transfers.settle()
            for commands in self._submits:
                commands.settle()
            self._timing_resources.close()
            self._under_way = False

    def gpu_seconds(self, marks: Sequence[int], runs: int) -> NDArray[np.float64]:
        """Run again on the last inputs. For each run, the time between successive `marks`.

        Mark `i` lies before step `i`. Steps on either side of a mark do not overlap.
        """
        self.settle()
        self._under_way = True
        clock = clocks.by_timestamps if self.device.physical.timestamp_bits else clocks.by_host
        seconds = clock(self.dispatches, self._timing_resources, self._pacing.submits, marks, runs)
        self.settle()
        return seconds

    def clear_outputs(self) -> None:
        for view in (view for mapped in self.outputs for view in mapped.views):
            view[...] = 0
        for buffer in self._not_coherent:
            buffer.flush()

    def _record(self) -> list[Commands]:
        self._command_resources.close()
        submits, self._ends = self._pacing.submits, list[int]()
        # A run that is too long for one submit has little to gain from an early start.
        if len(submits) == 1 and self._microbatches:
            firsts = [step for step, _ in self._microbatches[1:]]
            self._ends = [end for _, end in self._microbatches]
            bounds = itertools.pairwise([0, *firsts, len(self.dispatches.steps)])
            submits = [[x for x in submits[0] if low <= x.step < high] for low, high in bounds]
        return self.dispatches.record(self._command_resources, submits)
