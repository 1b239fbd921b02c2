"""Holding a model's own indices to their axes.

Kernels clamp an index, so that no read strays. One that might have needed that is also reported.
"""

from collections.abc import Sequence

from vulkite.errors import ModelError
from vulkite.graph import elementwise as ew
from vulkite.graph import views
from vulkite.graph.node import INT64, Node, report, require
from vulkite.graph.ranges import Range, range_of
from vulkite.graph.reductions import reduce
from vulkite.program import IN_RANGE
from vulkite.sizes import Size


def check_index(at: Node, size: Size, from_end: bool = True) -> Node:
    """`at`, which may be negative only if it can count `from_end`."""
    if at.dtype.kind not in "iu":
        raise ModelError(f"its indices are {at.dtype}, not integers")
    if at.size == 0:
        return at
    allowed, found = Range(-size if from_end else 0, size - 1), range_of(at)
    if at.is_constant:
        mistake = f"an index is out of range for an axis of {size}"
        require(allowed.low, "<=", found.low, mistake)
        require(found.high, "<=", allowed.high, mistake)
    elif not found.within(allowed):
        wide = ew.cast(at, INT64)
        outside = (wide < allowed.low) | (wide > allowed.high)
        strays = ew.where(outside, ew.maximum(wide, IN_RANGE + 1), IN_RANGE)
        report(reduce(strays, "max", range(at.rank)), size)
    return at


def check_coordinates(
    coordinates: Sequence[Node], shape: Sequence[Size], from_end: bool = True
) -> list[Node]:
    """For the first axes of `shape`. None is looked up if they broadcast to nothing."""
    if len(coordinates) > len(shape):
        raise ModelError(f"{len(coordinates)} indices are too many for {list(shape)}")
    if all(at.size != 0 for at in coordinates):
        for at, size in zip(coordinates, shape):
            check_index(at, size, from_end)
    return list(coordinates)


def checked_take(x: Node, indices: Node, axis: int, from_end: bool = True) -> Node:
    size = (x.shape or [1])[views.axis_of(x, axis)]
    return views.take(x, check_index(indices, size, from_end), axis)
