"""What a generator gives: a model, some calls, and what each should do."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

FP32_TOLERANCE, FP16_TOLERANCE = 2e-5, 1e-2
# A graph that magnifies the reference's own rounding beyond this share of the tolerance is dropped.
HEADROOM = 0.25
_HUGE = 1e8
_BAD_INDEX = re.compile(r"(?is)ind(ex|ice).*out of|out of range value|invalid indice")


class Expect(Enum):
    """For a call on which the reference gives no values to go by."""

    INDEX_ERROR = "an InputError, as an index is out of range"
    NO_CRASH = "an answer or an InputError, as the reference cannot take these sizes"
    AS_WITHOUT_PASSES = "what the graph gives with its passes off"

    @classmethod
    def after(cls, error):
        return cls.INDEX_ERROR if _BAD_INDEX.search(str(error)) else cls.NO_CRASH


class Call(NamedTuple):
    inputs: list[np.ndarray]
    expected: list[np.ndarray] | Expect

    def __str__(self):
        a, b, picks = self.inputs
        planted = "".join(f" holding {value}" for value in a[~np.isfinite(a)])
        return f"{a.shape}{planted}, {b.shape} and {picks.tolist()}"


@dataclass
class Case:
    source: Any
    calls: list[Call]
    listing: Callable[[], str]
    suits_fp16: bool
    exact: bool = False
    examples: tuple = ()
    shapes: dict = field(default_factory=dict)
    may_refuse: Callable[[Call], bool] = lambda call: False

    @property
    def is_open(self):
        return len({call.inputs[0].shape for call in self.calls}) > 1

    def tolerance(self, half):
        return 0 if self.exact else FP16_TOLERANCE if half else FP32_TOLERANCE


def difference(results, expected, tolerance):
    """How `results` are wrong, or nothing."""
    for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if found := _difference(np.float64(ours), np.float64(theirs), tolerance):
            return f"output {number} {found}"
    return ""


def _difference(ours, theirs, tolerance):
    if ours.shape != theirs.shape:
        return f"is {ours.shape}, not {theirs.shape}"
    for name, test in {"NaN": np.isnan, "inf": np.isposinf, "-inf": np.isneginf}.items():
        if (test(ours) != test(theirs)).any():
            return f"has {test(ours).sum()} {name} where {test(theirs).sum()} of {ours.size} belong"
    # Huge values are judged apart, since they would hide any error in the others.
    for chosen in np.abs(theirs) < _HUGE, np.isfinite(theirs) & (np.abs(theirs) >= _HUGE):
        # Values are near 1, so a result that cancels to nothing is judged on that scale.
        scale = max(np.linalg.norm(theirs[chosen]), 0.3 * chosen.sum() ** 0.5)
        if (error := np.linalg.norm(ours[chosen] - theirs[chosen])) > tolerance * scale:
            return f"is off by {error / scale:.3g}, beyond {tolerance}"
    return ""
