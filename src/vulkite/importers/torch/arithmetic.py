"""PyTorch's products, reductions and searches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, reductions, views
from vulkite.graph.node import BOOL, FLOAT32, Node, constant
from vulkite.importers import layers
from vulkite.importers.pointwise import absolute, power
from vulkite.importers.torch.table import Expected, lowers
from vulkite.sizes import Size

Axes = Sequence[int] | int | None

lowers("mm.default bmm.default matmul")(layers.matmul)


@lowers("linear")
def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    product = layers.matmul(x, views.swap_axes(weight, 0, -1))
    return product if bias is None else product + bias


@lowers("addmm.default")
def add_product(c: Node, a: Node, b: Node, *, beta: float, alpha: float) -> Node:
    product = layers.matmul(a, b) * alpha
    return product + c * beta if beta else product


def _axes(x: Node, axes: Axes) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


def _reduction(combine: str) -> Callable[..., Node]:
    def lower(x: Node, axes: Axes = None, keep: bool = False, *, like: Expected) -> Node:
        return layers.reduce(ew.cast(x, like.dtype), combine, _axes(x, axes), keep)

    return lower


lowers("sum.default sum.dim_IntList")(_reduction("add"))
lowers("prod.default prod.dim_int")(_reduction("mul"))
lowers("amax max.default")(_reduction("max"))
lowers("amin min.default")(_reduction("min"))


@lowers("any.default any.dim any.dims")
def any_of(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return layers.reduce(ew.cast(x, BOOL), "max", [] if axes == [] else _axes(x, axes), keep)


@lowers("mean.default mean.dim")
def mean(x: Node, axes: Axes = None, keep: bool = False, *, like: Expected) -> Node:
    return reductions.mean(ew.cast(x, like.dtype), _axes(x, axes), keep)


@lowers("var_mean.correction")
def variance_and_mean(
    x: Node, axes: Axes, *, correction: float | None, keepdim: bool
) -> list[Node]:
    along = _axes(x, axes)
    centre = reductions.mean(x, along)
    count = sizes.product(x.shape[axis] for axis in along if x.rank)
    correction = 1 if correction is None else correction
    freedom = ew.cast(constant(count), x.dtype) - correction
    squares = reductions.reduce((x - centre) * (x - centre), "add", along)
    results = [squares / freedom, centre]
    if not sizes.surely_at_most(math.floor(correction) + 1, count):
        # torch then divides by zero, which a GPU need not get right.
        unbounded = ew.where(squares > 0, constant(math.inf, x.dtype), math.nan)
        results[0] = ew.where(freedom > 0, results[0], unbounded)
    return results if keepdim else [views.squeeze(result, along) for result in results]


@lowers("var.correction")
def variance(x: Node, axes: Axes, *, correction: float | None, keepdim: bool) -> Node:
    return variance_and_mean(x, axes, correction=correction, keepdim=keepdim)[0]


@lowers("linalg_vector_norm")
def vector_norm(x: Node, order: float, axes: Axes, keep: bool) -> Node:
    if math.isinf(order):
        return reductions.reduce(absolute(x), "max" if order > 0 else "min", _axes(x, axes), keep)
    if order == 0:
        return reductions.reduce(ew.cast(ew.cast(x, BOOL), x.dtype), "add", _axes(x, axes), keep)
    total = reductions.reduce(
        power(absolute(x), constant(order, FLOAT32)), "add", _axes(x, axes), keep
    )
    return power(total, constant(1 / order, FLOAT32))


@lowers("_cdist_forward")
def distances(a: Node, b: Node, order: float, _: Any) -> Node:
    order = 0 if a.shape[-1] == 0 else order  # Points without coordinates coincide.
    return vector_norm(views.unsqueeze(a, [-2]) - views.unsqueeze(b, [-3]), order, -1, False)


def _searches(combine: str) -> None:
    @lowers(f"arg{combine}")
    def position(x: Node, axis: int | None, keep: bool, *, like: Expected) -> Node:
        x = views.reshape(x, [-1]) if axis is None or x.rank == 0 else x
        return views.reshape(indexing.arg_extreme(x, combine, axis or 0, keep), like.shape)

    @lowers(f"{combine}.dim")
    def value_and_position(x: Node, axis: int, keep: bool) -> list[Node]:
        return [
            layers.reduce(x, combine, [axis], keep),
            indexing.arg_extreme(x, combine, axis, keep),
        ]


_searches("max")
_searches("min")


@lowers("topk")
def top_k(x: Node, k: Size, axis: int, largest: bool, _: bool = True) -> Sequence[Node]:
    return indexing.top_k(x, k, axis, largest) if x.rank else [x, constant(0)]


@lowers("sort.default")
def sort(x: Node, axis: int, descending: bool) -> Sequence[Node]:
    return top_k(x, x.shape[axis] if x.rank else 1, axis, descending)


lowers("sort.stable")(lambda x, *, stable, dim, descending: sort(x, dim, descending))
lowers("cumsum.default")(
    lambda x, axis, *, like: indexing.scan(ew.cast(x, like.dtype), "add", axis)
)
lowers("cumprod.default")(
    lambda x, axis, *, like: indexing.scan(ew.cast(x, like.dtype), "mul", axis)
)
