"""Scalars, empty tensors, and layers on fewer axes than they usually have."""

import numpy as np
import pytest
import torch

import vulkite
from tests.support import Function, check_onnx, node, random, run_onnx, tensors
from tests.test_ops import each


def check_exactly(function, *inputs):
    """As `check`, where NaN and infinity may be the right answer."""
    inputs = tensors(*inputs)
    actual = vulkite.compile(Function(function), inputs)(*inputs)
    torch.testing.assert_close(actual, function(*inputs), equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (1, 5), (3, 5)])
def test_variance_without_degrees_of_freedom(shape):
    functions = each(
        lambda x: x.var(0),
        lambda x: x.std(0, correction=3),
        lambda x: x.var(0, correction=4.5, keepdim=True),
        lambda x: torch.var_mean(x, -1, correction=0),
    )
    check_exactly(functions, shape)


def test_sorting_a_scalar():
    functions = each(
        lambda x: tuple(x.topk(1)),
        lambda x: tuple(x.sort(0)),
        lambda x: tuple(x.sort(stable=True, descending=True)),
        torch.argsort,
    )
    check_exactly(functions, ())


@pytest.mark.parametrize("shape", [(6,), (1,), (0,), (4, 1)])
def test_batch_norm_of_one_channel(shape):
    vectors = {name: np.abs(random(1, seed=seed)) for seed, name in enumerate("sbmv")}
    check_onnx(node("BatchNormalization", "x s b m v"), {"x": random(*shape)}, vectors)


def test_a_scale_may_not_add_axes():
    with pytest.raises(vulkite.ModelError, match=r"\[1, 3\] does not fit \[3\]"):
        run_onnx(node("LayerNormalization", "x s"), {"x": random(3)}, {"s": random(1, 3)})


def test_the_bounds_of_a_clip_add_no_axes():
    check_onnx(
        node("Clip", "x a b"), {"x": np.array(5, "f"), "a": random(1)}, {"b": np.ones(1, "f")}
    )


def test_einsum_of_nothing():
    inputs = {"a": random(0, 3), "b": np.array(2, "f")}
    check_onnx(node("Einsum", "a b", equation="ij,->ij"), inputs)
