"""Scalars, empty tensors, and layers on fewer axes than they usually have."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vulkite
from tests.importers.test_ops import each
from tests.support import Function, check_onnx, node, onnx_model, random, run_onnx, tensors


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


def test_indexing_with_scalars():
    functions = each(
        lambda s, v, i: s.gather(0, i),
        lambda s, v, i: s.gather(-1, i.expand(3)),
        lambda s, v, i: v.gather(0, i + 2),
        lambda s, v, i: s.scatter(0, i, 2.0),
        lambda s, v, i: s.scatter_add(0, i.expand(2), v),
        lambda s, v, i: v.scatter(0, i + 1, s),
        lambda s, v, i: s.scatter_reduce(0, i, -s, "amax"),
        lambda s, v, i: s.index_select(0, i[None]),
        lambda s, v, i: s.unfold(0, 1, 1),
        lambda s, v, i: s.flip(0),
    )
    check_exactly(functions, (), (4,), torch.tensor(0))


def test_a_scalar_has_no_rows_to_gather():
    with pytest.raises(vulkite.ModelError, match="nothing to index"):
        run_onnx(node("Gather", "x i"), {"x": np.array(1, "f"), "i": np.array(0)})


def test_what_comes_of_empty_tensors():
    weight, bias = torch.ones(2, 0), torch.randn(2)
    functions = each(
        lambda e, x: e.roll(1, 0),
        lambda e, x: e.roll(2),
        lambda e, x: (e.sum(), e.prod(), e.mean(), e.norm(), e.logsumexp(0)),
        lambda e, x: ((e > 0).all(), (e > 0).any(0)),
        lambda e, x: (F.linear(e.T, weight, bias), e.long().T @ e.long()),
        lambda e, x: F.pad(e, (1, 0, 1, 1), value=2.0),
        lambda e, x: F.scaled_dot_product_attention(x, e, e),
        lambda e, x: F.scaled_dot_product_attention(e.T, e.T, x),
        lambda e, x: torch.cdist(e.T, e.T, torch.inf),
        lambda e, x: F.adaptive_avg_pool1d(x, 0),
        lambda e, x: x.unfold(0, 0, 1),
        lambda e, x: (x[0].gather(0, e.long()), x[0].scatter(0, e.long(), 1.0)),
        lambda e, x: x.slice_scatter(e, 0, 2, 1, 2),
        lambda e, x: x.masked_scatter(x > 99, e),
        lambda e, x: (x > 0).any(dim=()),
    )
    check_exactly(functions, (0, 3), (3, 3))


def test_a_sum_over_nothing_beside_an_open_dimension():
    nodes = [node("ReduceSum", "x a", "s"), node("MatMul", "x w", "p")]
    model = onnx_model(nodes, {"x": ("n", 0)}, {"a": [1], "w": random(0, 2)}, "s p")
    total, product = vulkite.compile(model)(random(3, 0))
    assert (total.tolist(), product.tolist()) == ([[0]] * 3, [[0, 0]] * 3)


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


def test_the_onnx_mean_of_nothing():
    check_onnx(node("ReduceMean", "x a"), {"x": random(2, 0)}, {"a": [-1]})


def test_einsum_of_nothing():
    inputs = {"a": random(0, 3), "b": np.array(2, "f")}
    check_onnx(node("Einsum", "a b", equation="ij,->ij"), inputs)
