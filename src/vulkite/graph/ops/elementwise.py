"""Ops whose every result comes from the operands' elements at its own index."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph.node import Op, require
from vulkite.sizes import Expr, Shape


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        long = sorted((size for size in column if size != 1), key=lambda s: isinstance(s, Expr))
        for size in long[1:]:
            listing = " and ".join(str(list(shape)) for shape in shapes)
            if isinstance(size, Expr) and size.bounds[1] == 1 and sizes.bounds(long[0])[0] > 1:
                raise UnsupportedError(f"the open size {size} cannot broadcast from 1")
            require(size, "==", long[0], f"shapes {listing} do not broadcast")
        result.append(long[0] if long else 1)
    return tuple(reversed(result))


class Elementwise(Op):
    """Its operands broadcast."""


class Where(Elementwise):
    pass


@dataclass(frozen=True)
class Cast(Elementwise):
    rounds: bool  # Kernels compute fp16 in fp32, so otherwise no range or digit is lost.


class ExactSums(Cast):
    """A quantized layer's sums as integers, as ONNX's ConvInteger gives them."""


@dataclass(frozen=True)
class Quantize(Elementwise):
    limits: tuple[int, int]


class Dequantize(Elementwise):
    pass


@dataclass(frozen=True)
class Copy(Elementwise):
    """Its result is always stored, with `axis` innermost."""

    axis: int


class Primitive(Elementwise):
    """`fold` is what it means. `kernels.access.computed` gives its form on the GPU."""

    fold: Callable[..., Any]


def _truncating_divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _sort_key(x: Any) -> Any:
    size = np.asarray(np.abs(x), np.float32).view(np.int32)
    return np.where(np.isnan(x), sizes.LARGEST, np.where(x < 0, -size, size))


class Add(Primitive):
    fold = staticmethod(np.add)


class Sub(Primitive):
    fold = staticmethod(np.subtract)


class Mul(Primitive):
    fold = staticmethod(np.multiply)


class Div(Primitive):
    fold = staticmethod(_truncating_divide)


class NearestQuotient(Primitive):
    """Rounded as on a CPU, for operands from 0 to 2**60."""

    fold = staticmethod(np.divide)


class Min(Primitive):
    fold = staticmethod(np.minimum)


class Max(Primitive):
    fold = staticmethod(np.maximum)


class Neg(Primitive):
    fold = staticmethod(np.negative)


class Abs(Primitive):
    fold = staticmethod(np.abs)


class Exp(Primitive):
    fold = staticmethod(np.exp)


class Log(Primitive):
    fold = staticmethod(np.log)


class Sin(Primitive):
    fold = staticmethod(np.sin)


class Cos(Primitive):
    fold = staticmethod(np.cos)


class Fmod(Primitive):
    fold = staticmethod(np.fmod)


class Sqrt(Primitive):
    fold = staticmethod(np.sqrt)


class Floor(Primitive):
    fold = staticmethod(np.floor)


class Ceil(Primitive):
    fold = staticmethod(np.ceil)


class Round(Primitive):
    fold = staticmethod(np.round)


class Less(Primitive):
    fold = staticmethod(np.less)


class LessEqual(Primitive):
    fold = staticmethod(np.less_equal)


class Equal(Primitive):
    fold = staticmethod(np.equal)


class IsNan(Primitive):
    fold = staticmethod(np.isnan)


class SortKey(Primitive):
    fold = staticmethod(_sort_key)


class And(Primitive):
    fold = staticmethod(np.bitwise_and)


class Or(Primitive):
    fold = staticmethod(np.bitwise_or)


class Xor(Primitive):
    fold = staticmethod(np.bitwise_xor)


class Not(Primitive):
    fold = staticmethod(np.invert)
