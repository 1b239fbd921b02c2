"""ONNX's products, reductions and searches."""

from collections.abc import Callable, Sequence

import numpy as np

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, reductions, views
from vulkite.graph.node import FLOAT32, INT64, Node
from vulkite.importers import layers
from vulkite.importers.onnx.known import fixed, one
from vulkite.importers.onnx.table import lowers
from vulkite.importers.pointwise import absolute, in_floats, log, sqrt

lowers("MatMul")(layers.matmul)


@lowers("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a, b = (views.swap_axes(x, 0, 1) if swap else x for x, swap in ((a, transA), (b, transB)))
    product = layers.matmul(a, b)
    fractional = product.dtype.kind != "f" and (alpha % 1 or beta % 1)
    dtype = FLOAT32 if fractional else product.dtype
    total = ew.cast(product, dtype) * alpha
    if c is not None and beta != 0:
        total = total + ew.cast(c, dtype) * beta
    return ew.cast(total, a.dtype)


@lowers("Clip")
def clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    def bound(given: Node | float | None) -> Node | float | None:
        if isinstance(given, Node):
            return views.reshape(given, ()) if given.size == 1 else given
        if given is None or x.dtype.kind == "f":
            return given
        limits = np.iinfo(x.dtype)  # An attribute is a float, which the type may not hold.
        return sorted([limits.min, given, limits.max])[1]

    return ew.clamp(x, bound(min), bound(max))


def _sum(x: Node, axes: Sequence[int]) -> Node:
    return reductions.reduce(x, "add", axes)


def _mean(x: Node, axes: Sequence[int]) -> Node:
    if any(x.shape[views.axis_of(x, axis)] == 0 for axis in axes if x.rank):
        return _sum(x, axes)  # ONNX leaves this open, and ONNX Runtime gives 0.
    # The mean of integers fits their type even where their sum does not.
    return ew.cast(reductions.mean(x if x.dtype.kind == "f" else ew.cast(x, INT64), axes), x.dtype)


_REDUCTIONS: dict[str, Callable[[Node, Sequence[int]], Node]] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": lambda x, axes: reductions.reduce(x, "mul", axes),
    "Max": lambda x, axes: layers.reduce(x, "max", axes, keep=True),
    "Min": lambda x, axes: layers.reduce(x, "min", axes, keep=True),
    "L1": lambda x, axes: _sum(absolute(x), axes),
    "L2": in_floats(lambda x, axes: sqrt(_sum(x * x, axes))),
    "SumSquare": lambda x, axes: _sum(x * x, axes),
    "LogSum": in_floats(lambda x, axes: log(_sum(x, axes))),
    "LogSumExp": in_floats(layers.log_sum_exp),
}


def _reduction(name: str) -> Callable[..., Node]:
    def lower(
        x: Node,
        axes: Node | list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Node:
        along = fixed(axes or []) or ([] if noop_with_empty_axes else [*range(x.rank)])
        result = _REDUCTIONS[name](x, along)
        return result if keepdims else views.squeeze(result, along)

    return lower


def _search(combine: str) -> Callable[..., Node]:
    def lower(x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
        return indexing.arg_extreme(x, combine, axis, bool(keepdims), bool(select_last_index))

    return lower


def _scan(combine: str) -> Callable[..., Node]:
    def lower(x: Node, axis: Node, exclusive: int = 0, reverse: int = 0) -> Node:
        return indexing.scan(x, combine, fixed(axis)[0], bool(exclusive), bool(reverse))

    return lower


for _name in _REDUCTIONS:
    lowers(f"Reduce{_name}")(_reduction(_name))
lowers("ArgMax")(_search("max"))
lowers("ArgMin")(_search("min"))
lowers("CumSum")(_scan("add"))
lowers("CumProd")(_scan("mul"))


@lowers("TopK")
def top_k(
    x: Node, k: Node | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Node, Node]:
    return indexing.top_k(x, one(k), axis, bool(largest))


def _as_matrices(x: Node, batch_axes: int, row_axes: int) -> Node:
    batch, rest = x.shape[:batch_axes], x.shape[batch_axes:]
    return views.reshape(x, [*batch, *map(sizes.product, (rest[:row_axes], rest[row_axes:]))])


@lowers("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(chr(0x3B1 + i) for i in range(max(x.rank for x in operands)))

    def spelled(term: str, rank: int) -> str:
        return term.replace("...", spare[len(spare) - (rank - len(term) + 3) :])

    labels = [spelled(term, x.rank) for term, x in zip(terms.split(","), operands, strict=True)]
    joined = "".join(labels)
    if any(len(set(label)) < len(label) for label in labels):
        raise UnsupportedError("diagonals are unsupported")
    batch = "".join(letter for letter in spare if letter in joined)
    once = "".join(sorted(c for c in joined if joined.count(c) == 1 and c not in spare))
    result = result.replace("...", batch) if arrow else batch + once

    def arranged(x: Node, label: str, order: str) -> Node:
        """`x` with the axes of `order`, summed over any others."""
        x = layers.reduce(x, "add", [i for i, c in enumerate(label) if c not in order], keep=False)
        kept = [c for c in label if c in order]
        x = views.transpose(x, [kept.index(c) for c in order if c in kept])
        return views.unsqueeze(x, [i for i, c in enumerate(order) if c not in kept])

    x, label = operands[0], labels[0]
    for number, (y, other) in enumerate(zip(operands[1:], labels[1:]), 2):
        later = result + "".join(labels[number:])
        shared = "".join(c for c in label if c in other and c in later)
        summed = "".join(c for c in label if c in other and c not in later)
        rows = "".join(c for c in label if c not in other and c in later)
        columns = "".join(c for c in other if c not in label and c in later)
        a, b = (
            arranged(x, label, shared + rows + summed),
            arranged(y, other, shared + summed + columns),
        )
        row_shape = a.shape[len(shared) : len(shared + rows)]
        column_shape = b.shape[len(shared + summed) :]
        a, b = _as_matrices(a, len(shared), len(rows)), _as_matrices(b, len(shared), len(summed))
        x = layers.matmul(a, b)
        x, label = (
            views.reshape(x, [*x.shape[:-2], *row_shape, *column_shape]),
            shared + rows + columns,
        )
    return arranged(x, label, result)
