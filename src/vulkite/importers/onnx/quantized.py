"""ONNX's quantized ops. Each fused form is its float op between dequantizing and quantizing."""

from collections.abc import Callable, Sequence
from typing import Any

from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import reductions, views
from vulkite.graph.node import FLOAT32, UINT8, Node, constant
from vulkite.importers import layers, pointwise
from vulkite.importers.onnx import arithmetic, network
from vulkite.importers.onnx.table import choice, dtype_of, lowers


def _refuse_blocks(block_size: int) -> None:
    if block_size:
        raise UnsupportedError("grouped scales are unsupported; quantize per tensor or per channel")


@lowers("QuantizeLinear com.microsoft.QuantizeLinear")
def quantize(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Node:
    _refuse_blocks(block_size)
    dtype = zero_point.dtype if zero_point else dtype_of(output_dtype) if output_dtype else UINT8
    scale, zero_point = layers.quantization_parameters(x, scale, zero_point, axis, dtype)
    return ew.quantize(
        x if x.dtype.kind == "f" else ew.cast(x, scale.dtype), scale, zero_point, dtype
    )


@lowers("DequantizeLinear com.microsoft.DequantizeLinear")
def dequantize(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    _refuse_blocks(block_size)
    scale = ew.cast(scale, dtype_of(output_dtype)) if output_dtype else scale
    return ew.dequantize(x, *layers.quantization_parameters(x, scale, zero_point, axis, x.dtype))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Node) -> list[Node]:
    low, high = (views.reshape(end, ()) for end in layers.dynamic_range(x, range(x.rank)))
    scale = ew.where(high > low, (high - low) / 255, 1)
    zero_point = ew.quantize(-low, scale, constant(0), UINT8)
    return [ew.quantize(x, scale, zero_point, UINT8), scale, zero_point]


def _unscaled(x: Node, zero_point: Node | None, axis: int) -> Node:
    return dequantize(x, constant(1, FLOAT32), zero_point, axis)


@lowers("ConvInteger")
def conv_integer(
    x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None, **attributes: Any
) -> Node:
    return layers.exact_sums(
        network.conv(_unscaled(x, x_zero, 1), _unscaled(w, w_zero, 0), **attributes)
    )


@lowers("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return layers.exact_sums(reductions.matmul(_unscaled(a, a_zero, -2), _unscaled(b, b_zero, -1)))


def _operand(triple: Sequence[Any], axis: int) -> Node:
    x, scale, zero_point = triple
    return dequantize(x, scale, zero_point, axis)


@lowers("QLinearConv")
def quantized_conv(*inputs: Any, **attributes: Any) -> Node:
    x, weight = dequantize(*inputs[:3]), _operand(inputs[3:6], axis=0)
    bias = None
    if len(inputs) > 8 and inputs[8] is not None:
        bias = dequantize(inputs[8], inputs[1] * inputs[4], axis=0)
    return quantize(network.conv(x, weight, bias, **attributes), *inputs[6:8])


@lowers("QLinearMatMul")
def quantized_matmul(*inputs: Any) -> Node:
    a, b = _operand(inputs[:3], axis=-2), _operand(inputs[3:6], axis=-1)
    return quantize(reductions.matmul(a, b), *inputs[6:8])


@lowers("com.microsoft.QGemm")
def quantized_gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Node:
    bias, scale, zero_point = (*inputs[6:], None, None, None)[:3]
    a, b = dequantize(*inputs[:3]), _operand(inputs[3:6], axis=1 - transB)
    bias = bias and ew.cast(bias, FLOAT32) * (inputs[1] * inputs[4])
    y = arithmetic.gemm(a, b, bias, alpha, alpha, transA, transB)
    return y if scale is None else quantize(y, scale, zero_point)


def _requantized(y: Node, like: Node, scale: Node, zero_point: Node | None = None) -> Node:
    return quantize(y, scale, zero_point or constant(0, like.dtype))


def _between(function: Callable[..., Node], operands: int) -> Callable[..., Node]:
    """Inputs are (value, scale, zero point) for each operand, then the result's scale and zero."""

    def lower(*inputs: Any, channels_last: int = 0, **attributes: Any) -> Node:
        choice("channels_last", channels_last, 0)
        values = [dequantize(*inputs[at : at + 3]) for at in range(0, 3 * operands, 3)]
        return _requantized(function(*values, **attributes), inputs[0], *inputs[3 * operands :])

    return lower


for _name, _function, _operands in (
    ("Add", ew.add, 2),
    ("Mul", ew.mul, 2),
    ("Sigmoid", pointwise.sigmoid, 1),
    ("LeakyRelu", pointwise.leaky_relu, 1),
    ("AveragePool", network.average_pool, 1),
    ("GlobalAveragePool", network.global_average_pool, 1),
):
    lowers(f"com.microsoft.QLinear{_name}")(_between(_function, _operands))


@lowers("com.microsoft.QLinearSoftmax")
def quantized_softmax(*inputs: Any, **attributes: Any) -> Node:
    # Its own `opset` attribute says which Softmax it stands for.
    return _between(network.softmax, 1)(*inputs, **attributes)


@lowers("com.microsoft.QLinearConcat")
def quantized_concat(scale: Node, zero_point: Node, *inputs: Any, axis: int) -> Node:
    parts = [dequantize(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return quantize(views.concat(parts, axis), scale, zero_point)


@lowers("com.microsoft.QLinearWhere")
def quantized_where(condition: Node, *inputs: Any) -> Node:
    return _between(lambda a, b: ew.where(condition, a, b), 2)(*inputs)
