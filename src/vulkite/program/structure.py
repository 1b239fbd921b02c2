"""How a module nests its results, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from vulkite.errors import UnsupportedError


@dataclass(frozen=True)
class _Output:
    number: int


def describe(arrange: Callable[[list[Any]], Any], count: int) -> Any:
    """What `arrange` makes of `count` outputs. Its own classes become dicts and tuples."""

    def plain(value: Any) -> Any:
        if isinstance(value, _Output):
            return {"output": value.number}
        if isinstance(value, Mapping):
            return {"dict": [[plain(key), plain(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [*map(plain, value)]}
        if value is None or isinstance(value, str | int | float):
            return {"value": value}
        if is_dataclass(value):
            return plain(vars(value))
        raise UnsupportedError(f"A result of type {type(value).__name__} cannot be saved.")

    return plain(arrange([_Output(number) for number in range(count)]))


def arranged(structure: Any, results: Sequence[Any]) -> Any:
    [(kind, content)] = structure.items()
    if kind in ("output", "value"):
        return results[content] if kind == "output" else content
    if kind == "dict":
        return {arranged(key, results): arranged(item, results) for key, item in content}
    return {"list": list, "tuple": tuple}[kind](arranged(item, results) for item in content)
