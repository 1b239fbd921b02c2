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
_ROUNDINGS: dict[str, Callable[[Size, Size], Size]] = {
    "TruncToInt": sizes.truncating_divide,
    "FloorToInt": operator.floordiv,
    "CeilToInt": sizes.ceil_div,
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
    if name in _ROUNDINGS:
        up, down = _ratio(expr.args[0], symbols)
        return _ROUNDINGS[name](up, down)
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


def require_true(expr: Any, symbols: Mapping[Any, Size], at_one: bool = False) -> None:
    """Hold calls to something that was assumed while tracing.

    torch itself asks whether a size is 1 only to be sure of strides, so that takes `at_one`.
    """
    if isinstance(expr, sympy.And):
        for part in expr.args:
            require_true(part, symbols, at_one)
    elif isinstance(expr, sympy.Rel) and expr.rel_op != "!=":
        left, relation, right = _sides(expr, symbols)
        require(left, relation, right, f"these sizes break its rule that {left} {relation} {right}")
    else:
        shortfall = _shortfall(expr, symbols, at_one)
        require(shortfall, "<=", 0, f"these sizes break its assumption {expr}")


def _sides(expr: Any, symbols: Mapping[Any, Size]) -> tuple[Size, str, Size]:
    """A comparison, with "<=" for any order."""
    left, right = (size_of(side, symbols) for side in expr.args)
    if expr.rel_op in ("==", "!="):
        return left, expr.rel_op, right
    left, right = (left, right) if "<" in expr.rel_op else (right, left)
    return left + ("=" not in expr.rel_op), "<=", right


def _shortfall(expr: Any, symbols: Mapping[Any, Size], at_one: bool) -> Size:
    """A size that is above zero exactly when `expr` is false."""
    if isinstance(expr, sympy.And | sympy.Or):
        pick = sizes.maximum if isinstance(expr, sympy.And) else sizes.minimum
        return reduce(pick, (_shortfall(part, symbols, at_one) for part in expr.args))
    if isinstance(expr, sympy.Not):
        return _shortfall(sympy.to_nnf(expr), symbols, at_one)
    if expr is sympy.true:
        return 0
    if not isinstance(expr, sympy.Rel):
        raise UnsupportedError(f"the assumption {expr} cannot be checked")
    left, relation, right = _sides(expr, symbols)
    if relation == "!=" and 1 in (left, right) and not at_one:
        return 0
    distance = sizes.distance(left, right)
    return {"<=": left - right, "==": distance, "!=": 1 - distance}[relation]
