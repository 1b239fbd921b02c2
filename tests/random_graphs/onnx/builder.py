"""Adding blocks to a graph. Each is tried in ONNX Runtime, which gives the next one real shapes.

A quantized graph has scales that are powers of two. Its arithmetic is then exact in any order, so
it can also hold ops that a rounding would tip over, such as ArgMax.
"""

import numpy as np

from tests.random_graphs import values
from tests.random_graphs.onnx.reference import REJECTIONS, Referee
from tests.support import node, onnx_model


class Builder:
    def __init__(self, rng, quantized, trials):
        """Each block must work on each set of inputs in `trials`."""
        self.rng, self.quantized = rng, quantized
        self.data = np.random.default_rng(rng.randrange(1 << 16))
        self.trials = [dict(zip(["a", "b", "picks"], inputs)) for inputs in trials]
        self.nodes, self.constants, self.tried = [], {}, 0
        self.usable = ["a", "b"]  # Values that a block may read,
        self.ends = []  # and those that must be outputs.
        self.suits_fp16 = True

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value)
        return name

    def op(self, op, *inputs, outputs=1, **attributes):
        """An input is a value's name, or a constant. Gives the last output's name."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(node(op, " ".join(inputs), " ".join(names), **attributes))
        return names[-1]

    def either(self, *functions):
        return self.rng.choice(functions)()

    def usually(self, usual, *near_misses):
        return self.rng.choice(near_misses) if self.rng.random() < 0.15 else usual

    def swapped(self, op, x, y):
        """Now and then, with its operands in the other order."""
        return self.op(op, y, x) if self.rng.random() < 0.25 else self.op(op, x, y)

    def tap(self, x):
        """Now and then, `x` is an output too, or has another consumer."""
        if self.rng.random() < 0.07:
            self.ends.append(self.either(lambda: x, lambda: self.op("Neg", x)))
            self.suits_fp16 &= not self.quantized  # It is not rounded, so it would not be exact.
        return x

    def size(self, x, axis):
        """One of the sizes of `x`, as a vector that the graph works out."""
        return self.op("Gather", self.op("Shape", x), [axis])

    def shape(self, x):
        """On the first trial."""
        return self._tried(x)[0][x].shape

    def floats(self, *shape):
        drawn = self.data.standard_normal(shape, np.float32)
        return np.asarray(np.round(drawn * 16) / 16 if self.quantized else drawn, np.float32)

    def broadcasting(self, x, extreme=False):
        """A constant to combine with `x`."""
        return self._constant(values.broadcasting_shape(self.rng, self.shape(x)), extreme)

    def vector(self, x, axis):
        """A constant that varies along one axis of `x`."""
        extreme = self.rng.random() < 0.15 and not self.quantized
        return self._constant(values.vector_shape(self.rng, self.shape(x), axis), extreme)

    def _constant(self, shape, extreme):
        self.suits_fp16 &= not extreme
        drawn = values.constant(self.rng, shape, extreme)
        return np.asarray(np.round(drawn * 2) / 2, np.float32) if self.quantized else drawn

    def weight(self, *shape, axis=0):
        scale = (np.prod(shape) / max(shape[axis], 1) + 1) ** -0.5
        if not self.quantized:
            return self.floats(*shape) * np.float32(scale)
        axis = self.usually(axis, *range(len(shape)))  # Scales may then differ within a sum.
        count = self.rng.choice([(), (shape[axis],)])
        scales = 2.0 ** (np.round(np.log2(scale / 64)) + self.data.integers(-1, 1, count))
        dtype, middle = self.rng.choice([(np.int8, 0), (np.int8, 0), (np.uint8, 128)])
        zero = middle + self.data.integers(-3, 4, count) * self.rng.choice([0, 0, 1])
        steps = (middle + self.data.integers(-127, 128, shape)).astype(dtype)
        return self.op("DequantizeLinear", steps, np.float32(scales), dtype(zero), axis=axis)

    def grid(self):
        """A scale and a zero point."""
        scale = np.float32(2.0 ** self.rng.choice([-5, -4, -3]))
        zeros = [np.int8(0), np.int8(-128), np.int8(7), np.uint8(0), np.uint8(131)]
        return scale, self.rng.choice(zeros)

    def rounded(self, x, *grid, **axis):
        if not self.quantized:
            return x
        grid = grid or self.grid()
        return self.op(
            "DequantizeLinear", self.op("QuantizeLinear", x, *grid, **axis), *grid, **axis
        )

    def attempt(self, make, x, y):
        """Whether the block was kept."""
        ends, suits_fp16 = len(self.ends), self.suits_fp16
        try:
            name = self.rounded(make(self, x, y, self.trials[0][x].shape))
            found = self._tried(name)
        except (IndexError, ValueError, *REJECTIONS):
            found = []
        results = [each[name] for each in found]
        if not results or not all(0 < y.size < values.LARGEST and y.ndim <= 6 for y in results):
            del self.nodes[self.tried :], self.ends[ends:]
            self.suits_fp16 = suits_fp16
            return False
        for trial, result in zip(self.trials, results):
            trial[name] = result
        (self.usable if all(map(values.is_ordinary, results)) else self.ends).append(name)
        self.tried = len(self.nodes)
        return True

    def _tried(self, name):
        """For each trial, the values of the block so far."""
        if name in self.trials[0]:
            return self.trials
        found = []
        for trial in self.trials:
            referee = Referee(self._model(self.nodes[self.tried :], trial, [name]))
            found.append(referee.values(trial.values()))
            if not referee.is_sound(found[-1]):
                raise ValueError
        return found

    def model(self, inputs, outputs):
        """With only the nodes that `outputs` need."""
        needed, nodes = set(outputs), []
        for each in reversed(self.nodes):
            if needed.intersection(each.output):
                needed.update(each.input)
                nodes.insert(0, each)
        return self._model(nodes, inputs, outputs)

    def _model(self, nodes, inputs, outputs):
        used = {name for each in nodes for name in each.input}
        constants = {name: x for name, x in self.constants.items() if name in used}
        return onnx_model(nodes, inputs, constants, " ".join(outputs))
