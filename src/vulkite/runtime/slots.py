"""Slots: what one call in progress has to itself."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from itertools import zip_longest

from vulkite.errors import DeviceError, UsageError
from vulkite.program import Program
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.device import Device, Resources, check_process
from vulkite.runtime.loaded import LoadedProgram
from vulkite.runtime.recording import Recording

_ROLES = ("input", "activation", "output")
_RECENT_SIZES = 32


class Slot:
    """Buffers for the largest inputs seen so far, and recordings for the most recent sizes."""

    def __init__(self, loaded: LoadedProgram) -> None:
        self.loaded = loaded
        self.memory = {role: Resources(loaded.device) for role in _ROLES}
        self.buffers: dict[str, list[Buffer]] = {role: [] for role in _ROLES}
        self.recordings: OrderedDict[Hashable, Recording] = OrderedDict()

    def recording(self, key: Hashable, measure: Callable[[], Mapping[str, int]]) -> Recording:
        """`measure` gives the open dimensions, and is called only for a `key` that is new."""
        if key in self.recordings:
            self.recordings.move_to_end(key)
            return self.recordings[key]
        dimensions = measure()
        placements = {role: self.loaded.place(role, dimensions) for role in _ROLES}
        self.loaded.check_limits(dimensions, placements["activation"])
        for role in _ROLES:
            self._reserve(role, placements[role].buffer_sizes)
        if len(self.recordings) == _RECENT_SIZES:
            self.recordings.popitem(last=False)[1].resources.close()
        self.recordings[key] = Recording(self.loaded, dimensions, placements, self.buffers)
        return self.recordings[key]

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
        while self.recordings:
            self.recordings.popitem()[1].resources.close()
        self.buffers[role] = []
        self.memory[role].close()

    def clear(self) -> None:
        for role in _ROLES:
            self._free(role)


class SlotPool:
    """A loaded program, with as many slots as it has had calls at once."""

    def __init__(self, program: Program, device: Device, keep_pipelines: bool = True) -> None:
        self.resources = Resources(device)
        try:
            self.loaded = LoadedProgram(program, self.resources, keep_pipelines)
        except BaseException:
            self.resources.close()
            raise
        self.idle: list[Slot] = []
        self._busy, self._closed = 0, False
        self._lock = threading.RLock()  # The collector may give a frame's slot back at any moment.

    def take(self) -> Slot:
        check_process()
        if self.loaded.device.lost:
            vk.check(vk.DEVICE_LOST, "run the model")
        with self._lock:
            if self._closed:
                raise UsageError("This model has been closed.")
            self._busy += 1
            return self.idle.pop() if self.idle else Slot(self.loaded)

    def give_back(self, slot: Slot) -> None:
        with self._lock:
            self._busy -= 1
            self.idle.append(slot)
        if self._closed:
            self.close()

    def close(self) -> None:
        """Free everything: now, or when the last call in progress returns."""
        with self._lock:
            self._closed = True
            if not self._busy:
                while self.idle:
                    self.idle.pop().clear()
                self.resources.close()
