"""What the passes match, in forms that no exporter from PyTorch writes, and their near misses."""

import numpy as np

from tests.random_graphs.values import SIZES


def layer(b, x, shape):
    """Its outputs may number one, or as many as another axis has."""
    rng = b.rng
    outputs, size = rng.choice([rng.choice(SIZES), 1, *shape[-2:]]), rng.choice([1, 3])

    def conv(outputs, groups):
        weight = b.weight(outputs, shape[1] // groups, size, size)
        bias = rng.choice([[], [b.floats(outputs)]])
        return b.op("Conv", x, weight, *bias, group=groups, pads=[size // 2] * 4)

    def gemm():
        rows = b.op("Reshape", x, [-1, shape[-1]])
        alpha, beta = rng.choices([1.0, 1.0, -0.5, 2.0], k=2)
        weight, bias = b.weight(outputs, shape[-1]), b.floats(*rng.choice([(), (outputs,), (1, 1)]))
        return b.op("Gemm", rows, weight, bias, alpha=alpha, beta=beta, transB=1)

    result = b.either(
        lambda: conv(outputs, 1),
        lambda: conv(outputs, 1),
        lambda: conv(shape[1], shape[1]),
        lambda: b.op("MatMul", x, b.weight(shape[-1], outputs, axis=1)),
        lambda: b.op("MatMul", x, b.weight(*shape[-3:-2], shape[-1], outputs, axis=-1)),
        lambda: b.op("MatMul", b.weight(outputs, shape[-2]), x),
        lambda: b.op("MatMul", x, b.weight(shape[-1])),
        gemm,
    )
    return b.tap(result)


def clipped(b, x):
    """The bounds may cross, and come in either order."""
    low, high = np.float32(b.rng.choices([-np.inf, -20, -1, 0, 0, 0.3125, 1, 6, 20], k=2))
    high = np.float32(np.inf) if high == -np.inf else high
    return b.either(
        lambda: b.op("Relu", x),
        lambda: b.op("Clip", x, low, high),
        lambda: b.op("Clip", b.tap(b.op("Relu", x)), "_", high),
        lambda: b.swapped("Max", b.tap(b.swapped("Min", x, high)), low),
        lambda: b.swapped("Min", b.tap(b.swapped("Max", x, low)), high),
        lambda: b.op("Max", x, b.broadcasting(x)),
    )


def constants_around_a_layer(b, x, y, shape):
    rng = b.rng
    if rng.random() < 0.3:
        x = b.rounded(b.swapped(rng.choice(["Add", "Mul"]), x, b.broadcasting(x)))
    x, count = layer(b, x, b.shape(x)), rng.choice([1, 2] if b.quantized else [1, 2, 2, 3, 4])
    extreme = None if b.quantized else rng.choice([None, None, *range(count)])
    for i in range(count):
        op = rng.choice(["Add", "Add", "Mul", "Mul", "Mul", "Sub", *["Div"] * (not b.quantized)])
        operand = b.broadcasting(x, i == extreme)
        b.suits_fp16 &= op != "Div" or bool(operand.all())  # Else signs decide.
        x = b.tap(b.op(op, x, operand) if op == "Div" else b.swapped(op, x, operand))
    return clipped(b, x) if rng.random() < 0.3 else x


def shift_and_gain_after_a_layer(b, x, y, shape):
    outputs = b.rng.choice([1, 1, shape[-2], b.rng.choice(SIZES)])
    x, channels = b.either(
        lambda: (b.op("Conv", x, b.weight(outputs, shape[1], 1, 1)), 1),
        lambda: (b.op("MatMul", x, b.weight(shape[-1], outputs, axis=1)), -1),
    )
    for op in ["Add", "Mul"] * b.rng.choice([1, 1, 2 - b.quantized]):
        x = b.op(op, b.tap(x), b.vector(x, b.usually(channels, 0, -2)))
    return x


def batch_norm_after_a_layer(b, x, y, shape):
    x = layer(b, x, shape)
    x = b.op("Add", x, b.broadcasting(x)) if b.rng.random() < 0.4 else x
    gain, shift, mean, spread = b.floats(4, b.shape(x)[1])
    return clipped(b, b.tap(b.op("BatchNormalization", x, gain, shift, mean, abs(spread) + 0.25)))


def pad_before_a_layer(b, x, y, shape):
    rng = b.rng
    pads = [b.usually(0, 0, 1) if i % 4 < 2 else b.usually(rng.randrange(3), -1) for i in range(8)]
    mode = "constant" if min(pads) < 0 else b.usually("constant", "edge")
    x = b.tap(b.op("Pad", x, pads, np.float32(b.usually(0, 0.5)), mode=mode))
    options = rng.choice([{}, {"pads": [1, 0, 0, 1]}, {"auto_pad": "SAME_LOWER"}])
    weight = b.weight(rng.choice(SIZES), b.shape(x)[1], 3, 3)
    return b.op("Conv", x, weight, strides=[rng.choice([1, 2])] * 2, **options)


def spelled_out_norm(b, x, y, shape):
    rng = b.rng
    axes = rng.choice([[-1], [-1], [1], [-2, -1]])
    if rng.random() < 0.5:
        x = b.op("MatMul", x, b.weight(shape[-1], shape[-1], axis=1))

    def mean(of):
        over = b.usually(axes, axes, [rng.randrange(len(shape))])
        return b.tap(b.op("ReduceMean", of, over, keepdims=b.usually(1, 1, 0)))

    centred = b.tap(b.either(lambda: x, lambda: b.swapped("Sub", x, mean(b.usually(x, y)))))
    squares = b.either(
        lambda: b.op("Mul", centred, centred),
        lambda: b.op("Pow", b.usually(centred, x), np.float32(b.usually(2, 4))),
    )
    variance = mean(b.tap(squares))
    epsilon = b.usually(0.1, abs(b.broadcasting(variance)) + 0.1, np.full([1] * 5, 0.1))
    root = b.tap(b.op("Sqrt", b.swapped("Add", variance, np.float32(epsilon))))
    normed = b.either(
        lambda: b.op("Div", b.usually(centred, x), root),
        lambda: b.swapped("Mul", centred, b.op("Reciprocal", root)),
        lambda: b.op("Mul", centred, b.op("Div", np.float32(b.usually(1, 2, [[1]] * 3)), root)),
    )
    for op in rng.sample(["Mul", "Add"], rng.randrange(3)):
        normed = b.tap(
            b.swapped(op, normed, b.usually(b.floats(shape[-1]), b.broadcasting(normed)))
        )
    return layer(b, normed, b.shape(normed)) if rng.random() < 0.5 else normed


def squeeze_and_excite(b, x, y, shape):
    pooled = b.usually(
        lambda: b.op("GlobalAveragePool", x),
        lambda: b.op("GlobalMaxPool", x),
        lambda: b.op("ReduceMean", x, b.rng.choice([[3], [0, 2, 3], [3, 2]])),
        lambda: b.op("Div", b.op("ReduceSum", x, [2, 3]), np.float32(b.rng.choice([64, [[-64]]]))),
    )()
    narrow = b.rng.choice([1, 2, 4])
    squeezed = b.tap(b.op("Conv", b.tap(pooled), b.weight(narrow, shape[1], 1, 1)))
    gate = b.op("Conv", clipped(b, squeezed), b.weight(b.usually(shape[1], 1), narrow, 1, 1))
    gated = b.tap(b.swapped("Mul", b.usually(x, y), b.tap(b.op("HardSigmoid", gate))))
    return layer(b, gated, b.shape(gated))


def mobile_block(b, x, y, shape):
    """An expansion, a depthwise convolution and a projection, perhaps around a residual."""
    wide, size = b.usually(b.rng.choice([8, 16, 48]), 12), b.rng.choice([3, 3, 5])

    def conv(x, outputs, inputs, size=1, **options):
        result = b.op(
            "Conv", x, b.weight(outputs, inputs, size, size), b.floats(outputs), **options
        )
        return b.tap(b.rounded(b.usually(b.op("Relu", result), result)))

    pads, strides = [b.usually(size // 2, 0, size)] * 4, [b.rng.choice([1, 1, 2])] * 2
    filtered = conv(conv(x, wide, shape[1]), wide, 1, size, group=wide, pads=pads, strides=strides)
    result = conv(filtered, b.rng.choice([shape[1], *SIZES]), wide, b.usually(1, 2))
    return b.either(lambda: result, lambda: b.op("Add", result, x))


BLOCKS = [
    mobile_block,
    *[constants_around_a_layer] * 4,
    *[shift_and_gain_after_a_layer, spelled_out_norm] * 2,
    batch_norm_after_a_layer,
    pad_before_a_layer,
    squeeze_and_excite,
]
