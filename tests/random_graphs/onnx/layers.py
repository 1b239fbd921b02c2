"""Ordinary ops. A maker takes the builder, two values' names and the first one's shape."""

import numpy as np

from tests.random_graphs.values import SIZES, pair


def sliding(rng, size):
    pads = [rng.randrange(length) for length in size * 2]
    padding = rng.choice([{"pads": pads}, {}, {"auto_pad": "VALID"}])
    return {"strides": pair(rng, 1, 1, 2, 3), **padding}


def conv(b, x, y, shape):
    rng, (_, channels, _, _) = b.rng, shape
    groups = rng.choice([1, 1, channels, *(g for g in (2, 3, 4) if channels % g == 0)])
    outputs = groups * rng.choice(SIZES if groups == 1 else [1, 1, 2, 4])
    size = rng.choice([(1, 1), (3, 3), pair(rng, 1, 2, 3, 5)])
    options = rng.choice(
        [
            {},
            sliding(rng, size) | {"dilations": pair(rng, 1, 1, 2)},
            {"strides": pair(rng, 1, 2), "auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER"])},
        ]
    )
    if rng.random() < 0.15 and "auto_pad" not in options:
        weight = b.weight(channels, outputs // groups, *size, axis=1)
        return b.op("ConvTranspose", x, weight, b.floats(outputs), group=groups, **options)
    weight = b.weight(outputs, channels // groups, *size)
    result = b.op("Conv", x, weight, b.floats(outputs), group=groups, **options)
    return rng.choice([lambda: result, lambda: b.op("Relu", result)])()


def pool(b, x, y, shape):
    rng, size = b.rng, pair(b.rng, 1, 2, 3)
    options = {"kernel_shape": size, **sliding(rng, size)}
    options["ceil_mode"] = rng.randrange(2) if "auto_pad" not in options else 0
    if b.quantized or rng.random() < 0.5:
        return b.op("MaxPool", x, **options)
    return b.op("AveragePool", x, count_include_pad=rng.randrange(2), **options)


def resize(b, x, y, shape):
    scales = np.float32([1, 1, *pair(b.rng, 0.5, 1, 2, 4)])
    return b.op(
        "Resize",
        x,
        "_",
        scales,
        mode=b.rng.choice(["nearest", "linear"]),
        nearest_mode=b.rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        coordinate_transformation_mode=b.rng.choice(["asymmetric", "half_pixel"]),
    )


def move(b, x, y, shape):
    rng, rank = b.rng, len(shape)
    axis = rng.randrange(-rank, rank)
    start, end = (rng.choice([0, 1, 4, -1, -4, 2**62, -(2**62)]) for _ in range(2))
    picks = b.data.integers(-shape[axis], shape[axis], rng.choice([(), (5,), (2, 3)]))
    pads, mode = (
        [rng.choice([0, 0, 0, 1, 2]) for _ in range(2 * rank)],
        rng.choice(["constant", "edge"]),
    )
    makers = [
        lambda: b.op("Transpose", x, perm=rng.sample(range(rank), rank)),
        lambda: b.op("Reshape", x, [*shape[:axis], rng.choice([1, 2, 4]), -1]),
        lambda: b.op("Flatten", x, axis=axis),
        lambda: b.op("Slice", x, [start], [min(end, 99)], [axis], [rng.choice([1, 1, 2, -1, -3])]),
        lambda: b.op("Gather", x, picks, axis=axis),
        lambda: b.op(
            "Concat", *rng.choice([(x, y), (y, x, y), (x, x)]), axis=rng.choice([1, axis])
        ),
        lambda: b.op("Split", x, outputs=2, num_outputs=2, axis=axis),
        lambda: b.op("Pad", x, pads, mode=mode),
        lambda: b.op("Tile", x, [rng.choice([1, 1, 2]) for _ in shape]),
        lambda: b.op("DepthToSpace", x, blocksize=2, mode=rng.choice(["DCR", "CRD"])),
        lambda: b.op("SpaceToDepth", x, blocksize=2),
        lambda: b.op("Trilu", x, upper=rng.randrange(2)),
    ]
    return rng.choice(makers)()


def combine(b, x, y, shape):
    rng, operand = b.rng, b.floats(*(b.rng.choice([1, n]) for n in shape[1:]))
    makers = [
        lambda: b.op(
            rng.choice(["Add", "Sub", "Mul", "Max", "Min"]), x, rng.choice([y, y, operand])
        ),
        lambda: b.op(rng.choice(["Relu", "Abs", "Neg"]), x),
        lambda: b.op("Clip", x, np.float32(-0.5), np.float32(1)),
        lambda: b.op("MatMul", x, b.weight(shape[-1], rng.choice(SIZES), axis=1)),
        lambda: b.op(
            "MatMul",
            x,
            b.op("Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]),
        ),
    ]
    return rng.choice(makers)()


def along(b, x, y, shape):
    rng, axis = b.rng, b.rng.randrange(len(shape))
    axes, keep = (
        sorted({axis, *rng.sample(range(len(shape)), rng.randrange(len(shape) + 1))}),
        rng.randrange(2),
    )
    backward = {"exclusive": rng.randrange(2), "reverse": rng.randrange(2)}
    smooth = [
        lambda: b.op("ReduceMean", x, axes, keepdims=keep),
        lambda: b.op(rng.choice(["Softmax", "LogSoftmax"]), x, axis=axis),
        lambda: b.op("LayerNormalization", x, b.floats(*shape[axis:]), axis=axis, epsilon=0.1),
        lambda: b.op(rng.choice(["Sigmoid", "Tanh", "HardSwish", "Erf", "Elu", "Sin"]), x),
    ]

    def best():
        last = rng.randrange(2)
        return b.op(rng.choice(["ArgMax", "ArgMin"]), x, axis=axis, select_last_index=last)

    def top():
        return b.op("TopK", x, [rng.randint(1, shape[axis])], outputs=2, axis=axis, largest=keep)

    tipping = [
        lambda: b.op("GatherElements", y, rng.choice([best, top])(), axis=axis),
        lambda: b.op("ScatterElements", x, best(), b.op("ReduceMin", x, [axis]), axis=axis),
        lambda: b.op("Cast", b.op("Mod", b.op("Cast", x, to=7), rng.choice([3, -2])), to=1),
        lambda: b.op("Where", b.op(rng.choice(["Less", "Equal"]), x, y), y, b.op("Floor", x)),
    ]
    either = [
        lambda: b.op(rng.choice(["ReduceMax", "ReduceMin"]), x, axes, keepdims=keep),
        lambda: b.op("Mul", b.op("CumSum", x, axis, **backward), np.float32(0.25)),
    ]
    return rng.choice(either + (tipping if b.quantized else smooth))()


def any_layer(b, x, y, shape):
    makers = [conv, conv, conv, pool, resize] * (len(shape) == 4)
    return b.rng.choice([*makers, move, move, combine, combine, along])(b, x, y, shape)
