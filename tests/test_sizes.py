import random

import pytest

from vulkite import sizes

H, W = sizes.dimension("H"), sizes.dimension("W")


def grow(rng, depth):
    """A random expression, and a function that computes it with plain integers."""
    if depth == 0:
        number = rng.randint(-9, 9)
        return rng.choice([(H, lambda h, w: h), (W, lambda h, w: w), (number, lambda h, w: number)])
    (a, plain_a), (b, plain_b) = grow(rng, depth - 1), grow(rng, depth - 1)
    n = rng.choice([1, 2, 3, 4, 8, 12])
    return rng.choice(
        [
            (a + b, lambda *v: plain_a(*v) + plain_b(*v)),
            (a * n - b, lambda *v: plain_a(*v) * n - plain_b(*v)),
            (a * b, lambda *v: plain_a(*v) * plain_b(*v)),
            (a // n, lambda *v: plain_a(*v) // n),
            (a % n, lambda *v: plain_a(*v) % n),
            (a // (W * n), lambda *v: plain_a(*v) // (v[1] * n)),
            (a % (W + n), lambda *v: plain_a(*v) % (v[1] + n)),
            (sizes.minimum(a, b), lambda *v: min(plain_a(*v), plain_b(*v))),
            (sizes.maximum(a, b), lambda *v: max(plain_a(*v), plain_b(*v))),
        ]
    )


def test_simplifying_never_changes_a_value_or_breaks_its_bounds():
    rng = random.Random(0)
    for _ in range(600):
        expr, plain = grow(rng, 4)
        for h, w in (1, 1), (7, 2), (rng.randint(1, 99), rng.randint(1, 99)):
            low, high = sizes.bounds(expr)
            assert low <= plain(h, w) <= high
            for form in expr, sizes.cheapest_form(expr):
                assert sizes.evaluate(form, {"H": h, "W": w}) == plain(h, w), form


def test_ravel_cancels_unravel():
    position, shape = sizes.variable(1, None, 0, 10**6), [3, H, W, 8]
    assert sizes.cheapest_form(sizes.ravel(sizes.unravel(position, shape), shape)) == position


def test_nested_halving_is_one_division():
    assert sizes.ceil_div(sizes.ceil_div(H, 2), 2) == sizes.ceil_div(H, 4)


def test_an_open_size_has_no_truth_value():
    with pytest.raises(TypeError, match="not known"):
        bool(H)
