"""Nodes, graphs, and rewriting one graph into another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vulkite import sizes
from vulkite.errors import ModelError
from vulkite.sizes import Condition, Expr, Shape, Size

if TYPE_CHECKING:
    from vulkite.graph.ops import Anchor

Rule = TypeVar("Rule")
DType = np.dtype[Any]
BOOL, INT8, UINT8, INT16, INT32, INT64, FLOAT16, FLOAT32 = (
    np.dtype(name)
    for name in ("bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32")
)
_MOST_FOLDED = 1 << 24
_MOST_OPEN_ITEMS = 16  # Enough for a shape. A kernel works each of them out separately.


@dataclass(frozen=True)
class Op:
    """What a node computes. `graph.ops` has the kinds."""

    @classmethod
    @cache
    def name(cls) -> str:
        return re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower()

    @classmethod
    def of(cls, node: Node) -> Self:
        """The op of a node that is known to be of this kind."""
        assert isinstance(node.op, cls), node
        return node.op


class Input(Op):
    pass


@dataclass(frozen=True)
class Constant(Op):
    data: NDArray[Any] = field(repr=False)


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Node | Expr | float], Node]:
    def method(self: Node, other: Node | Expr | float) -> Node:
        from vulkite.graph.elementwise import apply  # It builds on this module.

        return apply(op, other, self) if reflected else apply(op, self, other)

    return method


@dataclass(frozen=True, eq=False)
class Node:
    """One tensor and the op that computes it. Shapes are the model's own, such as NCHW."""

    op: Op
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    name: str  # The layer of the user's model that this came from.
    proved_range: tuple[Size, Size] | None = None  # See `ranges.known_within`.

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Node:
        return self * -1

    def __repr__(self) -> str:
        return f"<{self.op.name()} {self.name!r}: {self.dtype} {list(self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, Constant)

    @property
    def data(self) -> NDArray[Any]:
        """A constant's value. It holds objects if it depends on open dimensions."""
        return Constant.of(self).data

    def rule_in(self, rules: Mapping[type[Op], Rule]) -> Rule | None:
        """The entry for its op, or else for the nearest kind that it is one of."""
        return next((rules[kind] for kind in type(self.op).__mro__ if kind in rules), None)


class IndexCheck(NamedTuple):
    stray: Node  # One int64: an index that is out of range, or else `IN_RANGE`.
    size: Size  # Of the axis.
    node: str


Requirement = Condition | IndexCheck


@dataclass(frozen=True)
class Graph:
    """`outputs` ends with an `IndexCheck`'s stray for each of the `checked_sizes`."""

    inputs: tuple[Node, ...]
    outputs: tuple[tuple[str, Node], ...]
    conditions: tuple[Condition, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)  # An ONNX file's producer and the like.
    checked_sizes: tuple[Size, ...] = ()

    def nodes(self) -> list[Node]:
        return in_order(node for _, node in self.outputs)

    def users(self) -> dict[Node, list[Node]]:
        """Every node, in order, with the nodes that read it."""
        users: dict[Node, list[Node]] = {}
        for node in self.nodes():
            users[node] = []
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def rewrite(self, rule: Callable[[Node, Node], Node | None]) -> Graph:
        """Offer `rule` each node with its inputs rewritten, and its original. `None` keeps it."""
        new: dict[Node, Node] = {}
        for old in self.nodes():
            inputs = tuple(new[operand] for operand in old.inputs)
            node = old if inputs == old.inputs else replace(old, inputs=inputs)
            with source(node.name):
                new[old] = rule(node, old) or node
        return replace(self, outputs=tuple((name, new[node]) for name, node in self.outputs))


def in_order(
    roots: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] = lambda node: node.inputs
) -> list[Node]:
    """All that `roots` depend on, each node after its inputs."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed([*roots])]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((operand, False) for operand in reversed([*inputs(node)]))]
    return list(done)


_source: ContextVar[tuple[str, list[Requirement]]] = ContextVar("source")


@contextmanager
def source(name: str, requirements: list[Requirement] | None = None) -> Iterator[None]:
    """Name the nodes built inside, and gather what they require of a call."""
    token = _source.set((name, [] if requirements is None else requirements))
    try:
        yield
    finally:
        _source.reset(token)


def require(left: Size, relation: str, right: Size, otherwise: str) -> None:
    """Check `==` or `<=` now if that can be decided, and else when the model is called."""
    low, high = sizes.bounds(right - left)
    if high < 0 or (relation == "==" and low > 0):
        raise ModelError(otherwise)
    if low < 0 or (relation == "==" and high > 0):
        name, requirements = _source.get()
        requirements.append(Condition(left, relation, right, name))


def report(stray: Node, size: Size) -> None:
    name, requirements = _source.get()
    requirements.append(IndexCheck(stray, size, name))


def make(op: Op, inputs: Iterable[Node], shape: Iterable[Size], dtype: DType) -> Node:
    return Node(op, tuple(inputs), tuple(shape), dtype, _source.get(("", []))[0])


def make_anchor(op: Anchor, inputs: Iterable[Node], dtype: DType) -> Node:
    inputs = tuple(inputs)
    return make(op, inputs, op.shape(*inputs), dtype)


def constant(value: Any, dtype: DTypeLike | None = None) -> Node:
    data = np.asarray(value)
    if data.dtype == object and not any(isinstance(item, Expr) for item in data.flat):
        data = np.array(data.tolist())
    if data.dtype == object:
        return make(Constant(data), (), data.shape, np.dtype(dtype or INT64))
    dtype = np.dtype(data.dtype if dtype is None else dtype)
    # Half-precision constants are held wider, so that folding them adds no rounding.
    with np.errstate(all="ignore"):
        data = data.astype(FLOAT32 if dtype == FLOAT16 else dtype, copy=False)
    return make(Constant(data), (), data.shape, dtype)


def can_fold(shape: Iterable[Size], *inputs: Node) -> bool:
    """Whether to work a result out now. One that is large, and new, is left to the GPU."""
    size = sizes.product(shape)
    if not (isinstance(size, int) and all(x.is_constant for x in inputs)):
        return False
    if not all(map(is_numeric, inputs)):
        return size <= _MOST_OPEN_ITEMS
    return size <= max([_MOST_FOLDED, *(x.data.size for x in inputs)])


def is_numeric(node: Node) -> bool:
    return node.is_constant and node.data.dtype != object


def is_finite(node: Node) -> bool:
    return is_numeric(node) and bool(np.isfinite(node.data).all())


def is_uniform(node: Node, value: float) -> bool:
    return is_numeric(node) and bool((node.data == value).all())


def compact(data: NDArray[Any]) -> NDArray[Any]:
    """The smallest array that broadcasts to `data`."""
    for axis in range(data.ndim):
        first = data[(slice(None),) * axis + (slice(1),)]
        if data.strides[axis] == 0 or (data == first).all():
            data = first
    return data
