"""Which values are stored. Everything else is computed inside the step that needs it."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from vulkite.graph import ops
from vulkite.graph.node import Graph, Node, in_order
from vulkite.graph.passes.convolution import is_pointwise
from vulkite.planner.layout import Axes, carried_axis

# So cheap that every reader may repeat them.
_FREE = ops.Move, ops.Dequantize
_LONGEST_CHAIN = 96  # Tracing recurses along a chain.
_MOST_INDEX_WORK = 64  # See `_IndexWork`.


@dataclass(frozen=True, eq=False)
class Group:
    """One step: an optional anchor, and the ops in its loads and stores, ending in `root`."""

    root: Node
    anchor: Node | None
    views: tuple[Node, ...]  # Those on the way from the anchor to the root.
    members: list[Node]  # In order, with the constants.
    reads: list[Node]
    producer: "Group | None" = None  # Of one of its reads, if one kernel runs both.
    microbatch: int = 0  # How much of a split batch it waits for.

    @cached_property
    def parts(self) -> list["Group"]:
        return [*self.producer.parts, replace(self, producer=None)] if self.producer else [self]

    def has_tables(self) -> bool:
        """Whether it may bind constants. A lone number is part of the code, but for a weight."""
        weights = self.anchor.inputs[:2] if self.anchor else ()
        return any(x.is_constant and (x.data.size > 1 or x in weights) for x in self.members)

    def operand_bindings(self) -> int:
        return len(self.reads) + self.has_tables()

    def epilogue_reads(self) -> set[Node]:
        fused = in_order(
            [self.root], lambda n: () if n is self.anchor or n in self.reads else n.inputs
        )
        return set(fused).intersection(self.reads)


class Fusion:
    """`stored` is decided on construction. A step reads at most `most_reads` stored values,
    or one more if it has no constants.
    """

    def __init__(self, graph: Graph, axes: Axes, most_reads: int, inlines_gates: bool) -> None:
        self.axes, self.most_reads = axes, most_reads
        self.inlines_gates = inlines_gates
        self.users = graph.users()
        self.order = {node: number for number, node in enumerate(self.users)}
        self.stored = {node for node in self.users if isinstance(node.op, ops.Input | ops.Copy)}
        self.epilogues: dict[Node, list[Node]] = {}  # By root; each begins with its anchor.
        self.claimed: set[Node] = set()
        self.sourceless: set[Node] = set()  # Computed from constants and indices alone.
        self.depth: dict[Node, int] = {}
        for node in self.users:
            deepest = max((self.depth[x] for x in node.inputs), default=0)
            self.depth[node] = deepest + isinstance(node.op, ops.Anchor)
            inline = node not in self.stored and not isinstance(node.op, ops.Anchor)
            if inline and self.sourceless.issuperset(node.inputs):
                self.sourceless.add(node)
        self.partial_sums = self._after_squeezes()
        self._grow_epilogues()
        self._store_shared_work()
        self._respect_binding_limit()

    def _grow_epilogues(self) -> None:
        # Where branches join, the longer takes the join, so that the shorter can run beside it.
        anchors = [node for node in self.users if isinstance(node.op, ops.Anchor)]
        for anchor in sorted(anchors, key=lambda node: -self.depth[node]):
            chain = self._epilogue(anchor)
            self.epilogues[chain[-1]] = chain
            self.claimed.update(chain)
            self.stored.add(chain[-1])

    def _epilogue(self, anchor: Node) -> list[Node]:
        """The longest run of ops after `anchor` of which only the last is needed elsewhere."""
        chain, length, work = [anchor], 1, 1
        waiting, axis = set(self.users[anchor]), self.axes[anchor]
        spare_reads = self.most_reads - sum(x not in self.sourceless for x in anchor.inputs)
        while waiting and len(chain) < _LONGEST_CHAIN and chain[-1] not in self.stored:
            node = min(waiting, key=self.order.__getitem__)
            waiting.remove(node)
            spare_reads -= len(set(node.inputs) - self.sourceless - set(chain))
            assert axis is not None
            if isinstance(node.op, ops.Elementwise):
                fits = node.shape == chain[-1].shape
            else:
                work *= _index_growth(node)
                fits = not waiting and work <= _MOST_INDEX_WORK and _can_store_through(node, axis)
                axis = carried_axis(node, axis) if fits else None
            if (
                not fits
                or node in self.claimed
                or node in self.partial_sums
                or spare_reads < 0
                or axis is None
            ):
                break
            if isinstance(node.op, ops.Copy) and node.op.axis != axis:
                break
            chain.append(node)
            if not waiting and (not isinstance(node.op, _FREE) or isinstance(node.op, ops.Narrow)):
                length = len(chain)
                self.axes[node] = axis
            waiting.update(self.users[node])
        return chain[:length]

    def _store_shared_work(self) -> None:
        """Store what several steps need, or what one would work out many times over."""
        steps: dict[Node, set[Node]] = {}
        height: dict[Node, int] = {}
        repeated: set[Node] = set()
        index_work = _IndexWork()
        for node in reversed(self.users):
            inlined_by = {step for user in self.users[node] for step in steps[user]}
            height[node] = 1 + max((height[user] for user in self.users[node]), default=0)
            if any(user in repeated or _rereads(user, node) for user in self.users[node]):
                repeated.add(node)
            cheap = (
                isinstance(node.op, _FREE)
                or node in self.sourceless
                or (self.inlines_gates and self._scales_pixels(node))
                or node in self.partial_sums
            )
            costly = not cheap and (len(inlined_by) > 1 or node in repeated)
            tangled = index_work.add(node, self.users[node]) > _MOST_INDEX_WORK
            too_deep = (tangled or height[node] > _LONGEST_CHAIN) and node.rank and node.inputs
            if node not in self.claimed and (costly or too_deep):
                self.stored.add(node)
            steps[node] = {node} if node in self.stored else inlined_by
            if node in self.stored:
                height[node] = 0
                repeated.discard(node)
            if node in self.stored or isinstance(node.op, ops.Anchor):
                index_work.restart(node)

    def _after_squeezes(self) -> set[Node]:
        """What adds a squeeze's partial results up, and activates them, for the next layer."""
        found: set[Node] = set()
        for node in self.users:
            sources = [x for x in node.inputs if x not in self.sourceless]
            inline = isinstance(node.op, ops.Narrow) or (
                isinstance(node.op, ops.Elementwise) and not isinstance(node.op, ops.Copy)
            )
            if (
                inline
                and sources
                and all(x in found or isinstance(x.op, ops.PooledProduct) for x in sources)
            ):
                found.add(node)
        return found

    def _scales_pixels(self, node: Node) -> bool:
        """A per-channel gate before a pointwise convolution costs less than a step of its own."""
        user, *others = self.users[node] or [node]
        if (
            not isinstance(node.op, ops.Mul)
            or others
            or not isinstance(user.op, ops.Conv)
            or not is_pointwise(user)
        ):
            return False
        return node is user.inputs[0] and any(x.shape[-2:] == (1, 1) for x in node.inputs)

    def _respect_binding_limit(self) -> None:
        """Store the largest part of a step that fits by itself, until the rest does."""
        most = self.most_reads + 1
        for root in self.stored_in_order():
            while (group := self.group(root)).operand_bindings() > most:
                loose = (x for x in group.members[:-1] if x.inputs and x not in self.claimed)
                parts = [part for part in map(self.group, loose) if part.operand_bindings() <= most]
                useful = [part for part in parts if len(part.reads) > 1 or part.has_tables()]
                if not useful:
                    break
                self.stored.add(max(useful, key=lambda part: len(part.reads)).root)

    def stored_in_order(self) -> list[Node]:
        return [node for node in self.users if node in self.stored]

    def groups(self, in_place: dict[Node, list[Node]]) -> list[Group]:
        """The steps, ordered so that those which do not depend on each other are adjacent.

        `in_place` lists the parts of each concat that is complete once they are written.
        """
        self.stored.update(part for parts in in_place.values() for part in parts)
        groups = {root: self.group(root) for root in self.stored - in_place.keys() if root.inputs}
        needs = {**{root: group.reads for root, group in groups.items()}, **in_place}
        levels: dict[Node, int] = {}
        microbatches: dict[Node, int] = {}
        for root in in_order(
            (n for n in self.users if not self.users[n]), lambda n: needs.get(n, ())
        ):
            levels[root] = (root in groups) + max(
                map(levels.__getitem__, needs.get(root, ())), default=0
            )
            own = (
                (x.op.end for x in groups[root].members if isinstance(x.op, ops.Microbatch))
                if root in groups
                else ()
            )
            microbatches[root] = max([0, *own, *map(microbatches.__getitem__, needs.get(root, ()))])
        order = sorted(levels, key=lambda root: (microbatches[root], levels[root]))
        return [
            replace(groups[root], microbatch=microbatches[root]) for root in order if root in groups
        ]

    def group(self, root: Node) -> Group:
        def is_read(node: Node) -> bool:
            return node in self.stored and node is not root

        nodes = in_order([root], lambda node: () if is_read(node) else node.inputs)
        anchor, *epilogue = self.epilogues.get(root, [None])
        return Group(
            root,
            anchor,
            views=tuple(
                node for node in epilogue if node and not isinstance(node.op, ops.Elementwise)
            ),
            members=[node for node in nodes if not is_read(node)],
            reads=[node for node in nodes if is_read(node)],
        )


class _IndexWork:
    """How much index algebra one step spends on a node, which can double with each op after it.

    Each different run of views gives the node an index of its own, and each reshape in a run
    doubles that index's expression. This is the larger of the two counts.
    """

    def __init__(self) -> None:
        self._runs: dict[Node, dict[tuple[Node, ...], int]] = {}  # Each begins at its step.

    def add(self, node: Node, users: list[Node]) -> int:
        runs = self._runs[node] = {}
        for user in users:
            same_index = isinstance(user.op, ops.Elementwise) or (
                isinstance(user.op, ops.Take) and node is user.inputs[1]
            )
            for run, work in self._runs[user].items():
                runs[run if same_index else (*run, user)] = work * _index_growth(user)
        return max([0, *runs.values(), *Counter(run[0] for run in runs).values()])

    def restart(self, node: Node) -> None:
        self._runs[node] = {(node,): 1}


def _index_growth(node: Node) -> int:
    if not isinstance(node.op, ops.Reshape):
        return 1
    old, new = ([size for size in x.shape if size != 1] for x in (node.inputs[0], node))
    return 1 if old == new else 2


def _can_store_through(view: Node, axis: int) -> bool:
    crops = isinstance(view.op, ops.Narrow) and view.op.step == 1 and view.op.axis != axis
    return crops or isinstance(view.op, ops.Reshape | ops.Transpose)


def _rereads(user: Node, node: Node) -> bool:
    if isinstance(user.op, ops.Take):
        return node is user.inputs[0]
    return isinstance(user.op, ops.Anchor) and user.op.rereads
