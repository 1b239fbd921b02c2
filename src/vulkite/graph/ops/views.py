"""Ops that only move elements."""

from dataclasses import dataclass

from vulkite.graph.node import Op
from vulkite.sizes import Size


class Move(Op):
    """Each result is an element of the first input, whatever its value."""


class Reshape(Move):
    pass


class Expand(Move):
    pass


@dataclass(frozen=True)
class Transpose(Move):
    order: tuple[int, ...]


@dataclass(frozen=True)
class Narrow(Move):
    axis: int
    start: Size
    step: int


@dataclass(frozen=True)
class Microbatch(Narrow):
    """One part of an input's batch, which can be read once the copy has reached `end`."""

    end: int


@dataclass(frozen=True)
class Take(Move):
    """The second input's indices replace `axis`."""

    axis: int


@dataclass(frozen=True)
class Concat(Op):
    """Of two inputs."""

    axis: int


@dataclass(frozen=True)
class Pad(Op):
    """With the second input's value."""

    amounts: tuple[tuple[Size, Size], ...]


class Iota(Op):
    pass
