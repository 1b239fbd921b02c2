"""Ops on types that they seldom meet, such as integer tensors with float attributes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

import vulkite
from tests.importers.test_ops import each
from tests.support import check, check_onnx, integers, node, onnx_model, run_onnx


def check_by_reference(nodes, inputs, opset=21):
    """For valid ops that ONNX Runtime has no kernel for."""
    [expected] = ReferenceEvaluator(onnx_model(nodes, inputs, opset=opset)).run(None, inputs)
    np.testing.assert_array_equal(run_onnx(nodes, inputs, opset=opset), expected, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_shrink_keeps_its_fractions(dtype):
    x = np.arange(-12, 13).astype(dtype)
    options = [(1.5, 1.5), (-2.5, 2.0), (3.0, -1.5), (0.25, 300.0), (20.0, 1.0)]
    nodes = [
        node("Shrink", source, f"{source}{i}", bias=bias, lambd=lambd)
        for source in "xc"
        for i, (bias, lambd) in enumerate(options)
    ]
    check_onnx(nodes, {"x": x}, {"c": x}, " ".join(each.output[0] for each in nodes))


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 1.0), (1.0, 0.5), (1.5, -2.5), (2.0, -3.0)])
def test_gemm_keeps_its_fractions(alpha, beta):
    shapes = {"a": (3, 4), "b": (4, 2), "c": (2,)}
    inputs = {name: integers(np.int8, *shape).astype(np.int32) for name, shape in shapes.items()}
    check_by_reference(node("Gemm", "a b c", alpha=alpha, beta=beta), inputs)


def test_erf_of_integers():
    check_by_reference(node("Erf", "x"), {"x": np.int64([-20, -1, 0, 1, 2, 20])}, opset=9)


def test_bounds_beyond_the_type_clip_nothing():
    clip = node("Clip", "x", min=-1.5, max=3e38)
    assert run_onnx(clip, {"x": np.uint8([0, 7, 255])}, opset=10).tolist() == [0, 7, 255]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_whole_float_exponent_is_exact(dtype):
    x, p = np.array([6, 5, -7, 49, 10, 2, -1], dtype), np.float32([9, 9, 9, 0.5, 2.5, -1, -3])
    check_onnx(node("Pow", "x p"), {"x": x, "p": p})


def test_the_mean_of_integers_whose_sum_overflows():
    check_onnx(node("ReduceMean", "x a"), {"x": integers(np.int32, 8, 5)}, {"a": [1]})


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("Sqrt", "int32"), ("LeakyRelu", "int8"), ("Neg", "bool"), ("BitwiseNot", "float32")],
)
def test_a_type_that_the_op_is_not_defined_for(op, dtype):
    with pytest.raises(vulkite.ModelError, match=f"does not define it for {dtype}"):
        run_onnx(node(op, "x"), {"x": np.ones(3, dtype)})


def test_arithmetic_on_booleans():
    functions = each(
        lambda x, y, at: x.sign(),
        lambda x, y, at: (x.add(y, alpha=False), x.add(y)),
        lambda x, y, at: x.scatter_add(0, at, y),
        lambda x, y, at: [x.scatter_reduce(0, at, y, how) for how in ("amax", "amin", "prod")],
        lambda x, y, at: x.index_put((at[:, 0],), y, accumulate=True),
        lambda x, y, at: x.index_put((y,), torch.tensor(True), accumulate=True),
    )
    check(functions, torch.rand(3, 9) < 0.5, torch.rand(3, 9) < 0.5, torch.randint(3, (3, 9)))


def test_averages_of_integers_are_truncated_once():
    functions = each(
        lambda x: F.avg_pool1d(x[0], 3),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool3d(x, 2),
    )
    check(functions, torch.randint(-99, 99, (1, 2, 6, 7)))


@pytest.mark.parametrize("span", [(2.1, -2.9, -1.0), (0.5, 4, 1.5), (0.9, 3.5, 1)])
def test_a_range_of_integers_with_fractional_bounds(span):
    check(lambda x: x + torch.arange(*span, dtype=torch.int64), torch.tensor(1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_sums_overflow_their_type_before_they_are_used(dtype):
    functions = each(
        lambda x: x.sum(0, dtype=dtype) + 0.5,
        lambda x: x.prod(0, dtype=dtype) + 0.5,
        lambda x: x.cumsum(0, dtype=dtype) + 0.5,
        lambda x: F.linear(x, x, x[:, 0]) + 0.5,
    )
    check(functions, torch.randint(2**15, (5, 6)).to(dtype))


def test_convolving_wide_integers_is_refused():
    with pytest.raises(vulkite.UnsupportedError, match="convolving int64"):
        check(lambda x: F.conv2d(x, x), torch.ones(1, 1, 2, 2, dtype=torch.int64))
