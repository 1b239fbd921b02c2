"""Lookups and scatters whose indices are computed, and may be out of range."""

import numpy as np


def _index(b, n):
    """A vector. Some are surely within `n`, and some only look so."""
    slack = b.rng.choice([0, 0, 1])
    last, count = b.op("Add", n, [slack - 1]), b.op("Squeeze", n, [0])

    def through(dtype):
        return b.op("Cast", b.op("Max", b.op("Min", "picks", [99]), [-99]), to=dtype)

    return b.either(
        lambda: "picks",
        lambda: b.swapped("Sub", "picks", n),
        lambda: b.op("Neg", "picks"),
        lambda: b.op("Div", "picks", [2]),
        lambda: b.op("Mod", "picks", b.op("Add", n, [slack])),
        lambda: b.op("Mod", "picks", b.op("Sub", [-1 - slack], n)),
        lambda: b.op("Min", through(7), last),
        lambda: b.op("Max", b.op("Min", through(7), last), b.op("Sub", [-slack], n)),
        lambda: b.op("Where", b.op("Less", "picks", n), "picks", [0]),
        lambda: b.op("Mul", b.op("Cast", b.op("Greater", "picks", [2]), to=7), last),
        lambda: b.op("Cast", b.op("Mul", through(1), np.float32(0.75)), to=7),
        lambda: b.op("Cast", through(6), to=7),
        lambda: b.op("ArgMax", "picks"),
        lambda: b.op("Add", b.op("Range", 0, count, 2), [slack]),
    )


def _spread(b, index, x, axis, rank):
    along = b.op("Reshape", index, [-1 if at == axis else 1 for at in range(rank)])
    return b.op("Expand", along, b.op("Shape", b.op("ReduceMax", x, [axis])))


def _output(b, x):
    """An error in a lookup that nothing reads need not show."""
    b.ends.append(x := b.rounded(x))
    return b.op("Identity", x)


def looked_up(b, x, y, shape):
    axis, rows = b.rng.randrange(len(shape)), b.rng.choice([3, 6, 8])

    def index(axis):
        return _index(b, b.size(x, axis))

    result = b.either(
        lambda: b.op("Gather", x, index(axis), axis=axis),
        lambda: b.op("Gather", b.weight(rows, 5), _index(b, b.op("Identity", [rows]))),
        lambda: b.op("GatherElements", x, _spread(b, index(axis), x, axis, len(shape)), axis=axis),
        lambda: b.op("GatherND", x, b.op("Unsqueeze", index(0), [1])),
        lambda: b.op(
            "GatherND",
            x,
            b.op("Concat", *(b.op("Unsqueeze", index(i), [1]) for i in (0, 1)), axis=1),
        ),
    )
    return _output(b, result)


def scattered(b, x, y, shape):
    """Where indices repeat, the order of the writes must not matter."""
    axis = b.rng.choice([0, b.rng.randrange(len(shape))])
    index = _index(b, b.size(x, axis))
    spread = _spread(b, index, x, axis, len(shape))
    updates = b.op("Expand", b.op("ReduceMin", x, [axis]), b.op("Shape", spread))
    reduction = b.rng.choice(["none", "add", "max"])
    if axis == 0 and b.rng.random() < 0.5:
        rows = b.op("Unsqueeze", index, [1])
        return _output(b, b.op("ScatterND", x, rows, updates, reduction=reduction))
    return _output(b, b.op("ScatterElements", x, spread, updates, axis=axis, reduction=reduction))


BLOCKS = [looked_up, looked_up, scattered]
