"""A layer norm inside the matrix product after it, which saves a step.

Weights that sum to zero ignore a row's mean, and the norm's scale and shift move into them too.
That leaves dividing each row by its deviation, which the product works out as it loads the row.
"""

from dataclasses import replace

import numpy as np

from vulkite import sizes
from vulkite.graph import ops
from vulkite.graph.node import FLOAT16, Graph, Node, constant, is_numeric, make_anchor
from vulkite.graph.passes.convolution import is_faint
from vulkite.graph.passes.tastes import Tastes
from vulkite.graph.precision import wide_nodes

_FEWEST_ROWS, _MOST_VALUES = 16, 1 << 19  # Every block of columns repeats the statistics.


def fuse_norms(graph: Graph, tastes: Tastes) -> Graph:
    """For fp16 alone: the variance comes from one pass, whose error only that type's hides."""
    if not (tastes.fewest_steps and tastes.half) or tastes.keeps_fp32:
        return graph
    users, norms = graph.users(), {}
    for node in users:
        if isinstance(node.op, ops.Matmul):
            chain = _chain(node.inputs[0])
            private = all(
                user in chain or isinstance(user.op, ops.Matmul) for x in chain for user in users[x]
            )
            if chain and private:
                norms[node] = chain[0]
    if not norms:
        return graph
    wide = wide_nodes(graph)
    fused = {
        node
        for node, norm in norms.items()
        if node not in wide.layers and norm.inputs[0] not in wide.values
    }
    return graph.rewrite(lambda node, original: _fused(node) if original in fused else None)


def _chain(x: Node) -> list[Node]:
    """A norm over the last axis of a layer's result, and its scales, shifts and views up to `x`."""
    chain = [x]
    while _keeps_rows(x):
        chain.insert(0, x := x.inputs[0])
    unviewed = x
    while isinstance(x.op, ops.Add | ops.Mul) and is_numeric(by := x.inputs[1]) and by.rank <= 1:
        chain.insert(0, x := x.inputs[0])
    if not isinstance(x.op, ops.Normalize) or (x.op.kind, x.op.axes) != ("standard", (x.rank - 1,)):
        return []
    before = x.inputs[0]
    while isinstance(before.op, ops.Reshape | ops.Transpose):
        before = before.inputs[0]
    return (
        chain
        if isinstance(before.op, ops.Add | ops.Conv | ops.Matmul) and x.shape == unviewed.shape
        else []
    )


def _keeps_rows(x: Node) -> bool:
    if isinstance(x.op, ops.Transpose):
        return bool(x.op.order[-1] == x.rank - 1)
    return isinstance(x.op, ops.Reshape) and x.shape[-1:] == x.inputs[0].shape[-1:]


def _fused(matmul: Node) -> Node | None:
    (norm, *others), weight = _chain(matmul.inputs[0]), matmul.inputs[1]
    size, depth = sizes.evaluate(norm.size), sizes.evaluate(norm.shape[-1])
    floats = is_numeric(weight) and weight.rank == 2 and weight.dtype.kind == "f"
    suits = norm.shape[-1] == depth and 0 < _FEWEST_ROWS * depth <= size <= _MOST_VALUES
    if not (floats and suits):
        return None
    weights, offset = weight.data, np.zeros(weight.data.shape[1], np.float32)
    for node in reversed([x for x in others if not _keeps_rows(x)]):
        vector = np.broadcast_to(node.inputs[1].data, depth)
        if isinstance(node.op, ops.Add):
            offset += vector @ weights
        else:
            weights = weights * vector[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        centred = (weights - weights.mean(0)).astype(FLOAT16).astype(np.float32)
        # Rounding spoils the sum, so each column's smallest weight makes up the difference.
        centred[np.abs(centred).argmin(0), np.arange(len(offset))] -= centred.sum(0, np.float64)
    if not (np.isfinite(centred).all() and np.isfinite(offset).all()) or is_faint(centred):
        return None
    x = norm.inputs[0]
    for view in filter(_keeps_rows, others):
        x = replace(view, inputs=(x,))
    inputs = x, constant(centred, weight.dtype)
    product = make_anchor(ops.NormedMatmul(ops.Normalize.of(norm).epsilon), inputs, matmul.dtype)
    return product + constant(offset, matmul.dtype)
