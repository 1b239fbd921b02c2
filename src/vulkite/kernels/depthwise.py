"""Depthwise convolution, channels last.

One thread computes a tile of pixels for a few channels, and loads each input that they share once.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import INT8
from vulkite.kernels.access.tensors import VECTOR, Constant
from vulkite.kernels.access.weights import stored_weights
from vulkite.kernels.common.job import Job
from vulkite.lang import Truth, Value
from vulkite.sizes import Size

TILES = (1, 1), (2, 1), (4, 1), (2, 2), (4, 2)
_UNROLLED_TAPS = 25
_SPLIT_TILES = 32  # In a workgroup whose threads split the kernel's rows.


@dataclass(frozen=True)
class Config:
    tile: tuple[int, int]  # Width and height.
    lanes: int
    # How the kernel's rows are taken: "unrolled", in a "loop" that needs fewer registers, or
    # "split" between threads. With the last two, a tile is one row high.
    rows: str


def name(job: Job) -> str:
    return "depthwise_conv2d"


def candidates(job: Job) -> list[Config]:
    target, (down, across) = job.target, ops.Conv.of(job.node).windows
    taps, split_threads = down.size * across.size, _SPLIT_TILES * down.size
    lane_counts = dict.fromkeys([VECTOR, job.lanes(max(job.out.itemsize, 2))])
    configs = []
    for tile, lanes in itertools.product(TILES, lane_counts):
        can_split = down.size > 1 and target.allows(
            split_threads, 4 * split_threads * tile[0] * lanes
        )
        possible = {
            "unrolled": taps <= _UNROLLED_TAPS,
            "loop": tile[1] == 1,
            "split": tile[1] == 1 and can_split,
        }
        configs += [Config(tile, lanes, rows) for rows in possible if possible[rows]]
    vectors = job.estimate(job.node.size) / VECTOR
    # A large GPU needs many threads before it gains from giving each more to do.
    costs = target.costs.depthwise
    wanted_threads = target.cores * costs.threads_to_fill_a_core if target.cores > 8 else 0
    ways = (
        ["unrolled", "loop", "split"] if target.depthwise_unroll else ["loop", "unrolled", "split"]
    )
    few = vectors < costs.fills_without_splitting * wanted_threads
    if taps > 9 and target.shared_on_chip and few:
        ways.reverse()

    def rank(config: Config) -> tuple[float, ...]:
        width, height = config.tile
        allowed = width <= target.depthwise_tile[0] and height <= target.depthwise_tile[1]
        spills = max(_registers(job, config) - target.registers, 0)
        threads = vectors / (width * height) * (down.size if config.rows == "split" else 1)
        enough = wanted_threads * (costs.fills_for_the_largest_tile if width * height > 4 else 1)
        work = width * height if threads < enough else -width * height
        return not allowed, spills, ways.index(config.rows), config.lanes, work, -width

    return sorted(configs, key=rank)


def _registers(job: Job, config: Config) -> int:
    """The sums, a row of inputs, and the weights that successive rows of the tile reuse."""
    (width, height), (down, across) = config.tile, ops.Conv.of(job.node).windows
    row = (width - 1) * across.stride + across.size
    live_weights = across.size * min(height, down.size)
    return int(config.lanes * (width * height + row + live_weights)) + 8


def run(job: Job, config: Config) -> None:
    (width, height), lanes = config.tile, config.lanes
    batch, channels, rows, columns = job.node.shape
    grid = batch, *map(sizes.ceil_div, (rows, columns, channels), (height, width, lanes))
    if config.rows == "split":
        _run_split(job, config, grid)
        return
    with lang.each_thread(grid, job.target.threads) as place:
        tile = Tile(Layer(job, config), place)
        tile.prefetch(0)
        sums = tile.sums(in_a_loop=config.rows == "loop")
        for pixel in range(width * height):
            tile.write(pixel, sums[pixel * lanes : (pixel + 1) * lanes])


def _run_split(job: Job, config: Config, grid: tuple[Size, ...]) -> None:
    """A thread for each kernel row. They then take the tile's pixels in turn, and add them up."""
    width, lanes, kernel_rows = config.tile[0], config.lanes, ops.Conv.of(job.node).windows[0].size
    count, threads = sizes.product(grid), _SPLIT_TILES * kernel_rows
    group, thread = lang.launch(sizes.ceil_div(count, _SPLIT_TILES), threads)
    ky, local = sizes.divide(thread, _SPLIT_TILES)
    number = group * _SPLIT_TILES + local
    tile = Tile(Layer(job, config), sizes.unravel(sizes.minimum(number, count - 1), grid))
    tile.prefetch(ky)
    shared = lang.Shared(threads * width * lanes, width=VECTOR)

    def word(row: Size, pixel: Size) -> Size:
        return sizes.ravel([row, pixel, local, 0], [kernel_rows, width, _SPLIT_TILES, lanes])

    sums = tile.accumulate([ky], tile.layer.zeros)
    for pixel in range(width):
        shared.write(word(ky, pixel), sums[pixel * lanes : (pixel + 1) * lanes])
    lang.barrier()
    for first in range(0, width, kernel_rows):
        with lang.when(lang.all_of(lang.within(first + ky, width), lang.within(number, count))):
            parts = [
                shared.read(word(row, first + ky), lanes, sums[0].type)
                for row in range(kernel_rows)
            ]
            tile.write(first + ky, [sum(lane[1:], lane[0]) for lane in zip(*parts)])


class Layer:
    """What all of a step's tiles share."""

    def __init__(self, job: Job, config: Config) -> None:
        self.job, self.config, self.lanes = job, config, config.lanes
        self.type = lang.register_type(job.node.dtype)
        self.zeros = [lang.constant(0, self.type)] * (math.prod(config.tile) * self.lanes)
        self.by_dot_product = job.dtype == "int8" and bool(job.target.device.fast_dot)
        if isinstance(weight := job.inputs[1], Constant):
            data = stored_weights(weight.data[:, 0], job.dtype).transpose(1, 2, 0)
            data = np.pad(data, [(0, 0), (0, 0), (0, -data.shape[2] % VECTOR)])
            self.packed, self.packed_shape = job.constants.add(data), data.shape

    def weights(self, channel: Size, ky: Size, kx: Size) -> list[Value]:
        def load() -> list[Value]:
            if isinstance(self.job.inputs[1], Constant):
                values = self.packed.read(
                    sizes.ravel([ky, kx, channel], self.packed_shape), self.lanes
                )
            else:
                values = self.job.inputs[1].run([channel, 0, ky, kx], 0, self.lanes)
            if self.by_dot_product:  # Alone in its byte, a weight picks its input out of a word.
                return [
                    word & 0xFF << shift
                    for word in lang.pack(values, INT8)
                    for shift in (0, 8, 16, 24)
                ]
            return [lang.convert(value, self.type) for value in values]

        return lang.remembered((self, channel, ky, kx), load)


class Tile:
    """`place` is the image, and the tile's number along the height, width and channels."""

    def __init__(self, layer: Layer, place: list[Size]) -> None:
        self.layer, self.job, self.x, self.lanes = (
            layer,
            layer.job,
            layer.job.inputs[0],
            layer.lanes,
        )
        self.width, self.height = layer.config.tile
        self.image, self.top, self.left, self.channel = (
            at * step for at, step in zip(place, (1, self.height, self.width, self.lanes))
        )

    def sums(self, in_a_loop: bool) -> list[Value]:
        rows, zeros = ops.Conv.of(self.job.node).windows[0].size, self.layer.zeros
        if in_a_loop:
            return lang.fold(rows, zeros, lambda ky, sums: self.accumulate([ky], sums), short=True)
        return self.accumulate(range(rows), zeros)

    def accumulate(self, kernel_rows: Iterable[Size], sums: list[Value]) -> list[Value]:
        (down, across), sums = ops.Conv.of(self.job.node).windows, list(sums)
        uses: dict[tuple[Size, Size], list[tuple[int, Size, int]]] = {}
        for ky, dy, dx, kx in itertools.product(
            kernel_rows, range(self.height), range(self.width), range(across.size)
        ):
            offset = (
                dy * down.stride + ky * down.dilation,
                dx * across.stride + kx * across.dilation,
            )
            uses.setdefault(offset, []).append((dy * self.width + dx, ky, kx))
        # Inputs in row order, so that each is used up while it is in a register.
        for y, x in sorted(uses, key=lambda offset: [*map(sizes.bounds, offset)]):
            values = self._inputs(down.source(self.top, 0) + y, across.source(self.left, 0) + x)
            for pixel, ky, kx in uses[y, x]:
                for at, (value, weight) in enumerate(
                    zip(values, self.layer.weights(self.channel, ky, kx)), pixel * self.lanes
                ):
                    if self.layer.by_dot_product:
                        sums[at] += lang.dot_product(value, weight, self.x.dtype == INT8)
                    else:
                        sums[at] = lang.multiply_add(value, weight, sums[at])
        return sums

    def prefetch(self, pixel: Size) -> None:
        if self.job.target.prefetches_epilogue:
            self.job.out.prefetch(self._index(pixel), self.lanes)

    def write(self, pixel: Size, sums: list[Value]) -> None:
        index = self._index(pixel)
        exists = lang.all_of(*map(lang.within, index[2:], self.job.node.shape[2:]))
        self.job.out.write(index, sums, exists)

    def _index(self, pixel: Size) -> list[Size]:
        dy, dx = sizes.unravel(pixel, [self.height, self.width])
        return [self.image, self.channel, self.top + dy, self.left + dx]

    def _inputs(self, y: Size, x: Size) -> list[Value]:
        inside: Truth = lang.all_of(*map(lang.within, (y, x), self.x.shape[2:]))
        fill, multiplier = self.job.inputs[2].at(()), self.job.node.shape[1] // self.x.shape[1]
        if multiplier == 1:
            values = self.x.run([self.image, self.channel, y, x], 1, self.lanes, inside, fill)
        else:
            channels = ((self.channel + lane) // multiplier for lane in range(self.lanes))
            values = [lang.select(inside, self.x.at([self.image, c, y, x]), fill) for c in channels]
        if self.layer.by_dot_product:
            return [word for word in lang.pack(values, self.x.dtype) for _ in range(4)]
        return values
