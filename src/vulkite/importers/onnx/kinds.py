"""Whether an op's input may be a float, an integer or a truth value, by ONNX's own definitions."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import onnx

from vulkite.errors import ModelError
from vulkite.graph.node import Node

_WORDS = {"f": ("float", "double"), "i": ("int",), "b": ("bool",)}  # In the names of ONNX's types.


def check_kinds(op: str, domain: str, inputs: Sequence[Node | None]) -> None:
    """Exporters often run ahead of their opset, so a type that any opset allows will do."""
    for position, x in enumerate(inputs):
        types = _types().get((domain, op, position))
        words = x and _WORDS.get(x.dtype.kind.replace("u", "i"))
        if x and types and words and not any(word in types for word in words):
            raise ModelError(f"ONNX does not define it for {x.dtype} as input {position}")


@cache
def _types() -> dict[tuple[str, str, int], str]:
    """The names of the types of each input of each op."""
    found: dict[tuple[str, str, int], str] = defaultdict(str)
    for schema in onnx.defs.get_all_schemas_with_history():
        for position, formal in enumerate(schema.inputs):
            found[schema.domain, schema.name, position] += " ".join(formal.types)
    return found
