"""Input buffers that a caller writes into directly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite.errors import UsageError
from vulkite.runtime.device import check_process
from vulkite.runtime.recording import Recording
from vulkite.runtime.slots import Lease


class Frame:
    """Write into the arrays in `inputs`, and then call it. Reading them back may be slow.

    Its memory is held for as long as it, or any of those arrays, is in use.
    """

    def __init__(
        self, recording: Recording, lease: Lease, arrange: Callable[[list[Any]], Any]
    ) -> None:
        self._recording, self._arrange, self._lease = recording, arrange, lease
        if any(len(mapped.views) > 1 for mapped in recording.inputs):
            raise UsageError("An input is too large for one buffer, so call the model instead.")
        self.inputs = [np.asarray(_Leased(x.views[0], lease)) for x in recording.inputs]

    def __call__(self) -> Any:
        check_process()
        return self._arrange(self._recording.run([]))


class _Leased:
    """NumPy keeps the object that it takes an array's memory from, and so this keeps the lease."""

    def __init__(self, view: NDArray[Any], lease: Lease) -> None:
        self.lease, self.__array_interface__ = lease, view.__array_interface__
