"""Merging a step into the only step that reads it, where one kernel does both."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from vulkite.kernels import pair_kernel_for
from vulkite.planner.fusion import Group
from vulkite.planner.steps import Draft
from vulkite.planner.storage import Storage


def pair_up(
    groups: list[Group], storage: Storage, most_reads: int, draft: Callable[[Group], Draft]
) -> list[Group]:
    readers = Counter(read for group in groups for read in group.reads)
    by_root = {group.root: group for group in groups}

    def paired(first: Group | None, second: Group) -> Group | None:
        if not (first and first.anchor and second.anchor) or first.views or first.producer:
            return None
        between, pair = first.root, replace(second, producer=first)
        if readers[between] > 1 or between in (*storage.homes, *second.epilogue_reads()):
            return None
        kernel = pair_kernel_for(first.anchor, second.anchor)
        fits = (
            between not in second.anchor.inputs[1:]
            and len({*first.reads, *second.reads}) - 1 <= most_reads
        )
        return pair if kernel and fits and kernel.pays(draft(pair).job) else None

    for second in groups:
        for between in second.reads:
            if pair := paired(by_root.get(between), second):
                del by_root[between]
                by_root[second.root] = pair
                break
    return list(by_root.values())
