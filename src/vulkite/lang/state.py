"""Nests of values, which let a loop's state have names and shapes.

A nest is a `Value`, `None`, or a list, tuple, `NamedTuple` or `RegisterTile` of nests.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

from vulkite.lang.values import Value

State = TypeVar("State")


def flattened(nest: Any) -> list[Value]:
    """Its values, in the order of its fields."""
    if isinstance(nest, Value):
        return [nest]
    return [value for part in _parts(nest) for value in flattened(part)]


def shaped_like(nest: State, values: Sequence[Value]) -> State:
    """A new nest, with `values` in place of this one's."""
    return cast(State, _filled(nest, iter(values)))


def outline(nest: Any) -> object:
    """Its lengths and types, which a loop must leave as they were."""
    return nest.type if isinstance(nest, Value) else [outline(part) for part in _parts(nest)]


def _parts(nest: Any) -> Sequence[Any]:
    if nest is None:
        return ()
    if not isinstance(nest, list | tuple):
        raise TypeError(f"a loop carries only traced values, and {nest!r} is not: use `as_value`")
    return nest


def _filled(nest: Any, values: Iterator[Value]) -> Any:
    if nest is None:
        return None
    if isinstance(nest, Value):
        return next(values)
    parts = [_filled(part, values) for part in nest]
    return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
