"""Nearest-neighbour resizing, for importers that follow their framework's fp32 arithmetic.

Many samples fall exactly on a pixel's edge, so the last bit of that arithmetic picks the pixel.
"""

import math

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.node import BOOL, FLOAT32, INT32, Node, constant, in_order, is_numeric, make
from vulkite.graph.resize import as_float, require_source
from vulkite.sizes import Size


def quotient(a: Node, b: Node) -> Node:
    """`a / b` as a CPU rounds it."""
    if is_numeric(b) and math.frexp(b.data.item())[0] == 0.5:
        return a * (1 / b)
    return ew.apply("nearest_quotient", a, b)


def ratio(a: Size, b: Size) -> Node:
    """The same for two sizes. It is a constant where one is a fixed multiple of the other."""
    example = sizes.evaluate(a), sizes.evaluate(b)
    if all(example) and a * example[1] == b * example[0]:
        a, b = example
    return quotient(as_float(a), as_float(b))


def at_most(a: Size, b: Size) -> Node:
    """`a <= b`, as a truth value."""
    return ew.cast(constant(sizes.one_if_negative(a - b - 1), INT32), BOOL)


def same(a: Size, b: Size) -> Node:
    return at_most(sizes.distance(a, b), 0)


def places(length: Size) -> Node:
    return ew.cast(views.iota(length), FLOAT32)


def pick(x: Node, axis: int, pixels: Node) -> Node:
    """The elements at `pixels`, which are whole floats, kept within the axis."""
    require_source(x.shape[axis], pixels.size)
    at = ew.clamp(ew.cast(pixels, INT32), 0, x.shape[axis] - 1)
    if any(isinstance(node.op, ops.NearestQuotient) for node in in_order([at])):
        at = make(ops.Copy(0), [at], at.shape, at.dtype)  # Too much work for every reader.
    return views.take(x, at, axis)
