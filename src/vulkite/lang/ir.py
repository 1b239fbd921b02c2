"""The kernel language's IR: scalar instructions in nested blocks, and the trace that grows them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from vulkite.sizes import Size


class Vector(NamedTuple):
    element: str
    length: int


class MatrixType(NamedTuple):
    element: str
    rows: int
    columns: int
    use: str  # "left", "right" or "sum"


FLOAT, INT, BOOL, VOID = "f32", "i32", "bool", "void"
LONG = Vector(INT, 2)  # A 64-bit integer: its low word, then its high one.
HALF2 = Vector("f16", 2)  # Two fp16 numbers, which one instruction multiplies on most GPUs.
Type: TypeAlias = str | Vector | MatrixType


@dataclass(eq=False)
class Block:
    parent: Block | None = None
    depth: int = 0
    body: list[Instruction] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)  # What may be reused within this scope.


@dataclass(eq=False, repr=False)
class Instruction:
    op: str
    type: Type
    args: tuple[Instruction, ...]
    detail: Any  # A constant's value, a memory, a lane number or a nested block.
    block: Block
    number: int


@dataclass(eq=False)
class Memory:
    """An array of 32-bit words: a storage buffer, or a workgroup's shared memory."""

    name: str
    shared_words: int = 0
    width: int = 1  # Words in each declared element: the widest access.
    written: bool = False
    in_pairs: bool = False  # Whether each element is declared as 64-bit halves.
    as_texels: bool = False  # Whether it is read through a texel buffer, an element at a time.


class Habits(NamedTuple):
    """How to write a shader for one family of drivers."""

    keeps_loops: bool = False  # Forbids unrolling, after which it would load too much at once.
    loads_pairs: bool = False  # Of words, for a driver that checks each component's address.
    packs_halves: bool = False  # Trusts `PackHalf2x16`, a third of the work of packing in integers.
    multiplies_narrowly: bool = False  # Where a product's high word takes several instructions.
    clamps_in_pairs: bool = False  # Where one instruction works on two fp16 numbers.


class Trace:
    """A kernel while its Python function runs."""

    def __init__(self, features: tuple[str, ...], habits: Habits) -> None:
        self.habits = habits
        self.available = features
        self.features: set[str] = set()
        self.root = self.block = Block()
        self.count = 0
        self.threads = 1
        self.groups: Size = 1
        self.trip_count: Size = 0  # Of all the loops that one thread runs, at most.
        self.parameters: list[Size] = []  # Push constants, after the first group's number.

    def recall(self, key: object) -> Any:
        block: Block | None = self.block
        while block:
            if key in block.known:
                return block.known[key]
            block = block.parent
        return None

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer = self.block
        self.block = block
        try:
            yield
        finally:
            self.block = outer


current: ContextVar[Trace] = ContextVar("trace")


def walk(block: Block) -> Iterator[Instruction]:
    for instruction in block.body:
        yield instruction
        if isinstance(instruction.detail, Block):
            yield from walk(instruction.detail)


def remove_unused(block: Block, used: set[Instruction]) -> None:
    for instruction in reversed(block.body):
        if isinstance(instruction.detail, Block):
            remove_unused(instruction.detail, used)
        if instruction.type == VOID or instruction in used:
            used.add(instruction)
            used.update(instruction.args)
    block.body = [instruction for instruction in block.body if instruction in used]


def listing(block: Block) -> str:
    """The IR as text."""
    lines = []
    for item in walk(block):
        if item.op == "constant":
            continue
        words = [str(a.detail) if a.op == "constant" else f"%{a.number}" for a in item.args]
        if isinstance(item.detail, Memory):
            words.insert(0, item.detail.name)
        elif item.detail is not None and not isinstance(item.detail, Block):
            words.append(str(item.detail))
        result = "" if item.type == VOID else f"%{item.number} = "
        lines.append(f"{'  ' * item.block.depth}{result}{item.op} {', '.join(words)}")
    return "\n".join(lines)
