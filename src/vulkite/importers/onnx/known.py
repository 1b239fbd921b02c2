"""Reading the inputs that must be known when compiling."""

from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import ops, views
from vulkite.graph.elementwise import apply
from vulkite.graph.node import INT64, Node, constant, in_order, is_numeric
from vulkite.sizes import Size


class NotKnownError(UnsupportedError):
    """A value that decides a shape depends on the data of these model inputs."""

    def __init__(self, node: Node) -> None:
        self.inputs = [
            source.name for source in in_order([node]) if isinstance(source.op, ops.Input)
        ]
        cause = f"the data in {', '.join(self.inputs)}" if self.inputs else "an open dimension"
        super().__init__(f"{node.name} decides a shape, so it cannot depend on {cause}")


def known(value: Node | list[Any]) -> list[Any]:
    """The items of an attribute or a constant input. They may depend on open dimensions."""
    if not isinstance(value, Node):
        return list(value)
    return list((value if value.is_constant else _worked_out(value)).data.reshape(-1).tolist())


def _worked_out(value: Node) -> Node:
    """Exporters work sizes out in floats too. Follow that with exact fractions."""
    fractions: dict[Node, tuple[Node, Node]] = {}
    for node in in_order([value]):
        parts = [fractions[x] for x in node.inputs]
        if node.is_constant:
            ratios = [
                (x, 1) if not isinstance(x, float) else _ratio(x, value)
                for x in node.data.reshape(-1).tolist()
            ]
            up, down = (
                constant(np.array(side, object).reshape(node.data.shape), INT64)
                for side in zip(*ratios)
            )
        elif isinstance(node.op, ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Max | ops.Min):
            (a, b), (c, d) = parts
            up, down = {"mul": (a * c, b * d), "div": (a * d, b * c)}.get(node.op.name()) or (
                apply(node.op.name(), a * d, c * b),
                b * d,
            )
        elif isinstance(node.op, ops.Floor | ops.Ceil | ops.Neg | ops.Cast):
            [(up, down)], sign = parts, -1 if isinstance(node.op, ops.Ceil | ops.Neg) else 1
            if isinstance(node.op, ops.Floor | ops.Ceil):
                up, down = (
                    constant(
                        np.floor_divide(*(x.data.astype(object) for x in (up * sign, down))), INT64
                    )
                    * sign,
                    constant(1, INT64),
                )
            up = -up if isinstance(node.op, ops.Neg) else up
        elif isinstance(node.op, ops.Reshape):
            up, down = (
                views.reshape(views.expand(x, node.inputs[0].shape), node.shape) for x in parts[0]
            )
        elif isinstance(node.op, ops.Narrow):
            span = node.op.axis, node.op.start, node.shape[node.op.axis], node.op.step
            up, down = (
                views.narrow(views.expand(x, node.inputs[0].shape), *span) for x in parts[0]
            )
        elif isinstance(node.op, ops.Concat):
            up, down = (
                views.concat(
                    [views.expand(x, of.shape) for x, of in zip(side, node.inputs)], node.op.axis
                )
                for side in zip(*parts)
            )
        else:
            raise NotKnownError(value)
        if not (up.is_constant and down.is_constant) or not all(
            sizes.surely_at_most(1, x) for x in down.data.astype(object).flat
        ):
            raise NotKnownError(value)
        fractions[node] = (up, down) if node.dtype.kind == "f" else (up / down, constant(1, INT64))
    if value.dtype.kind == "f":
        raise NotKnownError(value)
    return views.expand(fractions[value][0], value.shape)


def _ratio(number: float, value: Node) -> tuple[int, int]:
    """Only a number that floats hold exactly gives the same result either way."""
    if not np.isfinite(number) or (ratio := number.as_integer_ratio())[1] > 1 << 10:
        raise NotKnownError(value)
    return ratio


def fixed(value: Node | list[Any]) -> list[Any]:
    """As `known`, but plain numbers."""
    if isinstance(value, Node) and not is_numeric(value):
        raise NotKnownError(value)
    return known(value)


def one(value: Node | int) -> Size:
    return value if isinstance(value, int) else known(value)[0]
