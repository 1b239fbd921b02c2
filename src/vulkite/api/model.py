"""A compiled model, as users call it."""

from __future__ import annotations

import io
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vulkite.api.frames import Frame
from vulkite.api.needs import check_needs
from vulkite.errors import InputError, UsageError
from vulkite.files import replacing
from vulkite.hardware import DeviceInfo
from vulkite.program import Program, file, signature, structure
from vulkite.runtime.device import Device, open_device
from vulkite.runtime.locks import Lock
from vulkite.runtime.recording import Recording
from vulkite.runtime.slots import Lease, Slot, SlotPool


class Timing(NamedTuple):
    """Median GPU seconds. Each step is timed alone, so the steps add up to more than the total."""

    total: float
    steps: list[float]


def load(path: str | os.PathLike[str] | IO[bytes], device: int | str | None = None) -> Model:
    """Open a program from `Model.save`. This needs neither torch nor onnx."""
    source = Path(path).expanduser() if isinstance(path, str | os.PathLike) else path
    with ThreadPoolExecutor(1) as pool:  # The driver starts while the file is read.
        program = pool.submit(file.read, source)
        try:
            opened = open_device(device)
        finally:
            program.result()
    return Model(program.result(), opened)


class Model:
    """Call it with inputs by position or by name. Several threads may call it at once."""

    def __init__(
        self,
        program: Program,
        device: Device | int | str | None = None,
        arrange: Callable[[list[Any]], Any] | None = None,
        now: bool = True,
    ) -> None:
        """Unless `now`, the device is opened by the first call."""
        self.program = program
        self.inputs, self.outputs = program.inputs, program.outputs
        self.steps, self.metadata = program.steps, program.metadata
        self._arrange, self._wanted = arrange or program.arranged, device
        self._pool: SlotPool | None = None
        self._opening, self._closed = Lock(), False
        if now:
            self._open()

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self._arrange(self.run(*args, **named))

    def run(self, /, *args: Any, **named: Any) -> list[Any]:
        """As a call, but the results always come as a list, in the order of `outputs`."""
        arrays, torch = self._arrays(args, named)
        results = self._open().use(lambda slot: self._recording(slot, arrays).run(arrays))
        return _in_library(self.program.checked(results), torch)

    def map(self, frames: Iterable[Any], in_flight: int = 3) -> Iterator[Any]:
        """Results in order, with the next frames being copied in while the GPU works.

        A frame is one input, or a tuple or dict of them. Each one in flight has its own memory.
        """
        pool, leases = self._open(), deque[Lease]()
        running: deque[tuple[Recording, Any]] = deque()

        def oldest() -> Any:
            recording, torch = running.popleft()
            results = recording.finish()
            pool.give_back(leases[0])
            leases.popleft()
            return self._arrange(_in_library(self.program.checked(results), torch))

        try:
            for frame in frames:
                if isinstance(frame, dict):
                    arrays, torch = self._arrays((), frame)
                else:
                    arrays, torch = self._arrays(
                        frame if isinstance(frame, tuple) else (frame,), {}
                    )
                leases.append(Lease())
                recording = self._recording(pool.take(leases[-1]), arrays)
                recording.start(arrays)
                running.append((recording, torch))
                if len(running) >= in_flight:
                    yield oldest()
            while running:
                yield oldest()
        finally:
            for lease in leases:
                pool.give_back(lease)

    def frame(self, /, *args: Any, **named: Any) -> Frame:
        """Input buffers that begin as copies of these arrays, to write later inputs into."""
        arrays, _ = self._arrays(args, named)
        pool, lease = self._open(), Lease()
        try:
            recording = self._recording(pool.take(lease), arrays)
            program, arrange = self.program, self._arrange
            frame = Frame(recording, lease, lambda results: arrange(program.checked(results)))
            for buffer, array in zip(frame.inputs, arrays):
                buffer[...] = array
        except BaseException:
            pool.give_back(lease)
            raise
        return frame

    def time(self, /, *args: Any, **named: Any) -> Timing:
        """Measure the GPU's share of a call with these inputs, by its own clock if it has one."""
        arrays, _ = self._arrays(args, named)
        if not (count := len(self.steps)):
            return Timing(0.0, [])

        def measure(slot: Slot) -> Timing:
            recording = self._recording(slot, arrays)
            recording.run(arrays)
            total = recording.gpu_seconds([0, count], runs=15)
            steps = recording.gpu_seconds(range(count + 1), runs=15)
            return Timing(float(np.median(total)), np.median(steps, axis=0).tolist())

        return self._open().use(measure)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `vulkite.load`. An existing one is replaced only once that is done."""
        with replacing(Path(path).expanduser()) as destination:
            self._write(destination)
            destination.flush()
            os.fsync(destination.fileno())

    @property
    def device(self) -> DeviceInfo:
        return self._open().loaded.device.info

    @property
    def memory(self) -> dict[str, int]:
        """The bytes held on the device now, for "weights", "activation", "input" and "output"."""
        if self._closed or self._pool is None:
            return {}
        held = {"weights": sum(buffer.nbytes for buffer in self._pool.loaded.buffers)}
        for slot in self._pool.slots:
            for role, buffers in slot.buffers.items():
                held[role] = held.get(role, 0) + sum(buffer.nbytes for buffer in buffers)
        return held

    def close(self) -> None:
        """Free the model's GPU memory without waiting for it to be collected."""
        self._closed = True
        if pool := self._opening.call(lambda: self._pool):  # Another thread may be opening it.
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens a device of its own, on its first call."""
        self._write(saved := io.BytesIO())
        return _unpickle, (saved.getvalue(),)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {signature.describe(port)}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"<vulkite.Model ({inputs}) -> ({outputs})>"

    def _write(self, destination: IO[bytes]) -> None:
        nesting = structure.describe(self._arrange, len(self.outputs))
        file.write(replace(self.program, structure=nesting), destination)

    def _open(self) -> SlotPool:
        return self._pool or self._opening.call(self._load)

    def _load(self) -> SlotPool:
        if self._pool is None:
            if self._closed:
                raise UsageError("This model has been closed.")
            wanted = self._wanted
            device = wanted if isinstance(wanted, Device) else open_device(wanted)
            check_needs(self.program, device)
            pool = SlotPool(self.program, device)
            weakref.finalize(self, pool.close)
            self._pool = pool
        return self._pool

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


def _unpickle(saved: bytes) -> Model:
    return Model(file.read(io.BytesIO(saved)), now=False)


def _in_library(results: list[NDArray[Any]], torch: Any) -> list[Any]:
    return [torch.from_numpy(result) for result in results] if torch else results
