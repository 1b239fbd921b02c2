"""Inputs and constants, for either framework."""

import numpy as np

SIZES = [1, 1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17, 24, 33]
HEAD_WIDTHS = [1, 4, 8, 8, 20, 64, 128, 129, 160]
# Not -1e4: a sum with it keeps a few of a score's bits, which any rounding may tip over.
MASK_FILLS = [-np.inf, -np.inf, -1e9, float(np.finfo(np.float32).min), -100.0]
NON_FINITE = [np.nan, np.inf, -np.inf]
LARGEST = 40_000
PICKS = 6  # The length of the integer input, from which indices and masks are worked out.


def pair(rng, *choices):
    return rng.choice(choices), rng.choice(choices)


def normal(rng, shape):
    return np.asarray(np.random.default_rng(rng.getrandbits(32)).standard_normal(shape, np.float32))


def is_ordinary(x):
    """Whether any op can follow, with no cancellation or overflow to spoil the comparison."""
    return bool((abs(x) < 100).all())


def broadcasting_shape(rng, shape):
    """Any shape that broadcasts with `shape`, and may widen it in rank or size."""
    axis = rng.choice([1, len(shape) - 1, rng.randrange(len(shape) or 1)])
    one_axis = [n if at == axis else 1 for at, n in enumerate(shape)]
    some_axes = [rng.choice([1, n]) for n in shape]
    chosen = rng.choice([one_axis, one_axis, one_axis, some_axes, shape, [1] * len(shape)])
    if rng.random() < 0.4:
        chosen = [rng.choice([own, 3]) if n == 1 else own for own, n in zip(chosen, shape)]
    if rng.random() < 0.1:
        return (rng.choice([1, 2]), *chosen)
    return tuple(chosen[rng.choice([0, 1, 1, rng.randint(0, len(shape))]) :])


def vector_shape(rng, shape, axis):
    """One value for each place along `axis`. If that has one place, they may widen it."""
    length = shape[axis] if shape[axis] > 1 else rng.choice([1, 3, 3])
    return (length, *[1] * (len(shape) - 1 - axis % len(shape)))


def constant(rng, shape, extreme):
    """Values that are harmless as divisors, unless some are zero or `extreme`."""
    values = normal(rng, shape)
    values = np.copysign(0.5 + np.abs(values), rng.choice([values, values, 1, -1]))
    special = [1e5 * values, 1e12 * values, 1e30 * values, 1e-30 * values, 0, *NON_FINITE]
    replaced = normal(rng, shape) > rng.choice([-9, 0, 1])
    other = rng.choice(special if extreme else [values] * 4 + [0, 1, -1])
    return np.where(replaced, other, values).astype(np.float32)


def input_shapes(rng, is_open):
    """Two inputs' declared shapes, with names for open sizes, and values for those names.

    The first two sets of values differ in every size, and every op is tried on them.
    """
    shape = [rng.choice([1, 1, 2, 3]), *(rng.choice(SIZES) for _ in range(3))]
    if rng.random() < 0.25:  # A pass can then mistake one axis for another.
        shape[1:] = [rng.choice([3, 4, 8])] * 3
    shape[0] = shape[0] if np.prod(shape) < LARGEST else 1
    if is_open:
        names = rng.choice(["w", "w", "h", "hw", "hw", "nhw", "nw", "n", "cw"])
        shape = [name if name in names else min(n, 8) for name, n in zip("nchw", shape)]
    second = [rng.choice([n, n, 1]) for n in shape]
    if not is_open:
        return shape, second, [{}]
    pairs = {name: rng.sample(range(2, 5) if name == "n" else range(6, 25), 2) for name in names}
    sizes = [{name: both[i] for name, both in pairs.items()} for i in range(2)]
    sizes += [sizes[0] | {name: 1} for name in names]
    for choices in range(1, 5), range(2, 12), range(2, 48), range(24, 72):
        sizes.append({name: rng.choice(range(1, 4) if name == "n" else choices) for name in names})
    return shape, second, sizes


def inputs_at(rng, shapes, sizes):
    """The float inputs, and then small integers."""
    floats = [normal(rng, [sizes.get(n, n) for n in shape]) for shape in shapes]
    return [*floats, np.int64([rng.randrange(6) for _ in range(PICKS)])]


def with_other_picks(rng, inputs):
    """Calls whose integers reach an axis's ends and pass them, or wrap round in 32 bits."""
    *floats, picks = inputs
    near = [
        -1,
        -2,
        *(n + step for size in floats[0].shape for n in (size, -size) for step in (-1, 0)),
    ]
    far = [1000, -1000, 2**31, 2**32, 2**32 + 1, -(2**32), -(2**40)]
    at = np.arange(PICKS) == rng.randrange(PICKS)
    strays = rng.choice(near), rng.choice(near), rng.choice(far)
    return [[*floats, each] for each in (picks * 0, *(np.where(at, n, picks) for n in strays))]


def nudged(inputs):
    """Each float moved by a rounding or two, to find graphs that magnify such errors."""
    noise = np.random.default_rng(0)
    return [
        np.float32(x * noise.normal(1, 2**-23, x.shape)) if x.dtype.kind == "f" else x
        for x in inputs
    ]


def with_one(rng, inputs, value):
    """The same inputs, with `value` somewhere in the first."""
    first = inputs[0].copy()
    first.flat[rng.randrange(first.size)] = value
    return [first, *inputs[1:]]


def menus(rng, ordinary, special, open_sizes):
    """For each of a graph's blocks, the makers to choose it from. `special` has several lists."""
    if not open_sizes and rng.random() < 0.25:
        return [ordinary] * rng.randint(2, 10)
    chosen = [open_sizes] * rng.randint(1, 3) if open_sizes else rng.choices(special, k=2)
    chosen += [
        rng.choice([ordinary, ordinary, rng.choice(special)]) for _ in range(rng.randrange(3))
    ]
    return rng.sample(chosen, len(chosen))
