"""Random choices that are made on a block's first run, and repeated on every later one.

A block is then plain PyTorch, `block(d, x, y)`, that runs in any precision, at any size, or traced.
"""

import numpy as np
import torch

from tests.random_graphs import values
from tests.random_graphs.pytorch.layers import weight


def in_float32(block):
    """Marks a block whose meaning depends on rounding, so that float64 is no reference for it."""
    block.in_float32 = True
    return block


class Draws:
    def __init__(self, rng, block):
        self.rng, self.block, self.made = rng, block, []
        self.suits_fp16, self.reads_picks = True, False
        self.branches = False  # Whether Python takes another path at some sizes.
        self.may_stray = False  # Whether an index may be out of range.
        self.defines_nan = True  # Whether PyTorch's way with a NaN input is more than an accident.

    def run(self, x, y, picks):
        """The block's result, and then any values from its middle that leave it too."""
        self.at, self.taps, self._picks = 0, [], picks
        self.dtype = torch.float32 if hasattr(self.block, "in_float32") else x.dtype
        result = self.block(self, self._cast(x, self.dtype), self._cast(y, self.dtype))
        return [self._cast(each, x.dtype) for each in (result, *self.taps)]

    @staticmethod
    def _cast(x, dtype):
        return x if x.dtype == dtype or not x.is_floating_point() else x.to(dtype)

    @property
    def picks(self):
        """The model's integer input."""
        self.reads_picks = True
        return self._picks

    def once(self, make):
        if self.at == len(self.made):
            made = make(self.rng)
            self.made.append(
                torch.tensor(made) if isinstance(made, np.ndarray | np.bool_) else made
            )
        made, self.at = self.made[self.at], self.at + 1
        return self._cast(made, self.dtype) if torch.is_tensor(made) else made

    def choice(self, *options):
        return options[self.once(lambda rng: rng.randrange(len(options)))]

    def either(self, *functions):
        return self.choice(*functions)()

    def usually(self, usual, *near_misses):
        return self.choice(*near_misses) if self.chance(0.15) else usual

    def chance(self, share):
        return self.once(lambda rng: rng.random() < share)

    def axis(self, x):
        return self.choice(*range(x.ndim))

    def size(self, *others):
        """A fixed size, which may be what one of `others` was on the first run."""
        return self.once(lambda rng: rng.choice([rng.choice(values.SIZES), *others]))

    def weight(self, *shape):
        return self.once(lambda _: weight(*shape))

    def normal(self, *shape):
        return self.once(lambda rng: values.normal(rng, shape))

    def broadcasting(self, x, extreme=False):
        """A constant to combine with `x`."""
        return self._constant(
            self.once(lambda rng: values.broadcasting_shape(rng, x.shape)), extreme
        )

    def vector(self, x, axis):
        """A constant that varies along one axis of `x`."""
        shape, extreme = (
            self.once(lambda rng: values.vector_shape(rng, x.shape, axis)),
            self.chance(0.15),
        )
        return self._constant(shape, extreme)

    def _constant(self, shape, extreme):
        self.suits_fp16 &= not extreme
        return self.once(lambda rng: values.constant(rng, shape, extreme))

    def swapped(self, function, a, b):
        """Now and then, with its operands in the other order."""
        return function(b, a) if self.chance(0.25) else function(a, b)

    def tap(self, x):
        """Now and then, `x` is an output too, or has another consumer."""
        if self.chance(0.07):
            self.taps.append(self.either(lambda: x, lambda: -x, lambda: x.flip(-1)))
        return x
