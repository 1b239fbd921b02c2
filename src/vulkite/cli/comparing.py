"""How far a result is from the expected one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LARGEST_HALF = float(np.finfo(np.float16).max)


def magnitude(x: NDArray[Any]) -> float:
    """Of its largest finite value."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(invalid="ignore"):
        distance = np.linalg.norm(np.where(same, 0, ours - theirs))
    error = distance / max(float(np.linalg.norm(theirs[np.isfinite(theirs)])), 1e-30)
    return float("inf") if np.isnan(error) else float(error)
