"""The type, layout and block of each stored value."""

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16, FLOAT32, DType, Graph, Node, in_order
from vulkite.graph.views import replaced
from vulkite.kernels import ANCHORS
from vulkite.kernels.tensors import Stored
from vulkite.planner.fusion import Fusion
from vulkite.planner.joins import join_in_place
from vulkite.planner.layout import Axes
from vulkite.program import Block

LAYERS = ("conv", "matmul", "attention", "squeeze")


class Storage:
    def __init__(self, graph: Graph, axes: Axes, fusion: Fusion, half: bool) -> None:
        self.axes, self.half = axes, half
        self._outputs = {node for _, node in graph.outputs}
        # Sums, and the boxes and scores that follow the last layer, are too wide for fp16.
        operands = (x for node in fusion.users if node.op in LAYERS for x in node.inputs)
        sums = {
            end
            for end, (anchor, *_) in fusion.epilogues.items()
            if anchor.op in ("reduce", "squeeze") or "partial" in anchor.attributes
        }
        # So are masks, which stand for minus infinity with numbers such as -1e9.
        scores = [
            n.inputs[-1]
            for n in fusion.users
            if n.op == "attention" or n.attributes.get("kind") == "softmax"
        ]
        masked = in_order(scores, lambda node: () if node.op in ANCHORS else node.inputs)
        # And a value that is about to be quantized must not be rounded twice.
        feeding = in_order(operands, lambda node: () if node.op == "quantize" else node.inputs)
        self._may_be_half = set(feeding) - sums - set(masked)
        self._nodes, self._stored = fusion.users, [x for x in fusion.users if x in fusion.stored]
        self.homes, self.joined = join_in_place(self._stored, axes, self._alike)
        self._blocks: dict[Node, Block] = {}

    def fits(self, limit: int) -> bool:
        """Whether each tensor of fixed size fits a binding, and each reshape 32-bit indices."""
        nbytes = [self.block(node).nbytes for node in self._stored]
        nbytes += [
            x.data.nbytes * 9 // 8 for x in self._nodes if x.is_constant and all(x.data.strides)
        ]
        counts = [node.size for node in self._nodes if node.op == "reshape"]
        return not any(
            isinstance(size, int) and size > most
            for some, most in ((nbytes, limit), (counts, sizes.LARGEST))
            for size in some
        )

    def tensor(self, node: Node) -> Stored:
        """A new accessor, with a binding of its own."""
        memory, axis = lang.Memory(node.name), self.axes.get(node)
        if axis is None and node.op != "input" and node.rank:
            axis = node.rank - 1
        if node not in self.homes:
            return Stored(memory, node.shape, self._type(node), axis)
        host, start = self.homes[node]
        origin = replaced([0] * host.rank, host["axis"], start)
        return Stored(memory, node.shape, self._type(host), axis, host.shape, origin)

    def block(self, node: Node) -> Block:
        node = self.homes[node].host if node in self.homes else node
        if node not in self._blocks:
            role = "output" if node in self._outputs else "activation"
            role = "input" if node.op == "input" else role
            self._blocks[node] = Block(node.name, role, self.tensor(node).nbytes)
        return self._blocks[node]

    def _type(self, node: Node) -> DType:
        if node.op == "input" or node in self._outputs or node.dtype.kind != "f":
            return node.dtype
        wants_half = self.half or node.dtype == FLOAT16
        return FLOAT16 if wants_half and node in self._may_be_half else FLOAT32

    def _alike(self, a: Node, b: Node) -> bool:
        return (self.axes[a], self._type(a)) == (self.axes[b], self._type(b))
