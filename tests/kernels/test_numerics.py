"""Elementwise ops at the ends of their ranges, where a GPU's own functions give up."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vulkite
from tests.importers.test_ops import each
from tests.support import Function

pytestmark = pytest.mark.kernels
EXTREMES = torch.tensor(
    [0, 1e-30, 1e-8, 1e-3, 0.1, 0.24, 0.5, 0.999, 1, 2, 3, 20, 89.2, 1e5, 3e7, 1e20, 3e37, np.inf]
)
EXTREMES = torch.cat([EXTREMES, -EXTREMES, torch.tensor([np.nan])])


def assert_each_is_close(functions, *inputs):
    results = vulkite.compile(Function(each(*functions)), inputs)(*inputs)
    for function, ours in zip(functions, results, strict=True):
        exact = function(*(x.double() for x in inputs)).float()
        np.testing.assert_allclose(ours, exact, 2e-5, 1e-6, err_msg=str(function))


def test_extreme_values():
    names = "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh erf expm1 log1p sigmoid"
    assert_each_is_close([F.silu, *(getattr(torch, name) for name in names.split())], EXTREMES)
    functions = torch.fmod, torch.fmax, torch.fmin, torch.pow, torch.hypot, torch.atan2
    assert_each_is_close(functions, *torch.cartesian_prod(EXTREMES, EXTREMES).T.contiguous())


def test_whole_quotients_are_those_of_pytorch():
    tenths = torch.arange(-40, 40) * 0.1
    a, b = torch.cartesian_prod(tenths, tenths).T.contiguous()
    function = each(
        torch.floor_divide, torch.remainder, lambda a, b: a.div(b, rounding_mode="trunc")
    )
    for ours, theirs in zip(vulkite.compile(Function(function), (a, b))(a, b), function(a, b)):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("descending", [True, False])
def test_nan_sorts_above_infinity(descending):
    def order(x):
        return [y.sort(stable=True, descending=descending).indices for y in (x, EXTREMES * 1)]

    x = EXTREMES.repeat(2)
    assert all(map(torch.equal, vulkite.compile(Function(order), x)(x), order(x)))


@pytest.mark.parametrize(
    "function", [lambda x: x - x, lambda x: x.softmax(1), lambda x: F.layer_norm(x, [1])]
)
def test_a_value_less_itself_is_zero_only_if_finite(function):
    x = torch.tensor([[-3.0], [torch.inf], [torch.nan], [-torch.inf]])
    np.testing.assert_array_equal(vulkite.compile(Function(function), (x,))(x), function(x))
