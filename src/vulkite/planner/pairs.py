"""Merging a step into the only step that reads it, where one kernel does both or all three."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from vulkite.kernels import pair_kernel_for
from vulkite.kernels.fused import inverted_residual
from vulkite.planner.decisions import Decisions
from vulkite.planner.fusion import Group
from vulkite.planner.steps import Draft
from vulkite.planner.storage import Storage
from vulkite.planner.winners import APART

_FUSED = "fused"


class _Merger:
    def __init__(self, groups: list[Group], storage: Storage, most_reads: int) -> None:
        self.storage, self.most_reads = storage, most_reads
        self.readers = Counter(read for group in groups for read in group.reads)
        self.by_root = {group.root: group for group in groups}

    def joined(self, first: Group | None, second: Group) -> Group | None:
        """`second` with `first` as its producer, if nothing else needs what lies between them."""
        if not (first and first.anchor and second.anchor) or first.views:
            return None
        between, both = first.root, replace(second, producer=first)
        others = *self.storage.homes, *second.epilogue_reads(), *second.anchor.inputs[1:]
        reads = {read for part in both.parts for read in part.reads}
        fits = len(reads) - len(first.parts) <= self.most_reads
        return both if fits and self.readers[between] == 1 and between not in others else None

    def merge(self, group: Group) -> None:
        for part in group.parts[:-1]:
            del self.by_root[part.root]
        self.by_root[group.root] = group


def pair_up(
    groups: list[Group], storage: Storage, most_reads: int, draft: Callable[[Group], Draft]
) -> list[Group]:
    merger = _Merger(groups, storage, most_reads)
    for second in groups:
        for first in map(merger.by_root.get, second.reads):
            if not (first and first.anchor and second.anchor) or first.producer:
                continue
            pair = merger.joined(first, second)
            kernel = pair_kernel_for(first.anchor, second.anchor)
            if pair and kernel and kernel.pays(draft(pair).job):
                merger.merge(pair)
                break
    return list(merger.by_root.values())


def fuse_blocks(
    groups: list[Group],
    storage: Storage,
    most_reads: int,
    draft: Callable[[Group], Draft],
    decisions: Decisions,
) -> list[Group]:
    """Each expansion with the depthwise convolution and the projection after it."""
    merger = _Merger(groups, storage, most_reads)

    def source(group: Group | None) -> Group | None:
        first = merger.by_root.get(group.anchor.inputs[0]) if group and group.anchor else None
        return None if first is None or first.producer else first

    for last in groups:
        if not ((middle := source(last)) and middle.anchor and last.anchor):
            continue
        if pair_kernel_for(middle.anchor, last.anchor) is not inverted_residual:
            continue
        block = merger.joined(merger.joined(source(middle), middle), last)
        if not (block and inverted_residual.candidates(job := draft(block).job)):
            continue
        anchors = [part.anchor for part in block.parts if part.anchor]
        about = "block", job.dtype, [(x.op, x.inputs[0].shape, x.shape) for x in anchors]
        options = (_FUSED, APART) if inverted_residual.pays(job) else (APART, _FUSED)
        if decisions.decide(about, options, [x.name for x in anchors]) == _FUSED:
            merger.merge(block)
    return list(merger.by_root.values())
