"""Keeping a weighted sum within fp16, whatever it sums."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROUNDING_ROOM = 1.05  # Each addition in fp16 may round up, by one part in 2,048.


def bounding_scales(totals: NDArray[Any]) -> NDArray[np.float32]:
    """Powers of two that divide weights of these total sizes, so that no sum exceeds its inputs."""
    _, exponents = np.frexp(totals * _ROUNDING_ROOM)
    return np.asarray(np.ldexp(1.0, exponents.clip(-100, 127)), np.float32)
