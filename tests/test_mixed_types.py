"""ONNX ops whose float attributes or operands meet integer tensors."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import check_onnx, integers, node, onnx_model, run_onnx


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
