"""Concat in place: each part is written straight into its place in the whole."""

from collections.abc import Callable
from typing import NamedTuple

from vulkite import sizes
from vulkite.graph import ops
from vulkite.graph.node import DType, Node, make, source
from vulkite.kernels.access.tensors import VECTOR
from vulkite.planner.layout import Axes
from vulkite.sizes import Size


class Home(NamedTuple):
    """A tensor lies in `host`, from `start` along the host's concatenated axis."""

    host: Node
    start: Size


class Concats(NamedTuple):
    homes: dict[Node, Home]
    parts: dict[Node, list[Node]]  # Of each concatenation that needs no step of its own.


def concat_in_place(stored: list[Node], axes: Axes, dtype_of: Callable[[Node], DType]) -> Concats:
    """A part that cannot move into the whole is copied there, and the copy is added to `axes`."""
    concats = Concats({}, {})
    is_stored = set(stored)
    wholes = {node: _parts(node) for node in stored if isinstance(node.op, ops.Concat)}
    # Longest first, so that the growing concatenations of a dense block lie within its last.
    for whole in sorted(wholes, key=lambda node: -len(wholes[node])):
        parts, axis = wholes[whole], ops.Concat.of(whole).axis
        starts = [sum(part.shape[axis] for part in parts[:i]) for i in range(len(parts))]
        if axes[whole] is None or (
            axes[whole] == axis and any(sizes.alignment(s, VECTOR) < VECTOR for s in starts)
        ):
            continue
        if (first := concats.homes.get(parts[0])) and ops.Concat.of(first.host).axis == axis:
            wanted = [Home(first.host, first.start + start) for start in starts]
            if wanted == [concats.homes.get(part) for part in parts]:
                concats.homes[whole], concats.parts[whole] = first, parts
            continue
        staying = [
            i
            for i, part in enumerate(parts)
            if part not in is_stored
            or part in concats.homes
            or isinstance(part.op, ops.Concat)
            or part in parts[:i]
            or (axes[part], dtype_of(part)) != (axes[whole], dtype_of(whole))
        ]
        if len(staying) > 1:
            continue  # Copying each would take more steps than the concatenation does.
        innermost = axes[whole]
        assert innermost is not None
        for i in staying:
            with source(whole.name):
                parts[i] = make(ops.Copy(innermost), [parts[i]], parts[i].shape, whole.dtype)
            axes[parts[i]] = innermost
        concats.homes.update((part, Home(whole, start)) for part, start in zip(parts, starts))
        concats.parts[whole] = parts
    return concats


def _parts(whole: Node) -> list[Node]:
    """The leaves of a tree of pairs, with the pieces of a split put back together."""
    axis = ops.Concat.of(whole).axis
    parts: list[Node] = []
    pending = [*reversed(whole.inputs)]
    while pending:
        part = pending.pop()
        if isinstance(part.op, ops.Concat) and part.op.axis == axis:
            pending += reversed(part.inputs)
            continue
        parts.append(part)
        if isinstance(part.op, ops.Narrow) and (count := _pieces_of(part.inputs[0], parts, axis)):
            parts[-count:] = part.inputs
    return parts


def _pieces_of(x: Node, parts: list[Node], axis: int) -> int:
    """How many of the last `parts` make up `x`, or zero."""
    end = x.shape[axis]
    for count, part in enumerate(reversed(parts), 1):
        is_piece = (
            isinstance(part.op, ops.Narrow)
            and part.inputs == (x,)
            and (part.op.axis, part.op.step) == (axis, 1)
        )
        if not is_piece or ops.Narrow.of(part).start + part.shape[axis] != end:
            break
        if (end := ops.Narrow.of(part).start) == 0:
            return count
    return 0
