"""Merging a step into the only step that reads it, where one kernel does both."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from vulkite.kernels import expansion
from vulkite.planner.fusion import Group
from vulkite.planner.storage import Storage


def pair_up(
    groups: list[Group], storage: Storage, most_reads: int, fits: Callable[[Group], bool]
) -> list[Group]:
    readers = Counter(read for group in groups for read in group.reads)
    by_root = {group.root: group for group in groups}
    for second in groups:
        between = second.anchor.inputs[0] if second.anchor else None
        if not (second.anchor and between and (first := by_root.get(between)) and first.anchor):
            continue
        private = readers[between] == 1 and between not in (
            *storage.homes,
            *second.epilogue_reads(),
        )
        if private and not first.views and expansion.suits(first.anchor, second.anchor):
            pair = replace(second, producer=first)
            if len({*first.reads, *second.reads}) - 1 <= most_reads and fits(pair):
                del by_root[between]
                by_root[second.root] = pair
    return list(by_root.values())
