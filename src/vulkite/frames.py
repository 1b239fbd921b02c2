"""Input buffers that a caller writes into directly."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite.errors import UsageError
from vulkite.runtime.device import check_process
from vulkite.runtime.recording import Recording


class Frame:
    """Write into the arrays in `inputs`, and then call it. Reading them back may be slow.

    Its memory is held for as long as it, or any of those arrays, is in use.
    """

    def __init__(
        self, recording: Recording, release: Callable[[], None], arrange: Callable[[list[Any]], Any]
    ) -> None:
        self._recording, self._arrange, self._lease = recording, arrange, _Lease()
        weakref.finalize(self._lease, release)
        if any(len(mapped.views) > 1 for mapped in recording.inputs):
            raise UsageError("An input is too large for one buffer, so call the model instead.")
        self.inputs = [np.asarray(_Lease(x.views[0], self._lease)) for x in recording.inputs]

    def __call__(self) -> Any:
        check_process()
        return self._arrange(self._recording.run([]))


class _Lease:
    """NumPy keeps the object that it takes an array's memory from, and so this keeps its owner."""

    def __init__(self, view: NDArray[Any] | None = None, owner: object = None) -> None:
        self.owner = owner
        if view is not None:
            self.__array_interface__ = view.__array_interface__
