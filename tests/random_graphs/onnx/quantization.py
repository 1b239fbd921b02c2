"""What the passes for quantized graphs match, and their near misses."""

import numpy as np

from tests.random_graphs.onnx import layers, patterns
from tests.random_graphs.values import SIZES


def _consumer(b, x, y):
    shape = b.shape(x)
    return b.either(
        lambda: patterns.layer(b, x, shape),
        lambda: layers.move(b, x, y, shape),
        lambda: layers.pool(b, x, y, shape),
        lambda: b.op("Reshape", x, [-1, shape[-1]]),
        lambda: patterns.pad_before_a_layer(b, x, y, shape),
    )


def scales_along_an_axis(b, x, y, shape):
    axis = b.rng.choice([1, 1, b.rng.randrange(len(shape))])
    (scale, zero), count = b.grid(), shape[axis]
    scales = np.float32(scale * 2.0 ** b.data.integers(0, b.rng.choice([1, 2]), count))
    zeros = (zero + b.data.integers(0, b.rng.choice([1, 4]), count)).astype(zero.dtype)
    return _consumer(b, b.tap(b.rounded(x, scales, zeros, axis=axis)), y)


def requantized(b, x, y, shape):
    """Onto the same grid, which is dropped, or one that differs in one way."""
    scale, zero = b.grid()
    x = b.tap(b.rounded(b.either(lambda: x, lambda: patterns.clipped(b, x)), scale, zero))
    x = b.either(
        lambda: x, lambda: layers.move(b, x, y, b.shape(x)), lambda: patterns.clipped(b, x)
    )
    other_type = np.uint8(int(zero) % 128) if zero.dtype == np.int8 else np.int8(int(zero) % 128)
    grids = [
        (scale, zero),
        (scale, zero),
        (scale * 2, zero),
        (scale, zero + 1),
        (scale, other_type),
    ]
    return b.rounded(x, *b.rng.choice(grids))


def clip_after_a_layer(b, x, y, shape):
    x = patterns.clipped(b, patterns.layer(b, x, shape))
    return patterns.clipped(b, x) if b.rng.random() < 0.3 else x


def moved_weights(b, x, y, shape):
    depth, outputs = shape[-1], b.rng.choice(SIZES)
    weight = b.either(
        lambda: b.op("Transpose", b.weight(outputs, depth)),
        lambda: b.op("Reshape", b.weight(outputs, depth), [depth, outputs]),
        lambda: b.op("Slice", b.weight(depth, outputs, axis=1), [-1], [-99], [1], [-2]),
        lambda: b.op(
            "Pad",
            b.weight(depth, outputs, axis=1),
            [0, b.rng.choice([-1, 0, 2]), 0, 1],
            np.float32(b.usually(0, 0.5)),
        ),
    )
    return b.op("MatMul", x, weight)


def product_of_activations(b, x, y, shape):
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    other = b.rounded(b.op("Transpose", b.rng.choice([x, y]), perm=order))
    return b.op("Mul", b.tap(b.op("MatMul", x, other)), np.float32(0.25))


def integer_layer(b, x, y, shape):
    """The sums as integers, with a zero point for each column."""
    (scale, zero), outputs = b.grid(), b.rng.choice(SIZES)
    x = b.op("QuantizeLinear", x, scale, zero)

    def steps(*shape):
        return b.data.integers(0, 256, shape).astype(np.uint8).view(zero.dtype)

    sums = b.either(
        lambda: b.op("MatMulInteger", x, steps(shape[-1], outputs), zero, steps(outputs)),
        lambda: b.op(
            "ConvInteger", x, steps(outputs, shape[1], 3, 3), zero, steps(), pads=[1, 0, 1, 2]
        ),
    )
    sums = b.op(b.rng.choice(["Add", "Sub"]), sums, np.int32(b.broadcasting(sums) * 512))
    return b.op("Mul", b.op("Cast", sums, to=1), np.float32(2**-14))


BLOCKS = [
    *[patterns.constants_around_a_layer, scales_along_an_axis, clip_after_a_layer] * 2,
    patterns.pad_before_a_layer,
    patterns.shift_and_gain_after_a_layer,
    requantized,
    moved_weights,
    product_of_activations,
    integer_layer,
]
