"""The type in which constant weights are kept on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite.graph.node import FLOAT16, FLOAT32

_LARGEST_HALF = 65504


def fits_half(data: NDArray[Any]) -> bool:
    return bool(
        float(data.min(initial=0)) >= -_LARGEST_HALF and float(data.max(initial=0)) <= _LARGEST_HALF
    )


def stored_weights(data: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Integers stay as they are. Floats take the step's type, if they fit it."""
    if data.dtype.kind != "f":
        return data
    return np.asarray(data, FLOAT16 if dtype == "fp16" and fits_half(data) else FLOAT32)
