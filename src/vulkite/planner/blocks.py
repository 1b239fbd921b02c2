"""The block that holds each stored value, and whether a device can bind them all."""

from vulkite import sizes
from vulkite.graph import ops
from vulkite.graph.node import Graph, Node
from vulkite.planner.storage import Storage
from vulkite.program import Block

Blocks = dict[Node, Block]


def assign_blocks(graph: Graph, stored: list[Node], storage: Storage) -> Blocks:
    """The parts of a concat in place share the block of the whole."""
    roles = {node: "output" for _, node in graph.outputs} | dict.fromkeys(graph.inputs, "input")
    own = {
        node: Block(node.name, roles.get(node, "activation"), storage.tensor(node).nbytes)
        for node in (*stored, *roles)
        if node not in storage.homes
    }
    return own | {part: own[home.host] for part, home in storage.homes.items()}


def fits_bindings(graph: Graph, blocks: Blocks, binding_bytes: int) -> bool:
    """Whether each tensor of fixed size fits a binding, and each reshape 32-bit indices."""
    nodes = graph.nodes()
    nbytes = [blocks[x].nbytes for x in nodes if x in blocks]
    nbytes += [x.data.nbytes * 9 // 8 for x in nodes if x.is_constant and all(x.data.strides)]
    counts = [x.size for x in nodes if isinstance(x.op, ops.Reshape)]
    return _within(nbytes, binding_bytes) and _within(counts, sizes.LARGEST)


def _within(some: list[sizes.Size], most: int) -> bool:
    return all(size <= most for size in some if isinstance(size, int))
