"""Which stored values and which layers are fp16."""

import difflib
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from vulkite.errors import UsageError
from vulkite.graph import ops
from vulkite.graph.node import FLOAT16, FLOAT32, DType, Graph, Node, in_order
from vulkite.graph.precision import Wide, wide_nodes
from vulkite.planner.fusion import Fusion

_MOVING = ops.Move, ops.Copy, ops.Concat, ops.Pad, ops.Constant


class Precision:
    """`half` asks for fp16, and `kept` names the nodes whose steps stay in fp32 even so."""

    def __init__(
        self, graph: Graph, fusion: Fusion, half: bool, kept: Collection[str], rounds_operands: bool
    ) -> None:
        self._half = half
        self._ports = {*graph.inputs, *(node for _, node in graph.outputs)}
        has_halves = half or any(node.dtype == FLOAT16 for node in fusion.users)
        self._wide = wide_nodes(graph) if has_halves else Wide(set(), set())
        if kept:
            self._keep(fusion, kept, rounds_operands)
        self._may_be_half = _between_layers(fusion) - self._wide.values

    def of_value(self, node: Node) -> DType:
        """The type in which it is stored."""
        if node in self._ports or node.dtype.kind != "f":
            return node.dtype
        return FLOAT16 if self._wants_half(node) and node in self._may_be_half else FLOAT32

    def of_layer(self, layer: Node) -> DType:
        # The weights of a product with a norm inside are already rounded.
        wide = layer in self._wide.layers and not isinstance(layer.op, ops.NormedMatmul)
        return FLOAT16 if self._wants_half(layer) and not wide else FLOAT32

    def _wants_half(self, node: Node) -> bool:
        return self._half or node.dtype == FLOAT16

    def _keep(self, fusion: Fusion, kept: Collection[str], rounds_operands: bool) -> None:
        results: set[Node] = set()  # They may be too large for fp16.
        for root in (node for node in fusion.users if node in fusion.stored and node.inputs):
            group = fusion.group(root)
            anchors = [group.anchor] if group.anchor else []
            if any(x.name in kept and not x.is_constant for x in group.members):
                results.add(root)
                self._wide.values.update(group.reads)
                self._wide.layers.update(anchors)
            elif results.intersection(group.reads):
                if all(isinstance(x.op, _MOVING) for x in group.members):
                    results.add(root)
                elif rounds_operands:
                    self._wide.layers.update(anchors)
        self._wide.values.update(results)


def _between_layers(fusion: Fusion) -> set[Node]:
    """Sums, and the boxes and scores that follow the last layer, are too wide for fp16."""
    operands = (x for node in fusion.users if isinstance(node.op, ops.Layer) for x in node.inputs)
    sums = {
        end
        for end, (anchor, *_) in fusion.epilogues.items()
        if isinstance(anchor.op, ops.Anchor) and anchor.op.is_wide
    }
    # So are masks, which stand for minus infinity with numbers such as -1e9.
    scores = [node.inputs[3] for node in fusion.users if isinstance(node.op, ops.Attention)]
    scores += [
        x.inputs[0]
        for x in fusion.users
        if isinstance(x.op, ops.Normalize) and x.op.kind == "softmax"
    ]
    masked = in_order(scores, lambda node: () if isinstance(node.op, ops.Anchor) else node.inputs)
    # And a value that is about to be quantized must not be rounded twice.
    feeding = in_order(
        operands, lambda node: () if isinstance(node.op, ops.Quantize) else node.inputs
    )
    return set(feeding) - sums - set(masked)


def matching_names(globs: Sequence[str], graph: Graph) -> set[str]:
    names, found = list(dict.fromkeys(x.name for x in graph.nodes() if x.inputs)), set()
    for glob in globs:
        if not (some := [name for name in names if name == glob or fnmatchcase(name, glob)]):
            near = difflib.get_close_matches(glob, names, cutoff=0)
            raise UsageError(f"keep_fp32 has {glob!r}, which matches no node. Some are {near}.")
        found.update(some)
    return found


def surviving_names(kept: set[str], source: Graph, optimized: Graph) -> set[str]:
    """Where the passes merged a node into a later one, that is kept in its place."""
    surviving = {node.name for node in optimized.nodes() if node.inputs}
    names, merged = set(kept), set[Node]()
    for node in source.nodes() if kept else ():
        if node.inputs and (node.name in kept or merged.intersection(node.inputs)):
            names.add(node.name)
            merged.update([] if node.name in surviving else [node])
    return names
