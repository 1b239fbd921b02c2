"""How each stored value lies in memory."""

from dataclasses import dataclass

from vulkite import lang
from vulkite.graph import ops
from vulkite.graph.node import Node
from vulkite.graph.views import replaced
from vulkite.kernels.access.tensors import Stored
from vulkite.planner.concat_in_place import Home
from vulkite.planner.layout import Axes
from vulkite.planner.precision import Precision


@dataclass(frozen=True)
class Storage:
    axes: Axes
    precision: Precision
    homes: dict[Node, Home]

    def tensor(self, node: Node) -> Stored:
        """A new accessor, with a binding of its own."""
        memory = lang.Memory(node.name)
        axis = self.axes.get(node)
        if axis is None and not isinstance(node.op, ops.Input) and node.rank:
            axis = node.rank - 1
        if node not in self.homes:
            return Stored(memory, node.shape, self.precision.of_value(node), axis)
        host, start = self.homes[node]
        origin = replaced([0] * host.rank, ops.Concat.of(host).axis, start)
        return Stored(memory, node.shape, self.precision.of_value(host), axis, host.shape, origin)
