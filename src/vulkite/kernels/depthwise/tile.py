"""One thread's pixels. It loads each input that they share once."""

import itertools
from collections.abc import Iterable

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.kernels.depthwise.layers import Layer
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size


class Tile:
    """`place` is the image, and the tile's number along the height, width and channels.

    Its sums have a row for each pixel.
    """

    def __init__(self, layer: Layer, shape: tuple[int, int], place: list[Size]) -> None:
        self.layer = layer
        self.job = layer.job
        self.windows = ops.Conv.of(self.job.node).windows
        self.width, self.height = shape
        self.image, self.top, self.left, self.channel = (
            at * step for at, step in zip(place, (1, self.height, self.width, layer.lanes))
        )

    def zeros(self) -> RegisterTile:
        return RegisterTile([self.layer.zeros()] * (self.width * self.height))

    def sums(self, way: str) -> RegisterTile:
        """`way` is a configuration's `rows`."""
        rows, columns = (window.size for window in self.windows)

        def add_row(ky: Size, sums: RegisterTile) -> RegisterTile:
            if way == "loop":
                return self.accumulate(sums, [ky], range(columns))
            return lang.fold(columns, sums, lambda kx, sums: self.accumulate(sums, [ky], [kx]))

        if way == "unrolled":
            return self.accumulate(self.zeros(), range(rows), range(columns))
        return lang.fold(rows, self.zeros(), add_row, short=True)

    def accumulate(
        self, so_far: RegisterTile, kernel_rows: Iterable[Size], kernel_columns: Iterable[Size]
    ) -> RegisterTile:
        (down, across), sums = self.windows, list(so_far)
        uses: dict[tuple[Size, Size], list[tuple[int, Size, Size]]] = {}
        for ky, dy, dx, kx in itertools.product(
            kernel_rows, range(self.height), range(self.width), kernel_columns
        ):
            offset = (
                dy * down.stride + ky * down.dilation,
                dx * across.stride + kx * across.dilation,
            )
            uses.setdefault(offset, []).append((dy * self.width + dx, ky, kx))
        # Inputs in row order, so that each is used up while it is in a register.
        for y, x in sorted(uses, key=lambda offset: [*map(sizes.bounds, offset)]):
            source = down.source(self.top, 0) + y, across.source(self.left, 0) + x
            values = self.layer.inputs([self.image, self.channel, *source])
            for pixel, ky, kx in uses[y, x]:
                weights = self.layer.weights(self.channel, ky, kx)
                sums[pixel] = tuple(map(self.layer.multiply_add, values, weights, sums[pixel]))
        return RegisterTile(sums)

    def prefetch(self, pixel: Size) -> None:
        if self.job.target.prefetches_epilogue:
            self.job.out.prefetch(self._index(pixel), self.layer.lanes)

    def write(self, pixel: Size, sums: Iterable[Value]) -> None:
        index = self._index(pixel)
        exists = lang.all_of(*map(lang.within, index[2:], self.job.node.shape[2:]))
        self.job.out.write(index, self.layer.results(self.channel, list(sums)), exists)

    def _index(self, pixel: Size) -> list[Size]:
        dy, dx = sizes.unravel(pixel, [self.height, self.width])
        return [self.image, self.channel, self.top + dy, self.left + dx]
