"""Slots: what one call in progress has to itself.

Ctrl-C can land between any two instructions, clean-up included, so safety rests on no handler. A
slot changes hands in one assignment, and whoever uses or frees it next first waits for whatever
was left running in it.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import TypeVar

from vulkite.errors import DeviceError, UsageError
from vulkite.program import Program
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.device import Device, Resources, check_process, is_forked
from vulkite.runtime.loaded import LoadedProgram
from vulkite.runtime.locks import Lock
from vulkite.runtime.recording import Recording

_ROLES = ("input", "activation", "output")
_RECENT_SIZES = 32
_Result = TypeVar("_Result")


class Lease:
    """A claim on a slot, which lasts until it is given back or collected."""


def _nobody() -> None:
    return None


class Slot:
    """Buffers for the largest inputs seen so far, and recordings for the most recent sizes."""

    def __init__(self, loaded: LoadedProgram) -> None:
        self.loaded = loaded
        self.memory = {role: Resources(loaded.device) for role in _ROLES}
        self.buffers: dict[str, list[Buffer]] = {role: [] for role in _ROLES}
        self.recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self.holder: Callable[[], Lease | None] = _nobody
        self._resources: dict[Hashable, Resources] = {}  # Of each recording, even half made.
        self._latest: Recording | None = None

    def recording(self, key: Hashable, measure: Callable[[], Mapping[str, int]]) -> Recording:
        """`measure` gives the open dimensions, and is called only for a `key` that is new."""
        if self._latest:
            self._latest.settle()
        if key in self.recordings:
            self.recordings.move_to_end(key)
        else:
            self._record(key, measure())
        self._latest = self.recordings[key]
        return self._latest

    def _record(self, key: Hashable, dimensions: Mapping[str, int]) -> None:
        placements = {role: self.loaded.place(role, dimensions) for role in _ROLES}
        self.loaded.check_limits(dimensions, placements["activation"])
        for role in _ROLES:
            self._reserve(role, placements[role].buffer_sizes)
        if len(self.recordings) == _RECENT_SIZES:
            self.recordings.popitem(last=False)
        self._free_dropped_recordings()
        self._resources[key] = resources = Resources(self.loaded.device)
        self.recordings[key] = Recording(
            self.loaded, resources, dimensions, placements, self.buffers
        )

    def _free_dropped_recordings(self) -> None:
        for key in self._resources.keys() - self.recordings.keys():
            if resources := self._resources.get(key):
                resources.close()
                self._resources.pop(key, None)

    def _reserve(self, role: str, needed: list[int]) -> None:
        held = [buffer.nbytes for buffer in self.buffers[role]]
        wanted = [max(pair) for pair in zip_longest(held, needed, fillvalue=0)]
        if wanted != held:
            self._free(role)
            try:
                self.buffers[role] = [Buffer(self.memory[role], n, role) for n in wanted]
            except DeviceError:
                self.clear()  # Whatever runs next may need the room.
                raise

    def _free(self, role: str) -> None:
        self.recordings.clear()
        self._free_dropped_recordings()
        self.buffers[role] = []
        self.memory[role].close()

    def clear(self) -> None:
        for role in _ROLES:
            self._free(role)


class SlotPool:
    """A loaded program, with as many slots as it has had calls at once."""

    def __init__(self, program: Program, device: Device, keep_pipelines: bool = True) -> None:
        self.resources = Resources(device)
        threads = ThreadPoolExecutor(1 + (os.cpu_count() or 1))
        try:
            self.loaded = LoadedProgram(program, self.resources, threads, keep_pipelines)
            # In case this pool never reaches its owner.
            weakref.finalize(self.loaded, self.resources.close).atexit = False
            threads.shutdown()
        except BaseException:
            threads.shutdown(cancel_futures=True)  # Nothing may be freed while they work.
            self.resources.close()
            raise
        self.slots: tuple[Slot, ...] = ()
        self._closed, self._lock = False, Lock()

    @property
    def idle(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.holder() is None]

    def use(self, work: Callable[[Slot], _Result]) -> _Result:
        """Lend a slot for as long as `work` takes."""
        lease = Lease()
        try:
            result = work(self.take(lease))
            self.give_back(lease)  # Not in a `finally`, which nothing would guard.
        except BaseException:
            self.give_back(lease)
            raise
        return result

    def take(self, lease: Lease) -> Slot:
        check_process()
        if self.loaded.device.lost:
            vk.check(vk.DEVICE_LOST, "run the model")
        return self._lock.call(self._assign, lease)

    def _assign(self, lease: Lease) -> Slot:
        if self._closed:
            raise UsageError("This model has been closed.")
        for slot in self.slots:
            if slot.holder() is None:
                break
        else:
            self.slots += (slot := Slot(self.loaded),)
        slot.holder = weakref.ref(lease)
        return slot

    def give_back(self, lease: Lease) -> None:
        """Harmless if the lease has no slot, or no longer has one."""
        for slot in self.slots:
            if slot.holder() is lease:
                slot.holder = _nobody
        if self._closed:
            self.close()

    def close(self) -> None:
        """Free everything: now, or when the last lease ends."""
        self._closed = True
        if not is_forked():  # A thread that the fork left behind may hold the lock.
            self._lock.call(self._free_what_is_idle)

    def _free_what_is_idle(self) -> None:
        for slot in self.slots:
            if lease := slot.holder():
                weakref.finalize(lease, self.close).atexit = False
            else:
                slot.clear()
                self.slots = tuple(other for other in self.slots if other is not slot)
        if not self.slots:
            self.resources.close()
