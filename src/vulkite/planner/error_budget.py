"""What partial sums in fp16 and Winograd's tiles may add to a model's error.

That stays within twice PyTorch's own error in fp16. A model whose error comes from a few layers
may reach about one grey level in 256 instead. Variances are counted in roundings to fp16.
"""

from vulkite import sizes
from vulkite.graph.exposure import exposures
from vulkite.graph.node import Graph, Node
from vulkite.graph.work import operations
from vulkite.targets import Target

_PYTORCH = 3.6  # For each layer: its weights, its sums, and most often a norm and an activation.
_FEW_LAYERS, _GREY_LEVEL = 4, 420
_AMPLIFICATION = {2: 2.5, 4: 18}  # Of what is rounded between the transforms, by a tile's side.


class ErrorBudget:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._terms = target.partial_terms if target.multiplies_halves else 0
        self._exposures = exposures(graph)
        layers = sum(self._exposures.values())
        allowed = _GREY_LEVEL if layers <= _FEW_LAYERS else 4 * _PYTORCH * layers
        self.left = allowed - sum(map(self._direct, self._exposures))

    def cost(self, conv: Node, side: int) -> float:
        """Of tiles of this side, beyond that of the direct convolution."""
        between = 3 + self._sums(sizes.evaluate(conv.inputs[0].shape[1]))
        return self._exposures[conv] * _AMPLIFICATION[side] * between - self._direct(conv)

    def _direct(self, layer: Node) -> float:
        terms = sizes.evaluate(operations(layer)) // max(2 * sizes.evaluate(layer.size), 1)
        return self._exposures[layer] * (2 + self._sums(terms))

    def _sums(self, terms: int) -> float:
        """Each addition rounds all that came before it."""
        return min(terms, self._terms) / 2


def partial_terms(graph: Graph, target: Target) -> int:
    """Half as many, where the model cannot afford the usual number."""
    is_over = target.chip and target.multiplies_halves and ErrorBudget(graph, target).left < 0
    return target.partial_terms // 2 if is_over else target.partial_terms
