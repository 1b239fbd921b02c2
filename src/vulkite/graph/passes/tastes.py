"""What the passes need to know about a plan."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from vulkite.graph.node import DType, Graph, Node


class Microbatching(NamedTuple):
    fewest_bytes: int  # Of input, in one microbatch.
    fewest_values: int  # That one part of a layer reads or writes.
    operations_for_a_byte: float  # That the GPU does in the time that copying it takes.


class WinogradRules(Hashable, Protocol):
    @property
    def headroom(self) -> int:
        """How far below fp16's largest number activations stay."""

    @property
    def stores_by_place(self) -> bool:
        """Whether transformed inputs are stored as the products read them, and not as an image."""

    def tiles(
        self, graph: Graph, convs: Sequence[Node], stretched: Collection[Node]
    ) -> Mapping[Node, int]:
        """The side of a tile, for those that gain from one. `stretched` ones take more steps."""


class Tastes(NamedTuple):
    activations: DType  # The 8-bit type that is fastest to multiply by signed weights.
    group_width: int  # How many outputs it takes to keep a core busy with one group.
    fewest_steps: bool  # Whether saving a dispatch is worth repeating some work.
    half: bool
    winograd: WinogradRules | None
    microbatching: Microbatching | None  # Where splitting a batch pays.
    most_reads: int  # The stored tensors that any step can read, beside its constants.
    keeps_fp32: bool  # Whether the user keeps some nodes in fp32.
