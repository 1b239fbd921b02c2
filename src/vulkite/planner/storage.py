"""The type, layout and block of each stored value."""

from vulkite import lang, sizes
from vulkite.graph.node import DType, Graph, Node
from vulkite.graph.views import replaced
from vulkite.kernels.access.tensors import Stored
from vulkite.planner.fusion import Fusion
from vulkite.planner.joins import join_in_place
from vulkite.planner.layout import Axes
from vulkite.planner.precision import Precision
from vulkite.program import Block


class Storage:
    def __init__(self, graph: Graph, axes: Axes, fusion: Fusion, precision: Precision) -> None:
        self.axes, self.precision = axes, precision
        self._outputs = {node for _, node in graph.outputs}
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
        return self.precision.of_value(node)

    def _alike(self, a: Node, b: Node) -> bool:
        return (self.axes[a], self._type(a)) == (self.axes[b], self._type(b))
