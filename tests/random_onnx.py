"""Random small ONNX graphs. Every choice comes from `rng`, which Hypothesis steers.

A quantized one has scales that are powers of two. Its arithmetic is then exact in any order, so it
can also hold ops that a rounding would tip over, such as ArgMax.
"""

import numpy as np

from tests.random_torch import SIZES, pair
from tests.support import node, onnx_model, run_onnxruntime

LARGEST = 40_000


class Builder:
    """Each op is tried in ONNX Runtime as it is added, which gives the next one real shapes."""

    def __init__(self, rng, quantized):
        self.rng, self.quantized = rng, quantized
        self.data = np.random.default_rng(rng.randrange(1 << 16))
        self.nodes, self.constants, self.values = [], {}, {}

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value)
        return name

    def op(self, op, *inputs, outputs=1, **attributes):
        """An input is a value's name, or a constant. Gives the last output's name."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(node(op, " ".join(inputs), " ".join(names), **attributes))
        return names[-1]

    def floats(self, *shape):
        values = self.data.standard_normal(shape, np.float32)
        return np.asarray(np.round(values * 16) / 16 if self.quantized else values, np.float32)

    def weight(self, *shape, axis=0):
        scale = (np.prod(shape) / max(shape[axis], 1) + 1) ** -0.5
        if not self.quantized:
            return self.floats(*shape) * np.float32(scale)
        count = self.rng.choice([(), (shape[axis],)])
        scales = 2.0 ** (np.round(np.log2(scale / 64)) + self.data.integers(-1, 1, count))
        dtype, middle = self.rng.choice([(np.int8, 0), (np.int8, 0), (np.uint8, 128)])
        zero = middle + self.data.integers(-3, 4, count) * self.rng.choice([0, 0, 1])
        steps = (middle + self.data.integers(-127, 128, shape)).astype(dtype)
        return self.op("DequantizeLinear", steps, np.float32(scales), dtype(zero), axis=axis)

    def rounded(self, x):
        if not self.quantized:
            return x
        scale = np.float32(2.0 ** self.rng.choice([-5, -4, -3]))
        zero = self.rng.choice([np.int8(0), np.int8(-128), np.int8(7), np.uint8(0), np.uint8(131)])
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, scale, zero), scale, zero)

    def attempt(self, make, x, y):
        before = len(self.nodes)
        try:
            name = self.rounded(make(self, x, y, self.values[x].shape))
            feeds = {each: self.values[each] for each in (x, y)}
            result = run_onnxruntime(self.model(self.nodes[before:], feeds, [name]), feeds, False)
        except Exception:  # ONNX Runtime's errors have no common base.
            result = np.float32(np.nan)
        if 0 < result.size < LARGEST and result.ndim <= 6 and (np.abs(result) < 100).all():
            self.values[name] = result
        else:
            del self.nodes[before:]

    def model(self, nodes, inputs, outputs):
        used = {name for each in nodes for name in each.input}
        constants = {name: x for name, x in self.constants.items() if name in {*used, *outputs}}
        return onnx_model(nodes, inputs, constants, " ".join(outputs))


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
    if any(taps > length for taps, length in zip(size, shape[2:], strict=True)):
        raise ValueError  # ONNX Runtime makes an answer up.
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


def random_graph(rng, quantized):
    """A model, and its inputs by name."""
    b = Builder(rng, quantized)
    shape = [rng.choice([1, 1, 2, 3]), *(rng.choice(SIZES) for _ in range(3))]
    shape[0] = shape[0] if np.prod(shape) < LARGEST else 1
    feeds = {"a": b.floats(*shape), "b": b.floats(*(rng.choice([n, n, 1]) for n in shape))}
    b.values |= feeds
    for name in feeds if quantized else ():
        b.attempt(lambda b, x, y, shape: x, name, name)
    for _ in range(rng.randint(2, 12)):
        names = list(b.values)[2 * quantized :]
        x = names[-1] if rng.random() < 0.7 else rng.choice(names)
        makers = [conv, conv, conv, pool, resize] * (b.values[x].ndim == 4)
        b.attempt(rng.choice([*makers, move, move, combine, combine, along]), x, rng.choice(names))
    extra = [rng.choice(list(b.values)) for _ in range(rng.choice([0, 0, 1, 2]))]
    extra += [b.op("Identity", b.floats(2))] * (rng.random() < 0.1)
    outputs = [b.op("Identity", list(b.values)[-1]), *dict.fromkeys(extra)]
    return b.model(b.nodes, feeds, outputs), feeds
