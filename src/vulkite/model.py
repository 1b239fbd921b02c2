"""A compiled model, as users call it."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vulkite.errors import InputError
from vulkite.program import Program, signature
from vulkite.runtime.device import Device, check_process
from vulkite.runtime.recording import Recording
from vulkite.runtime.slots import Slot, SlotPool


class Timing(NamedTuple):
    """Median GPU seconds. Each step is timed alone, so the steps add up to more than the total."""

    total: float
    steps: list[float]


class Model:
    """Call it with inputs by position or by name. Several threads may call it at once."""

    def __init__(
        self,
        program: Program,
        device: Device,
        structure: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self.program, self.device = program, device.info
        self.inputs, self.outputs = program.inputs, program.outputs
        self.steps, self.metadata = program.steps, program.metadata
        self._structure = structure or _bare_or_tuple
        self._pool = SlotPool(program, device)
        self._finalizer = weakref.finalize(self, self._pool.close)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self._structure(self.run(*args, **named))

    def run(self, /, *args: Any, **named: Any) -> list[Any]:
        """As a call, but the results always come as a list, in the order of `outputs`."""
        arrays, torch = self._arrays(args, named)
        slot = self._pool.take()
        try:
            results = self._recording(slot, arrays).run(arrays)
        finally:
            self._pool.give_back(slot)
        return _in_library(results, torch)

    def map(self, frames: Iterable[Any], in_flight: int = 3) -> Iterator[Any]:
        """Results in order, with the next frames being copied in while the GPU works.

        A frame is one input, or a tuple or dict of them. Each one in flight has its own memory.
        """
        running: deque[tuple[Slot, Recording, Any]] = deque()

        def oldest() -> Any:
            slot, recording, torch = running[0]
            results = recording.finish()
            running.popleft()
            self._pool.give_back(slot)
            return self._structure(_in_library(results, torch))

        try:
            for frame in frames:
                args, named = (
                    ((), frame)
                    if isinstance(frame, dict)
                    else (frame if isinstance(frame, tuple) else (frame,), {})
                )
                arrays, torch = self._arrays(args, named)
                slot = self._pool.take()
                try:
                    running.append((slot, self._recording(slot, arrays), torch))
                except BaseException:
                    self._pool.give_back(slot)
                    raise
                running[-1][1].start(arrays)
                if len(running) >= in_flight:
                    yield oldest()
            while running:
                yield oldest()
        finally:
            for slot, recording, _ in running:
                recording.commands.settle()
                self._pool.give_back(slot)

    def frame(self, /, *args: Any, **named: Any) -> Frame:
        """Input buffers like these arrays and filled from them, to write later inputs into."""
        arrays, _ = self._arrays(args, named)
        return Frame(self, arrays)

    def time(self, /, *args: Any, **named: Any) -> Timing:
        """Measure the GPU's share of a call with these inputs, by its own clock."""
        arrays, _ = self._arrays(args, named)
        slot = self._pool.take()
        try:
            recording = self._recording(slot, arrays)
            recording.run(arrays)
            count = len(self.steps)
            if not count:
                return Timing(0.0, [])
            total = recording.gpu_seconds([0, count], runs=15)
            steps = recording.gpu_seconds(range(count + 1), runs=15)
        finally:
            self._pool.give_back(slot)
        return Timing(float(np.median(total)), np.median(steps, axis=0).tolist())

    @property
    def memory(self) -> dict[str, int]:
        """The bytes held on the device now, for "weights", "activation", "input" and "output"."""
        held = {"weights": sum(buffer.nbytes for buffer in self._pool.loaded.buffers)}
        for slot in list(self._pool.idle):
            for role, buffers in slot.buffers.items():
                held[role] = held.get(role, 0) + sum(buffer.nbytes for buffer in buffers)
        return held if self._finalizer.alive else {}

    def close(self) -> None:
        """Free the model's GPU memory without waiting for it to be collected."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {signature.describe(port)}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"<vulkite.Model ({inputs}) -> ({outputs}) on {self.device.name}>"

    def _arrays(self, args: Sequence[Any], named: dict[str, Any]) -> tuple[list[NDArray[Any]], Any]:
        """The inputs in order, and the torch module if any of them was a tensor."""
        if named or len(args) != len(self.inputs):
            args = signature.in_order(self.inputs, args, named)
        arrays, torch = [], None
        for port, value in zip(self.inputs, args):
            if not isinstance(value, np.ndarray):
                try:
                    if "torch" in sys.modules and sys.modules["torch"].is_tensor(value):
                        torch, value = sys.modules["torch"], value.numpy(force=True)
                    value = np.asarray(value)
                except (TypeError, ValueError) as error:
                    expected = signature.describe(port)
                    raise InputError(f"Input {port.name!r} must be {expected}: {error}") from error
            arrays.append(value)
        return arrays, torch

    def _recording(self, slot: Slot, arrays: list[NDArray[Any]]) -> Recording:
        key = tuple([(array.shape, array.dtype) for array in arrays])
        return slot.recording(key, lambda: signature.dimensions_of(self.program, arrays))


class Frame:
    """Write into the arrays in `inputs`, which the GPU reads directly, and then call it.

    Its memory is held for as long as it, or any of those arrays, is in use.
    """

    def __init__(self, model: Model, arrays: list[NDArray[Any]]) -> None:
        self._model, self._lease = model, _Lease()
        slot = model._pool.take()
        weakref.finalize(self._lease, model._pool.give_back, slot)
        self._recording = model._recording(slot, arrays)
        self.inputs = [np.asarray(_Lease(view, self._lease)) for view in self._recording.inputs]
        for buffer, array in zip(self.inputs, arrays):
            buffer[...] = array

    def __call__(self) -> Any:
        check_process()
        return self._model._structure(self._recording.run([]))


class _Lease:
    """NumPy keeps the object that it takes an array's memory from, and so this keeps its owner."""

    def __init__(self, view: NDArray[Any] | None = None, owner: object = None) -> None:
        self.owner = owner
        if view is not None:
            self.__array_interface__ = view.__array_interface__


def _in_library(results: list[NDArray[Any]], torch: Any) -> list[Any]:
    return [torch.from_numpy(result) for result in results] if torch else results


def _bare_or_tuple(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
