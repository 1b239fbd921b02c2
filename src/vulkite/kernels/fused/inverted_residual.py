"""A mobile block's expansion, depthwise convolution and projection, in one dispatch.

A workgroup owns a patch of the result, and takes the expanded channels a slice at a time. Each
slice passes through shared memory twice, and is added to the projection's sums in registers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import INT8, Node, is_numeric
from vulkite.graph.passes.convolution import is_dense_pointwise, is_depthwise
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.arithmetic import arithmetic_named, arithmetics_for
from vulkite.kernels.common.job import Job
from vulkite.kernels.depthwise import counts as depthwise
from vulkite.kernels.depthwise.configs import Config as Filtering
from vulkite.kernels.depthwise.layers import LeanLayer
from vulkite.kernels.depthwise.tile import Tile
from vulkite.kernels.fused import pointwise_depthwise
from vulkite.kernels.fused.patches import Kept, Patches
from vulkite.kernels.fused.pointwise_depthwise import even_part
from vulkite.kernels.gemm import counts, lean
from vulkite.kernels.gemm.problems import Pointwise, Source
from vulkite.lang import RegisterTile, Truth
from vulkite.sizes import Size
from vulkite.targets.chips import Work

_EXPANDING_TILE = 4, 4


@dataclass(frozen=True)
class Config:
    arithmetic: str
    patch: tuple[int, int]  # Width and height.
    channels: int  # In a slice.
    tile: tuple[int, int]  # Columns and rows of the projection, that one thread owns.
    threads: int


class _Layers(NamedTuple):
    expand: Job
    depthwise: Job
    project: Job


def suits(first: Node, second: Node) -> bool:
    """Of the last two layers."""
    return isinstance(first.op, ops.Conv) and is_depthwise(first) and is_dense_pointwise(second)


def name(job: Job) -> str:
    return "inverted_residual"


def _layers(job: Job) -> _Layers:
    assert job.producer and job.producer.producer
    return _Layers(job.producer.producer, job.producer, job)


def pays(job: Job) -> bool:
    """Patches repeat their borders, to save two dispatches and the widest tensors' bytes."""
    if not (configs := candidates(job)):
        return False
    (expand, middle, project), target = _layers(job), job.target
    apart = sum(counts.cycles(counts.product_of(Pointwise(x)), target) for x in (expand, project))
    alone = depthwise.work(middle, depthwise.candidates(middle)[0])
    apart += target.counted.cycles(alone, target.cores)
    fused = target.counted.cycles(_work(job, configs[0]), target.cores)
    return target.shared_on_chip and fused < apart


def candidates(job: Job) -> list[Config]:
    if not (job.producer and job.producer.producer and _can_fuse(_layers(job))):
        return []
    target, chip = job.target, job.target.counted
    cycles = {
        config: chip.cycles(_work(job, config), target.cores)
        for config in _every(job)
        if target.allows(config.threads, shared := _shared_bytes(job, config))
        and shared <= chip.shared_bytes
    }
    return sorted((c for c in cycles if cycles[c] < math.inf), key=cycles.__getitem__)


def _can_fuse(layers: _Layers) -> bool:
    """A patch holds only the pixels that each anchor reads, as they would be stored."""
    expand, middle, project = layers
    return (
        pointwise_depthwise.suits(expand.node, middle.node)
        and all(job.inputs[0] is job.handed for job in (middle, project))
        and all(is_numeric(job.node.inputs[1]) and job.node.size != 0 for job in layers)
        and len({job.dtype for job in layers}) == 1
        and lean.suits(Pointwise(expand))
        and bool(depthwise.candidates(middle))
    )


def _every(job: Job) -> Iterator[Config]:
    layers, target = _layers(job), job.target
    expanded = sizes.evaluate(layers.depthwise.node.shape[1])
    columns, height, width = map(sizes.evaluate, job.node.shape[1:])
    taps = ops.Conv.of(layers.depthwise.node).taps
    names = [
        name
        for name in arithmetics_for(job)
        if all(name in arithmetics_for(layer) for layer in layers)
        and taps <= arithmetic_named(name, target).most_terms
        and (name != "dot" or target.device.fast_dot)
    ]
    shapes = (4, 4), (8, 4), (8, 8), (16, 8)
    patches = dict.fromkeys((even_part(width, a), even_part(height, b)) for a, b in shapes)
    for patch, threads in itertools.product(patches, sorted({64, target.counted.most_threads})):
        tiles = (4, 1), (4, 2), (8, 1), (4, 4), (8, 2), (8, 4)
        enough = (x for x in tiles if math.prod(_tiles(columns, math.prod(patch), x)) <= threads)
        if tile := next(enough, None):
            for name, channels in itertools.product(names, (8, 16, 24, 32, 48)):
                if expanded % channels == 0:
                    yield Config(name, patch, channels, tile, threads)


def _tiles(columns: int, rows: int, tile: tuple[int, int]) -> tuple[int, int]:
    """How many cover the rows, and the columns."""
    return math.ceil(rows / tile[1]), math.ceil(columns / tile[0])


def _shared_bytes(job: Job, config: Config) -> int:
    expand, middle, _ = _layers(job)
    region = sizes.evaluate(Patches(middle, config.patch).rows)
    each_channel = region * expand.out.itemsize + math.prod(config.patch) * middle.out.itemsize
    return config.channels * each_channel


def _gemm(job: Job, arithmetic: str, tile: tuple[int, int], depth: int, split: int) -> lean.Config:
    """For a thread that takes `depth` channels."""
    chunk = math.gcd(depth, 8 if job.inputs[0].itemsize < 4 else VECTOR)
    return lean.Config(counts.CORES[arithmetic], tile, (1, 1), split, arithmetic, chunk, "sums")


def _expanding(job: Job, config: Config) -> lean.Config:
    depth = sizes.evaluate(Pointwise(job).segment)
    return _gemm(job, config.arithmetic, _EXPANDING_TILE, depth, 1)


def _filtering(job: Job, config: Config) -> Filtering:
    taps = ops.Conv.of(job.node).taps
    width = math.gcd(config.patch[0], 2)
    return Filtering((width, 1), VECTOR, "unrolled" if taps <= 9 else "loop", config.arithmetic)


def _work(job: Job, c: Config) -> Work:
    (expand, middle, project), target = _layers(job), job.target
    patches = Patches(middle, c.patch)
    filtering = _filtering(middle, c)
    expansion = counts.product_of(Pointwise(expand))._replace(is_view=True)
    projection = counts.product_of(Pointwise(project))
    slices, one_slice = projection.segment // c.channels, projection._replace(segment=c.channels)
    stages = [  # Each with the threads that it has work for.
        (
            counts.work(expansion, _expanding(expand, c), target),
            math.prod(_tiles(c.channels, sizes.evaluate(patches.rows), _EXPANDING_TILE)),
        ),
        (
            depthwise.work(middle, filtering),
            math.prod(c.patch) // filtering.tile[0] * c.channels // VECTOR,
        ),
        (counts.work(one_slice, _gemm(project, c.arithmetic, c.tile, c.channels, 1), target), 1),
    ]
    trips = [slices * math.ceil(count / c.threads) for _, count in stages]
    groups = job.estimate(patches.batches)
    weights = sum(layer.node.inputs[1].data.size for layer in _layers(job)) * projection.itemsize
    read = job.estimate(expand.node.inputs[0].size * expansion.input_size)
    return Work(
        threads=groups * c.threads,
        registers=max(work.registers for work, _ in stages) + math.prod(c.tile) + 16,
        instructions=sum(n * work.instructions for n, (work, _) in zip(trips, stages)),
        loads=sum(n * work.loads for n, (work, _) in zip(trips, stages)),
        cached_bytes=groups * weights + 2 * read,
        activation_bytes=read + job.estimate(job.node.size * job.out.itemsize),
        weight_bytes=weights,
        shared_bytes=_shared_bytes(job, c) / c.threads,
    )


class _Projection(Pointwise):
    """A row is one pixel of the patch that has this corner."""

    def __init__(self, job: Job, image: Size, corner: list[Size], patch: Sequence[int]) -> None:
        super().__init__(job)
        self.image, self.corner, self.patch = image, corner, patch

    def source(self, batch: Size, row: Size, ky: Size, kx: Size) -> Source:
        return Source(self._result_index(batch, row, 0))

    def _result_index(self, batch: Size, row: Size, column: Size) -> list[Size]:
        pixel = (a + b for a, b in zip(self.corner, sizes.unravel(row, self.patch)))
        return [self.image, column, *pixel]

    def exists(self, row: Size) -> Truth:
        pixel = self._result_index(0, row, 0)[2:]
        in_patch = lang.within(row, math.prod(self.patch))
        return lang.all_of(in_patch, *map(lang.within, pixel, self.pixels[1:]))


def run(job: Job, config: Config) -> None:
    (expand, middle, _), (columns, rows) = _layers(job), config.tile
    patches, pixels = Patches(middle, config.patch), math.prod(config.patch)
    batch, thread = lang.launch(patches.batches, config.threads)
    image, corner, region_corner = patches.corners(batch)
    slices = sizes.evaluate(middle.node.shape[1]) // config.channels
    tiles = _tiles(sizes.evaluate(job.node.shape[1]), pixels, config.tile)
    # Spare threads repeat the last one's sums, since all must reach each barrier.
    row_tile, column_tile = sizes.unravel(sizes.minimum(thread, math.prod(tiles) - 1), tiles)
    own_rows = [row_tile * rows + i for i in range(rows)]

    def add_slice(slice: Size, totals: RegisterTile) -> RegisterTile:
        first = slice * config.channels
        expanded = Kept(expand, patches.region, region_corner, first, config.channels)
        filtered = Kept(middle, patches.patch, corner, first, config.channels)
        _expand(patches, config, batch, thread, expanded)
        lang.barrier()  # Every thread has also finished reading the last slice.
        _filter(middle.fed_by(expanded), config, image, thread, filtered)
        lang.barrier()
        problem = _Projection(job.fed_by(filtered), image, corner, patches.patch)
        gemm = _gemm(job, config.arithmetic, config.tile, config.channels, slices)
        sums = lean.Thread(problem, gemm, 0, own_rows, column_tile, slice).sums()
        return totals.plus(sums)

    problem = _Projection(job, image, corner, patches.patch)
    zeros = RegisterTile.full(rows, columns, lang.constant(0, problem.sum_type))
    for row, values in zip(own_rows, lang.fold(slices, zeros, add_slice)):
        exists = lang.all_of(lang.within(thread, math.prod(tiles)), problem.exists(row))
        problem.write(0, row, column_tile * columns, values, exists)


def _for_each(
    shape: Sequence[int], config: Config, thread: Size, body: Callable[..., None]
) -> None:
    """Deal the indices of `shape` out to the workgroup's threads."""
    count = math.prod(shape)

    def trip(number: Size) -> None:
        with lang.when(lang.within(item := number * config.threads + thread, count)):
            body(*sizes.unravel(lang.as_index(item, count), shape))

    lang.loop(math.ceil(count / config.threads), trip)


def _expand(patches: Patches, config: Config, batch: Size, thread: Size, kept: Kept) -> None:
    (columns, rows), gemm = _EXPANDING_TILE, _expanding(patches.job, config)

    def tile(row_tile: Size, column_tile: Size) -> None:
        own = [sizes.minimum(row_tile * rows + i, patches.rows - 1) for i in range(rows)]
        column = kept.first + column_tile * columns
        sums = lean.Thread(patches, gemm, batch, own, column // columns, 0).sums()
        for i, (row, values) in enumerate(zip(own, sums)):
            patches.keep(
                kept, batch, row, column, values, lang.within(row_tile * rows + i, patches.rows)
            )

    _for_each(
        _tiles(config.channels, sizes.evaluate(patches.rows), _EXPANDING_TILE), config, thread, tile
    )


def _filter(job: Job, config: Config, image: Size, thread: Size, kept: Kept) -> None:
    filtering, (top, left) = _filtering(job, config), kept.corner
    width = filtering.tile[0]
    arithmetic = arithmetic_named(config.arithmetic, job.target, job.inputs[0].dtype == INT8)
    layer = LeanLayer(job, VECTOR, arithmetic)

    def tile(y: Size, across: Size, vector: Size) -> None:
        channel = kept.first + vector * VECTOR
        place = [image, top + y, left // width + across, channel // VECTOR]
        for dx, sums in enumerate(Tile(layer, filtering.tile, place).sums(filtering.rows)):
            x = across * width + dx
            results = job.out.finished(
                [image, channel, top + y, left + x], layer.results(channel, [*sums])
            )
            kept.write(y * config.patch[0] + x, channel, results)

    shape = config.patch[1], config.patch[0] // width, config.channels // VECTOR
    _for_each(shape, config, thread, tile)
