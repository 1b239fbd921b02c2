"""A pointwise convolution for one patch of its reader's result, kept in shared memory."""

import math
from collections.abc import Sequence

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import Node
from vulkite.graph.ops import Window
from vulkite.kernels.access.tensors import VECTOR, Index, Tensor
from vulkite.kernels.common.job import Job
from vulkite.kernels.gemm.problems import Pointwise, Source
from vulkite.lang import Scalar, Truth, Value
from vulkite.sizes import Size


def windows_of(node: Node) -> Sequence[Window]:
    """Those of a convolution, or of a global pool."""
    if isinstance(node.op, ops.Conv):
        return [*node.op.windows]
    return [Window(sizes.evaluate(size)) for size in node.inputs[0].shape[2:]]


class Patches(Pointwise):
    """A batch is a patch of the reader's result, and a row is one of the pixels that it reads."""

    def __init__(self, consumer: Job, patch: tuple[int, int]) -> None:
        assert consumer.producer is not None
        super().__init__(consumer.producer)
        self.readers = windows_of(consumer.node)
        self.patch = patch[::-1]
        self.area = [sizes.evaluate(size) for size in self.pixels[1:]]
        self.region = [
            min((length - 1) * window.stride + window.reach, size)
            for length, window, size in zip(self.patch, self.readers, self.area)
        ]
        self.grid = [self.pixels[0], *map(sizes.ceil_div, consumer.node.shape[2:], self.patch)]
        self.batches = sizes.product(self.grid)
        self.rows = math.prod(self.region)

    def corners(self, batch: Size) -> tuple[Size, list[Size], list[Size]]:
        """The image, the patch's corner, and the region's, which is moved to lie inside."""
        image, *place = sizes.unravel(batch, self.grid)
        patch = [at * length for at, length in zip(place, self.patch)]
        region = [
            sizes.minimum(sizes.maximum(window.source(at, 0), 0), size - length)
            for at, window, size, length in zip(patch, self.readers, self.area, self.region)
        ]
        return image, patch, region

    def _result_index(self, batch: Size, row: Size, column: Size) -> list[Size]:
        image, _, corner = self.corners(batch)
        return [image, column, *(a + b for a, b in zip(corner, sizes.unravel(row, self.region)))]

    def _left(self, batch: Size, row: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        return self.x.run(
            self._result_index(batch, row, k), 1, count, valid, self.job.inputs[2].at(())
        )

    def source(self, batch: Size, row: Size, ky: Size, kx: Size) -> Source:
        return Source(self._result_index(batch, row, 0))

    def weights_batch(self, batch: Size) -> Size:
        return 0

    def keep(
        self,
        kept: "Kept",
        batch: Size,
        row: Size,
        column: Size,
        values: Sequence[Value],
        valid: Truth,
    ) -> None:
        """With `kept` bound, a `Store`: through the epilogue, and into shared memory."""
        with lang.when(valid):
            results = self.job.out.finished(self._result_index(batch, row, column), values)
            kept.write(row, column, results)


class Kept(Tensor):
    """A region's pixels for one slice of channels, in shared memory as they would be stored."""

    def __init__(
        self, producer: Job, region: Sequence[int], corner: list[Size], first: Size, channels: int
    ) -> None:
        self.shape = producer.node.shape
        self.dtype = self.stored_type = producer.out.stored.dtype
        self.region = region
        self.corner = corner
        self.first = first
        self.channels = channels
        self.per_word = lang.per_word(self.dtype)
        words = math.prod(self.region) * channels // self.per_word
        self.shared = lang.Shared(words, width=VECTOR // self.per_word)

    def _word(self, pixel: Size, channel: Size) -> Size:
        return (pixel * self.channels + channel - self.first) // self.per_word

    def write(self, pixel: Size, channel: Size, values: list[Value]) -> None:
        self.shared.write(self._word(pixel, channel), lang.pack(values, self.dtype))

    def at(self, index: Index) -> Value:
        first, lane = sizes.divide(index[1], VECTOR)
        assert isinstance(lane, int)
        return self.run([index[0], first * VECTOR, *index[2:]], 1, VECTOR)[lane]

    def run(
        self, index: Index, axis: int, count: int, valid: Truth = True, fill: Scalar = 0
    ) -> list[Value]:
        pixel = sizes.ravel([at - start for at, start in zip(index[2:], self.corner)], self.region)
        pixels = math.prod(self.region)
        inside = lang.as_index(lang.apply("unsigned_min", pixel, pixels - 1), pixels)
        words = self.shared.read(self._word(inside, index[1]), count // self.per_word)
        words = [lang.select(valid, word, lang.splat(fill, self.dtype)) for word in words]
        return lang.unpacked(words, self.dtype)
