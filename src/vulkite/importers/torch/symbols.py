"""torch's symbolic sizes as ours."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph.node import require
from vulkite.sizes import Size

_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: sizes.product(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": sizes.ceil_div,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": lambda *values: reduce(sizes.minimum, values),
    "Max": lambda *values: reduce(sizes.maximum, values),
}


def size_of(value: Any, symbols: Mapping[Any, Size]) -> Size:
    expr = sympy.sympify(value.node.expr if isinstance(value, torch.SymInt) else value, strict=True)
    name = type(expr).__name__
    if expr.is_Integer:
        return int(expr)
    if expr in symbols:
        return symbols[expr]
    if name in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] >= 0:
        return sizes.product([size_of(expr.args[0], symbols)] * int(expr.args[1]))
    if name in ("TruncToInt", "FloorToInt", "CeilToInt"):
        up, down = _ratio(expr.args[0], symbols)
        return sizes.ceil_div(up, down) if name == "CeilToInt" else up // down
    if name not in _FUNCTIONS:
        raise UnsupportedError(
            f"the size {expr} depends on data, or is not whole-number arithmetic"
        )
    return _FUNCTIONS[name](*(size_of(arg, symbols) for arg in expr.args))


def _ratio(expr: Any, symbols: Mapping[Any, Size]) -> tuple[Size, Size]:
    name = type(expr).__name__
    if expr.is_Number:
        up, down = float(expr).as_integer_ratio()
        if down > 1 << 16:
            raise UnsupportedError(f"scaling an open dimension by {expr} is unsupported")
        return up, down
    if name not in ("ToFloat", "Mul", "IntTrueDiv", "FloatTrueDiv"):
        return size_of(expr, symbols), 1
    parts = [_ratio(arg, symbols) for arg in expr.args]
    if name.endswith("Div"):
        parts[1] = parts[1][::-1]
    return sizes.product(up for up, _ in parts), sizes.product(down for _, down in parts)


def require_true(expr: Any, symbols: Mapping[Any, Size]) -> None:
    """Hold calls to something that torch assumed while tracing."""
    if isinstance(expr, sympy.And):
        for part in expr.args:
            require_true(part, symbols)
    elif isinstance(expr, sympy.Rel):
        left, right = (size_of(side, symbols) for side in expr.args)
        failure = f"these sizes break its assumption that {left} {expr.rel_op} {right}"
        if expr.rel_op == "!=":
            if 1 not in (left, right):  # torch asks that only to be sure of strides.
                require(1, "<=", sizes.maximum(left - right, right - left), failure)
        elif expr.rel_op == "==":
            require(left, "==", right, failure)
        else:
            left, right = (left, right) if "<" in expr.rel_op else (right, left)
            require(left + ("=" not in expr.rel_op), "<=", right, failure)
    elif expr is not sympy.true:
        raise UnsupportedError(f"the assumption {expr} cannot be checked")
