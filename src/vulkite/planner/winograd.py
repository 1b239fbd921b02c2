"""Which convolutions take Winograd's tiles, and of what side."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from vulkite import sizes
from vulkite.graph import ops
from vulkite.graph.node import FLOAT16, Graph, Node
from vulkite.graph.ops.anchor import when_large
from vulkite.graph.passes.winograd import TRANSFORMS
from vulkite.graph.work import operations
from vulkite.kernels import winograd_transform
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.gemm import counts
from vulkite.planner.decisions import Decisions
from vulkite.planner.error_budget import ErrorBudget
from vulkite.sizes import Size
from vulkite.targets import Target
from vulkite.targets.chips import Chip, Work

_DIRECT = 0
_FEWEST_PIXELS = 32  # With fewer, reading the larger weights takes what is saved.
_WORTHWHILE = 0.85  # Of the direct convolution's time. A tile also costs digits and memory.
_ROOM_TO_GROW = 6  # For open sizes, as a multiple of the typical one.


@dataclass(frozen=True)
class Winograd:
    target: Target
    half: bool
    binding_bytes: int
    decisions: Decisions

    @property
    def headroom(self) -> int:
        return self.target.counted.headroom

    @property
    def stores_by_place(self) -> bool:
        return bool(self.target.chip)  # The lean core's rows then share an address.

    def tiles(
        self, graph: Graph, convs: Sequence[Node], stretched: Collection[Node]
    ) -> dict[Node, int]:
        """The error budget goes first to the layers that do most for it."""
        largest = max(when_large(x.size) for x in graph.nodes() if isinstance(x.op, ops.Anchor))
        timed = [] if self.target.chip else self._by_timings(graph, convs)
        budget = ErrorBudget(graph, self.target)

        def error(conv: Node, side: int) -> float:
            return budget.cost(conv, side) if side and self._itemsize(conv) == 2 else 0

        found = {}
        for conv in sorted(convs, key=lambda conv: error(conv, 4) / _work([conv])):
            sides = [side for side in TRANSFORMS if self._allows(conv, side, largest)]
            sides = [_DIRECT, *(side for side in sides if error(conv, side) <= max(budget.left, 0))]
            if chip := self.target.chip:
                sides.sort(key=lambda side: self._cycles(conv, side, chip, conv in stretched))
            elif conv in timed:
                sides.sort(key=lambda side: side != 2)
            about = (
                "winograd",
                conv.inputs[0].shape,
                conv.shape,
                self._itemsize(conv),
                conv in stretched,
            )
            found[conv] = int(self.decisions.decide(about, [*map(str, sides)], [conv.name]))
            budget.left -= error(conv, found[conv])
        return found

    def _itemsize(self, conv: Node) -> int:
        return 2 if self.half or conv.dtype == FLOAT16 else 4

    def _allows(self, conv: Node, side: int, largest: int) -> bool:
        """With open sizes, a tensor that outgrew the others would lower the largest that runs."""
        target, itemsize = self.target, self._itemsize(conv)
        if target.accumulates_in_fp32 and (side, itemsize) != (2, 4):
            return False
        if itemsize == 2 and target.use_matrices and target.device.matrix_shape("fp16"):
            return False  # They are too fast to gain from it.
        channels = sizes.round_up(max(map(sizes.evaluate, conv.inputs[1].shape[:2])), VECTOR)
        size = _tile_count(conv, side) * (side + 2) ** 2 * channels
        room = 1 if isinstance(size, int) or when_large(size) <= largest else _ROOM_TO_GROW
        weights = conv.inputs[1].data.size // 9 * (side + 2) ** 2
        return 4 * weights <= self.binding_bytes >= room * sizes.evaluate(size) * itemsize

    def _by_timings(self, graph: Graph, convs: Sequence[Node]) -> list[Node]:
        """Those that gain from the smaller tile on a large GPU or a CPU."""
        if not self.target.winograd_from:
            return []
        fewest_channels, fewest_products = self.target.winograd_from

        def is_large(conv: Node) -> bool:
            pixels, weight = conv.shape[0] * sizes.product(conv.shape[2:]), conv.inputs[1].data
            if self._itemsize(conv) == 2 or not isinstance(pixels, int) or pixels < _FEWEST_PIXELS:
                return False
            return (
                min(weight.shape[:2]) >= fewest_channels and pixels * weight.size >= fewest_products
            )

        large = [conv for conv in convs if is_large(conv)]
        if 2 * _work(large) > _work(graph.nodes()):
            return large
        # Weights grow by 7/9. That must be little beside the layer's input, or buy a lot.
        return [x for x in large if x.inputs[1].data.size <= 5 * sizes.evaluate(x.inputs[0].size)]

    def _cycles(self, conv: Node, side: int, chip: Chip, is_stretched: bool) -> float:
        target, itemsize = self.target, self._itemsize(conv)
        images, outputs, *area = (max(sizes.evaluate(size), 1) for size in conv.shape)
        inputs = sizes.evaluate(sizes.round_up(conv.inputs[0].shape[1], VECTOR))
        product = counts.Product(
            batches=1,
            images=images,
            area=tuple(area),
            columns=outputs,
            segment=inputs,
            taps=(3, 3),
            is_padded=True,
            is_view=False,
            is_open=not isinstance(conv.size, int),
            is_computed=False,
            dtype=f"fp{8 * itemsize}",
            itemsize=itemsize,
            input_size=itemsize,
            activation_bytes=images * math.prod(area) * (inputs + outputs) * itemsize,
            arithmetics=("fp32", "fp16")[: 1 + (itemsize == 2 and target.multiplies_halves)],
        )
        if side == _DIRECT:
            return _WORTHWHILE * counts.cycles(product, target)
        tiles, places = max(sizes.evaluate(_tile_count(conv, side)), 1), (side + 2) ** 2
        product = product._replace(
            batches=places,
            images=tiles,
            area=(),
            taps=(1, 1),
            is_padded=False,
            activation_bytes=places * tiles * (inputs + outputs) * itemsize,
        )
        cycles, transforms = counts.cycles(product, target), TRANSFORMS[side]
        for factors, channels in (transforms.inputs, inputs), (transforms.products, outputs):
            patches = tiles * math.ceil(channels / VECTOR)
            cycles += chip.cycles(
                winograd_transform.work(factors, patches, itemsize, chip), target.cores
            )
        if is_stretched:  # Two steps find the input's largest value.
            nbytes = images * math.prod(area) * inputs * itemsize
            search = Work(nbytes // 128 + 1, 32, 16 * 20, 16, nbytes, nbytes)
            cycles += chip.cycles(search, target.cores) + chip.dispatch_cycles
        return cycles


def _work(nodes: Sequence[Node]) -> int:
    layers = (node for node in nodes if isinstance(node.op, ops.Conv | ops.Matmul))
    return max(sum(sizes.evaluate(operations(layer)) for layer in layers), 1)


def _tile_count(conv: Node, side: int) -> Size:
    return conv.shape[0] * sizes.product(sizes.ceil_div(size, side) for size in conv.shape[2:])
