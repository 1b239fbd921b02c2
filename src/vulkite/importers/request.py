"""What both importers share: the caller's wishes, and gathering every failure into one error."""

import difflib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError, UsageError
from vulkite.graph import ops
from vulkite.graph.node import (
    DType,
    Graph,
    IndexCheck,
    Node,
    Op,
    Requirement,
    in_order,
    make,
    require,
    source,
)
from vulkite.importers.empties import fold_empties
from vulkite.importers.synonyms import Synonyms
from vulkite.program import TYPES
from vulkite.sizes import Condition, Size

_TYPICAL_SIZE = 256
_MOST_AXES, _MOST_ELEMENTS = 32, 1 << 40


class TensorSequence(Op):
    """An ONNX sequence of its inputs, which exists only while a model is imported."""


@dataclass(frozen=True)
class Request:
    example_inputs: Sequence[Any] | Mapping[str, Any] | None = None
    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    outputs: Sequence[str] | None = None

    def input_nodes(
        self, declared: Mapping[str, tuple[DType, Sequence[Size] | None]], may_open: bool = False
    ) -> dict[str, Node]:
        """The model's inputs, with the sizes that the caller fixed or opened."""
        given = self.given_shapes(list(declared))
        fixed: dict[str, int] = {}
        for name, wanted in given.items():
            own = declared[name][1]
            if own is not None and len(own) != len(wanted):
                raise UsageError(f"Input {name!r} is {list(own)}, so it cannot be {list(wanted)}.")
            for size, choice in zip(own or (), wanted):
                atom = sizes.lone_atom(size)
                if atom and choice is not None:
                    size = fixed.setdefault(atom.source, choice)
                if isinstance(size, int) and choice != size and not (choice is None and may_open):
                    raise UsageError(f"Input {name!r} is {own}, so it cannot be {list(wanted)}.")
        nodes = {}
        for name, (dtype, own) in declared.items():
            if own is None and name not in given:
                raise UsageError(f"Input {name!r} has no shape: give one in `shapes`.")
            shape = [
                open_dimension(f"{name}_{axis}", axis) if size is None else size
                for axis, size in enumerate(given.get(name, own or ()))
            ]
            for axis, size in enumerate(own or ()):
                if name not in given or (given[name][axis] is None and not isinstance(size, int)):
                    shape[axis] = sizes.with_dimensions(size, fixed)
            with source(name):
                nodes[name] = make(ops.Input(), (), shape, dtype)
        return nodes

    def given_shapes(self, names: list[str]) -> dict[str, Sequence[int | None]]:
        examples = self.example_inputs or {}
        if not isinstance(examples, Mapping):
            if len(examples) != len(names):
                raise UsageError(
                    f"The model takes {names}, but {len(examples)} examples were given."
                )
            examples = dict(zip(names, examples))
        given = {**{name: tuple(np.shape(x)) for name, x in examples.items()}, **self.shapes}
        for name in given:
            if name not in names:
                raise UsageError(f"The model has no input {name!r}. Its inputs are {names}.")
        return given


class Imported(NamedTuple):
    graph: Graph
    structure: Callable[[list[Any]], Any] | None = None  # Rebuilds a module's own result.
    self_contained: bool = False  # Whether one file held everything that the graph came from.


def open_dimension(name: str, axis: int, example: int | None = None) -> Size:
    return sizes.dimension(name, example or (_TYPICAL_SIZE if axis else 1))


def check_names(wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            hint = f" Similar names are {', '.join(map(repr, close))}." if close else ""
            raise UsageError(f"The model has no value {name!r}.{hint}")


def _absurdity(node: Node) -> str:
    fixed = [size for size in node.shape if isinstance(size, int)]
    if node.rank > _MOST_AXES:
        return f"it has {node.rank} axes, and the limit is {_MOST_AXES}"
    if not all(0 <= size <= sizes.LARGEST for size in fixed) or math.prod(fixed) > _MOST_ELEMENTS:
        return f"it is {list(node.shape)}, and the limit is 2**31 along an axis and 2**40 in all"
    return ""


class Conversion:
    """Converting goes on past a failure, so that one error can list them all."""

    def __init__(self) -> None:
        self.requirements: list[Requirement] = []
        self.synonyms = Synonyms()
        self._failures: dict[str, list[str]] = {}
        self._errors: list[ModelError] = []

    @contextmanager
    def of(self, name: str, description: str) -> Iterator[None]:
        try:
            with source(name, self.requirements):
                yield
        except ModelError as error:
            self._errors.append(error)
            self._failures.setdefault(f"{description}: {error}", []).append(name)

    def finish(self, inputs: Sequence[Node], outputs: Sequence[tuple[str, Any]]) -> Graph:
        """`outputs` has None for a value that could not be converted."""
        checks = [each for each in self.requirements if isinstance(each, IndexCheck)]
        outputs = [*outputs, *((check.node, check.stray) for check in checks)]
        known = [node for _, node in outputs if node is not None]
        for node in dict.fromkeys([*inputs, *in_order(known)]):
            if problem := _absurdity(node):
                with self.of(node.name, "a tensor"):
                    raise ModelError(problem)
            exempt = node.is_constant and node not in known
            kind = "a sequence" if isinstance(node.op, TensorSequence) else node.dtype.name
            if kind not in TYPES and not exempt:
                with self.of(node.name, kind):
                    raise UnsupportedError("this type is unsupported")
            for item in node.data.flat if node.is_constant and node.data.dtype == object else ():
                with self.of(node.name, "a size"):  # Kernels work these out in 32 bits.
                    require(sizes.maximum(item, -item), "<=", sizes.LARGEST, "it exceeds 32 bits")
            for size in node.shape:
                with self.of(node.name, "a size"):
                    if isinstance(size, sizes.Expr):
                        require(0, "<=", size, "it is negative")
        if self._errors:
            lines = []
            for problem, names in self._failures.items():
                names = list(dict.fromkeys(names))
                lines.append(f"  {problem} (at {', '.join(names)})")
            unsupported = any(isinstance(error, UnsupportedError) for error in self._errors)
            failure = UnsupportedError if unsupported else ModelError
            raise failure(
                "\n".join(["Vulkite cannot compile this model:", *lines])
            ) from self._errors[0]
        conditions: dict[tuple[Size, str, Size], Condition] = {}
        for each in self.requirements:
            if isinstance(each, Condition):
                conditions.setdefault((each.left, each.relation, each.right), each)
        graph = Graph(
            tuple(inputs),
            tuple(outputs),
            tuple(conditions.values()),
            checked_sizes=tuple(check.size for check in checks),
        )
        return fold_empties(graph)
