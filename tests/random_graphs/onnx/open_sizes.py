"""Blocks whose bounds, amounts and shapes are worked out from `Shape`."""

import numpy as np

_END = 2**63 - 1


def _axis(b, x):
    """Mostly one of the last two, which are most often open."""
    rank = len(b.shape(x))
    return b.rng.choice([rank - 1, rank - 1, max(rank - 2, 0), b.rng.randrange(rank)])


def _amount(b, *tensors):
    """A size of either sign. Div rounds towards zero, and Mod follows its divisor's sign."""
    x = b.rng.choice(tensors)
    n, k = b.size(x, _axis(b, x)), [b.rng.choice([1, 2, 3, 4, 7])]

    def through_floats():
        scaled = b.op("Mul", b.op("Cast", n, to=1), np.float32(b.rng.choice([0.25, 0.75, -0.5])))
        return b.op("Cast", b.op(b.rng.choice(["Floor", "Ceil", "Identity"]), scaled), to=7)

    return b.either(
        lambda: b.op("Div", n, k),
        lambda: b.op("Neg", b.op("Div", n, k)),
        lambda: b.op("Div", b.op("Sub", [9], n), k),
        lambda: b.op("Div", n, [-k[0]]),
        lambda: b.swapped("Sub", n, k),
        lambda: b.op("Sub", k, n),
        lambda: b.op("Mod", b.op("Neg", n), k),
        lambda: b.op("Mod", n, [-k[0]]),
        lambda: b.op("Mod", b.op("Sub", [9], n), k, fmod=1),
        lambda: b.op(b.rng.choice(["Min", "Max"]), b.op("Sub", n, [9]), k),
        through_floats,
        lambda: b.op("Identity", [k[0] * b.rng.choice([1, -1])]),
    )


def _length(b, x):
    n, k = b.size(x, _axis(b, x)), [b.rng.choice([1, 2, 3, 6])]
    return b.either(
        *[lambda: [b.rng.choice([1, 2, 5, 6, 7, 14, 24])]] * 3,
        lambda: n,
        lambda: b.op("Add", n, k),
        lambda: b.op("Sub", b.op("Mul", n, [2]), k),
        lambda: b.op("Div", b.op("Add", n, k), [2]),
    )


def _vector(b, *parts):
    return b.op("Concat", *parts, axis=0)


def sliced(b, x, y, shape):
    axis, step = _axis(b, x), b.rng.choice([1, 1, 1, 2, 3, -1, -2])
    start = b.either(lambda: _amount(b, x, x, y), lambda: _amount(b, x), lambda: [-(step < 0)])
    end = b.either(lambda: _amount(b, x, x, y), lambda: [_END if step > 0 else -_END])
    part = b.op("Slice", x, start, end, [axis], [step])
    return b.either(lambda: part, lambda: b.op("Concat", part, x, axis=axis))


def rolled(b, x, y, shape):
    axis, cut = _axis(b, x), _amount(b, x, y)
    parts = b.op("Slice", x, cut, [_END], [axis]), b.op("Slice", x, [0], cut, [axis])
    return b.op("Concat", *parts, axis=axis)


def split(b, x, y, shape):
    axis = _axis(b, x)
    first = b.op("Div", n := b.size(x, axis), [b.rng.choice([2, 3])])
    return b.op("Split", x, _vector(b, first, b.op("Sub", n, first)), outputs=2, axis=axis)


def padded(b, x, y, shape):
    axis, mode = _axis(b, x), b.rng.choice(["constant", "constant", "edge", "reflect", "wrap"])

    def amount():
        if mode == "constant":
            return b.either(lambda: _amount(b, x, y), lambda: [b.rng.randrange(2)])
        return b.op("Div", b.size(x, axis), [b.rng.choice([2, 3, 5])])

    fill = np.float32(b.rng.choice([0, 0.5]))
    x = b.op("Pad", x, _vector(b, amount(), amount()), fill, [axis], mode=mode)
    if b.rng.random() < 0.4:
        return b.op("Conv", x, b.weight(4, shape[1], 3, 3), pads=[b.rng.randrange(2)] * 4)
    return x


def reshaped(b, x, y, shape):
    others, height, width = b.op("Shape", x, end=-2), b.size(x, -2), b.size(x, -1)
    k = [b.rng.choice([2, 3, 4])]

    def in_windows():
        whole = b.op("Pad", x, _vector(b, [0], b.op("Mod", b.op("Neg", width), k)), "_", [-1])
        windows = b.op("Reshape", whole, _vector(b, others, height, [-1], k))
        return b.op("ReduceMax", windows, [-1], keepdims=0)

    return b.either(
        in_windows,
        lambda: b.op("Reshape", x, _vector(b, others, width, height)),
        lambda: b.op("Reshape", x, _vector(b, [-1], b.op("Mul", height, width))),
        lambda: b.op("Reshape", x, [0, -1, *k]),
        lambda: b.op("Expand", b.op("ReduceMax", x, [-1]), _length(b, y)),
        lambda: b.op("Add", x, b.op("Cast", _amount(b, x, y), to=1)),
    )


def resized(b, x, y, shape, modes=("nearest", "nearest", "linear", "linear", "cubic")):
    rng = b.rng
    options = {
        "mode": rng.choice(modes),
        "nearest_mode": rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        "coordinate_transformation_mode": rng.choice(
            ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
        ),
    }
    if len(shape) != 4:
        raise ValueError
    if rng.random() < 0.2:
        scales = np.float32([1, 1, *rng.choices([0.5, 0.75, 1.5, 2, 3], k=2)])
        result = b.op("Resize", x, "_", scales, **options)
    else:
        sizes = _vector(b, b.op("Shape", x, end=2), _length(b, x), _length(b, y))
        result = b.op("Resize", x, "_", "_", sizes, **options)
    if rng.random() < 0.3:
        return b.op("Add", b.op("Resize", b.tap(result), "_", "_", b.op("Shape", x), **options), x)
    return result


def resized_to_nearest(b, x, y, shape):
    return resized(b, x, y, shape, ["nearest"])


EXACT_BLOCKS = [sliced, sliced, rolled, split, padded, reshaped, resized_to_nearest]
BLOCKS = [*EXACT_BLOCKS, resized, resized]
