"""Depthwise convolution, channels last.

One thread computes a tile of pixels for a few channels, and loads each input that they share once.
"""

import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from vulkite import lang, sizes
from vulkite.graph.node import INT8
from vulkite.kernels.job import Job
from vulkite.kernels.tensors import VECTOR, Constant
from vulkite.kernels.weights import stored_weights
from vulkite.lang import Truth, Value
from vulkite.sizes import Size

TILES = (1, 1), (2, 1), (4, 1), (2, 2), (4, 2)
_UNROLLED_TAPS = 49
_THREADS_TO_FILL_A_CORE = 256


@dataclass(frozen=True)
class Config:
    tile: tuple[int, int]  # Width and height.
    lanes: int
    unroll: bool  # Otherwise a loop takes the kernel's rows in turn, and the tile is one row.


def name(job: Job) -> str:
    return "depthwise_conv2d"


def candidates(job: Job) -> list[Config]:
    target, (down, across) = job.target, job.node["windows"]
    can_unroll = down.size * across.size <= _UNROLLED_TAPS
    widest = job.lanes(max(job.out.itemsize, 2))
    configs = [
        Config(tile, lanes, unroll)
        for tile, lanes, unroll in itertools.product(
            TILES, dict.fromkeys([VECTOR, widest]), (True, False)
        )
        if (can_unroll if unroll else tile[1] == 1)
    ]
    outputs = sizes.evaluate(job.node.size)

    def rank(config: Config) -> tuple[float, ...]:
        width, height = config.tile
        allowed = width <= target.depthwise_tile[0] and height <= target.depthwise_tile[1]
        spills = _registers(job, config) > target.registers
        # A large GPU needs many threads before it gains from giving each more to do.
        starves = (
            target.cores > 8
            and outputs / (width * height * config.lanes) < target.cores * _THREADS_TO_FILL_A_CORE
        )
        unrolls_as_asked = config.unroll == target.depthwise_unroll
        tile = width * height
        return (
            not allowed,
            spills,
            not unrolls_as_asked,
            config.lanes,
            starves,
            tile if starves else -tile,
            -width,
        )

    return sorted(configs, key=rank)


def _registers(job: Job, config: Config) -> int:
    """The sums, a row of inputs, and the weights that successive rows of the tile reuse."""
    (width, height), (down, across) = config.tile, job.node["windows"]
    row = (width - 1) * across.stride + across.size
    live_weights = across.size * min(height, down.size)
    return int(config.lanes * (width * height + row + live_weights)) + 8


def run(job: Job, config: Config) -> None:
    (width, height), lanes = config.tile, config.lanes
    x, (down, across) = job.inputs[0], job.node["windows"]
    batch, channels, rows, columns = job.node.shape
    load_weights = _weight_loader(job, lanes)
    by_dot_product = (
        job.dtype == "int8" and bool(job.target.device.fast_dot) and not os.environ.get("X_NODOT")
    )
    grid = batch, *map(sizes.ceil_div, (rows, columns, channels), (height, width, lanes))
    with lang.each_thread(grid, job.target.threads) as (image, tile_row, tile_column, chunk):
        top, left, channel = tile_row * height, tile_column * width, chunk * lanes
        fill, multiplier = job.inputs[2].at(()), channels // job.node["groups"]

        def load(y: Size, x_at: Size) -> list[Value]:
            inside = lang.all_of(lang.within(y, x.shape[2]), lang.within(x_at, x.shape[3]))
            if multiplier == 1:
                return x.run([image, channel, y, x_at], 1, lanes, inside, fill)
            sources = ([image, (channel + i) // multiplier, y, x_at] for i in range(lanes))
            return [lang.select(inside, x.at(source), fill) for source in sources]

        @cache
        def weights(ky: Size, kx: Size) -> list[Value]:
            loaded = load_weights(channel, ky, kx)
            if not by_dot_product:
                return loaded
            words = lang.pack(loaded, INT8)
            return [words[lane // 4] & 0xFF << lane % 4 * 8 for lane in range(lanes)]

        def add_product(values: list[Value], lane: int, weight: Value, total: Value) -> Value:
            if not by_dot_product:
                return lang.multiply_add(values[lane], weight, total)
            # With the weight alone in its byte, a dot product needs no unpacking of the inputs.
            word = lane // 4 * 4
            packed = lang.pack(values[word : word + 4], x.dtype)[0]
            return total + lang.dot_product(packed, weight, x.dtype == INT8)

        def accumulate(kernel_rows: Iterable[Size], sums: list[Value]) -> list[Value]:
            uses: dict[tuple[Size, Size], list[tuple[int, Size, int]]] = {}
            # Inputs in row order, so that each is used up while it is in a register.
            for ky, dy, dx, kx in itertools.product(
                kernel_rows, range(height), range(width), range(across.size)
            ):
                place = dy * down.stride + ky * down.dilation, across.source(dx, kx)
                uses.setdefault(place, []).append((dy * width + dx, ky, kx))
            for dy_in, dx_in in sorted(uses, key=lambda place: [*map(sizes.bounds, place)]):
                values = load(down.source(top, 0) + dy_in, left * across.stride + dx_in)
                for pixel, ky, kx in uses[dy_in, dx_in]:
                    for lane, weight in enumerate(weights(ky, kx)):
                        at = pixel * lanes + lane
                        sums[at] = add_product(values, lane, weight, sums[at])
            return sums

        sums = [lang.constant(0, lang.register_type(job.node.dtype))] * (width * height * lanes)
        if job.target.prefetches and not os.environ.get("X_NOPRE"):
            job.out.prefetch([image, channel, top, left], lanes)
        if config.unroll:
            sums = accumulate(range(down.size), sums)
        else:
            sums = lang.fold(down.size, sums, lambda ky, sums: accumulate([ky], sums))
        for pixel, (dy, dx) in enumerate(itertools.product(range(height), range(width))):
            exists: Truth = lang.all_of(
                lang.within(top + dy, rows), lang.within(left + dx, columns)
            )
            index = image, channel, top + dy, left + dx
            job.out.write(index, sums[pixel * lanes : (pixel + 1) * lanes], exists)


def _weight_loader(job: Job, lanes: int) -> Callable[[Size, Size, Size], list[Value]]:
    weight, type = job.inputs[1], lang.register_type(job.node.dtype)
    if not isinstance(weight, Constant):
        return lambda channel, ky, kx: weight.run([channel, 0, ky, kx], 0, lanes)
    data = stored_weights(weight.data[:, 0], job.dtype).transpose(1, 2, 0)
    data = np.pad(data, [(0, 0), (0, 0), (0, -data.shape[2] % VECTOR)])
    packed = job.constants.add(data)

    def load(channel: Size, ky: Size, kx: Size) -> list[Value]:
        values = packed.read(sizes.ravel([ky, kx, channel], data.shape), lanes)
        return [lang.convert(value, type) for value in values]

    return load
