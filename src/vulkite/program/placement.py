"""Where blocks lie for one input size, and which steps must therefore wait."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vulkite.program import Block, Program, Step
from vulkite.sizes import evaluate

ALIGNMENT = 256  # The largest offset alignment that Vulkan lets a device ask for.
BUFFER_BYTES = 1 << 30  # The smallest limit on one allocation that it allows.


class Range(NamedTuple):
    buffer: int
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def overlaps(self, other: "Range") -> bool:
        return self.buffer == other.buffer and self.offset < other.end and other.offset < self.end


@dataclass(frozen=True)
class Placement:
    buffer_sizes: list[int]
    ranges: dict[Block, Range]


def lifetimes(steps: Sequence[Step]) -> dict[Block, range]:
    """For each block, the levels in which it is in use. A level is a run of independent steps."""
    spans: dict[Block, range] = {}
    level, written = 0, set[Block]()
    for step in steps:
        if written.intersection(step.bindings):
            level, written = level + 1, set()
        written.add(step.writes)
        for block in step.bindings:
            spans[block] = range(spans[block].start if block in spans else level, level + 1)
    return spans


def place(nbytes: Mapping[Block, int], spans: Mapping[Block, range] | None = None) -> Placement:
    """Pack blocks into buffers, largest first. Those whose `spans` never meet may share bytes."""
    buffer_sizes: list[int] = []
    ranges: dict[Block, Range] = {}
    for block in sorted(nbytes, key=lambda block: -nbytes[block]):
        if spans is None:
            taken = [Range(buffer, 0, size) for buffer, size in enumerate(buffer_sizes)]
        else:
            taken = sorted(s for other, s in ranges.items() if _meet(spans[block], spans[other]))
        spot = Range(0, 0, nbytes[block])
        for other in taken:
            if spot.overlaps(other):
                spot = spot._replace(offset=other.end + -other.end % ALIGNMENT)
                if spot.end > BUFFER_BYTES:
                    spot = Range(spot.buffer + 1, 0, spot.nbytes)
        if spot.buffer == len(buffer_sizes):
            buffer_sizes.append(0)
        buffer_sizes[spot.buffer] = max(buffer_sizes[spot.buffer], spot.end)
        ranges[block] = spot
    return Placement(buffer_sizes, ranges)


def place_role(program: Program, role: str, dimensions: Mapping[str, int]) -> Placement:
    """The blocks of one role, for one input size. Even an empty one needs a range to bind."""
    nbytes = {block: max(evaluate(block.nbytes, dimensions), 16) for block in program.blocks(role)}
    return place(nbytes, lifetimes(program.steps) if role == "activation" else None)


def barriers(steps: Sequence[Step], ranges: Mapping[Block, Range]) -> list[bool]:
    """Whether each step must wait for those before it, given where the activations lie."""
    waits: list[bool] = []
    touched: list[Range] = []
    written: list[Range] = []
    for step in steps:
        uses = [ranges[block] for block in step.bindings if block in ranges]
        writes = [ranges[step.writes]] if step.writes in ranges else []
        waits.append(_any_overlap(uses, written) or _any_overlap(writes, touched))
        if waits[-1]:
            touched, written = [], []
        touched += uses
        written += writes
    return waits


def _meet(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _any_overlap(these: list[Range], those: list[Range]) -> bool:
    return any(this.overlaps(that) for this in these for that in those)
