"""The ops of PT2E graphs, and the 8-bit affine ops of torchao's `quantize_`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import reductions, views
from vulkite.graph.node import FLOAT32, INT32, DType, Node, constant
from vulkite.importers import layers
from vulkite.importers.torch.table import GROUPED, Expected, dtype_of, lowers

Parameter = Node | float


def _limits(low: int | None, high: int | None, dtype: DType) -> tuple[int, int]:
    whole = np.iinfo(dtype)
    low, high = int(whole.min) if low is None else low, int(whole.max) if high is None else high
    if not whole.min <= low < high <= whole.max:
        raise ModelError(f"the range {low} to {high} does not suit {dtype}")
    if (bits := (high - low).bit_length()) < 7:
        raise UnsupportedError(f"{bits}-bit quantization is unsupported; use 8 bits")
    return low, high


def _parameters(
    x: Node, scale: Parameter, zero_point: Parameter | None, axis: int, stored: DType
) -> tuple[Node, Node]:
    scale, zero = (v if isinstance(v, Node) else constant(v or 0) for v in (scale, zero_point))
    return layers.quantization_parameters(x, ew.cast(scale, FLOAT32), zero, axis, stored)


@lowers("quantized_decomposed::quantize_per_channel")
def quantize(
    x: Node,
    scale: Parameter,
    zero_point: Parameter,
    axis: int,
    low: Any,
    high: Any,
    dtype: torch.dtype,
) -> Node:
    stored = dtype_of(dtype)
    return ew.quantize(
        x, *_parameters(x, scale, zero_point, axis, stored), stored, _limits(low, high, stored)
    )


@lowers("quantized_decomposed::dequantize_per_channel")
def dequantize(
    x: Node,
    scale: Parameter,
    zero_point: Parameter,
    axis: int,
    low: Any,
    high: Any,
    dtype: Any,
    *,
    out_dtype: Any = None,
) -> Node:
    _limits(low, high, x.dtype)
    return ew.dequantize(x, *_parameters(x, scale, zero_point, axis, x.dtype))


@lowers(
    "quantized_decomposed::quantize_per_tensor.default "
    "quantized_decomposed::quantize_per_tensor.tensor"
)
def quantize_per_tensor(
    x: Node, scale: Parameter, zero_point: Parameter, *range_and_type: Any
) -> Node:
    return quantize(x, scale, zero_point, 0, *range_and_type)


@lowers(
    "quantized_decomposed::dequantize_per_tensor.default "
    "quantized_decomposed::dequantize_per_tensor.tensor"
)
def dequantize_per_tensor(
    x: Node, scale: Parameter, zero_point: Parameter, *range_and_type: Any, out_dtype: Any
) -> Node:
    return dequantize(x, scale, zero_point, 0, *range_and_type)


def _chosen(
    x: Node, axes: Sequence[int], symmetric: bool, low: int, high: int, least: float
) -> list[Node]:
    """A scale and zero point that cover the values along `axes`."""
    lowest, highest = layers.dynamic_range(x, axes)
    if symmetric:
        scale = ew.maximum(ew.maximum(-lowest, highest) / ((high - low) / 2), least)
        return [scale, views.expand(constant(int((high + low + 1) / 2), INT32), scale.shape)]
    scale = ew.maximum((highest - lowest) / (high - low), least)
    return [scale, ew.cast(ew.clamp(low - ew.apply("round", lowest / scale), low, high), INT32)]


@lowers("quantized_decomposed::choose_qparams.tensor")
def choose_per_tensor(x: Node, low: int, high: int, least: float, dtype: Any) -> list[Node]:
    return [views.reshape(each, [1]) for each in _chosen(x, range(x.rank), False, low, high, least)]


def _block_axes(x: Node, block: Sequence[int]) -> list[int]:
    if any(length not in (1, size) for length, size in zip(block, x.shape)):
        raise UnsupportedError(GROUPED)
    return [axis for axis, length in enumerate(block) if length != 1]


def _block_parameters(
    x: Node, block: Sequence[int], scale: Node, zero_point: Node | None
) -> list[Node]:
    shared = _block_axes(x, block)
    layers.check_scale(scale)
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    return [
        views.reshape(each, shape if each.size != 1 else ())
        for each in (scale, zero_point or constant(0))
    ]


@lowers("torchao::choose_qparams_affine")
def choose_affine(
    x: Node,
    mapping: str,
    block: Sequence[int],
    dtype: Any,
    low: Any,
    high: Any,
    least: float | None,
    *_: Any,
    like: Expected,
) -> list[Node]:
    if mapping not in ("SYMMETRIC", "ASYMMETRIC"):
        raise UnsupportedError(f"mapping {mapping} is unsupported")
    limits = _limits(low, high, dtype_of(dtype))
    least = float(np.finfo(x.dtype).eps) if least is None else least
    chosen = _chosen(x, _block_axes(x, block), mapping == "SYMMETRIC", *limits, least)
    return [views.reshape(each, like.shape) for each in chosen]


@lowers("torchao::quantize_affine")
def quantize_affine(
    x: Node,
    block: Sequence[int],
    scale: Node,
    zero_point: Node | None,
    dtype: Any,
    low: Any,
    high: Any,
) -> Node:
    scale, zero_point = _block_parameters(x, block, scale, zero_point)
    return ew.quantize(x, scale, zero_point, dtype_of(dtype), _limits(low, high, dtype_of(dtype)))


@lowers("torchao::dequantize_affine")
def dequantize_affine(
    x: Node,
    block: Sequence[int],
    scale: Node,
    zero_point: Node | None,
    dtype: Any,
    low: Any,
    high: Any,
    output_dtype: Any = None,
) -> Node:
    _limits(low, high, x.dtype)
    return ew.dequantize(x, *_block_parameters(x, block, scale, zero_point))


@lowers("_int_mm")
def integer_product(a: Node, b: Node) -> Node:
    a, b = (ew.dequantize(x, constant(1, FLOAT32), constant(0)) for x in (a, b))
    return layers.exact_sums(reductions.matmul(a, b))
