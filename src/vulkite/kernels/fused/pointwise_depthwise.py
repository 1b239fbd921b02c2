"""A pointwise convolution and the depthwise one or the global pool after it, in one dispatch.

A workgroup owns a patch of the result and a slice of its channels. A GEMM core computes the pixels
that the patch needs into shared memory, so the widest tensor of a mobile block is never stored.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import Node
from vulkite.graph.passes.convolution import is_dense_pointwise, is_depthwise
from vulkite.kernels import depthwise, gemm
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.job import Job
from vulkite.kernels.fused.patches import Kept, Patches, windows_of
from vulkite.kernels.gemm import cost, register_fma, register_mma, shared_mma, staging
from vulkite.kernels.gemm.tiles import SubgroupTiles, Tile, launch_tiles
from vulkite.lang import Value
from vulkite.sizes import Size

_MOST_PIXELS = 400
_MOST_TAPS, _MOST_POOLED = 25, 100


@dataclass(frozen=True)
class Config:
    patch: tuple[int, int]  # Width and height.
    gemm: gemm.Config


def suits(first: Node, second: Node) -> bool:
    if not is_dense_pointwise(first):
        return False
    if not all(isinstance(size, int) for size in first.shape[1:]):
        return False
    if isinstance(second.op, ops.Reduce):
        whole = (second.op.combine, second.op.axes) == ("add", (2, 3))
        return (
            whole
            and second.dtype.kind == "f"
            and sizes.evaluate(sizes.product(first.shape[2:])) <= _MOST_POOLED
        )
    if not (
        isinstance(second.op, ops.Conv)
        and is_depthwise(second)
        and first.shape[1] == second.shape[1]
    ):
        return False
    return second.op.taps <= _MOST_TAPS


def name(job: Job) -> str:
    return (
        "pointwise_depthwise_conv2d"
        if isinstance(job.node.op, ops.Conv)
        else "pointwise_conv2d_pool"
    )


def pays(job: Job) -> bool:
    """Each patch repeats its border, so a pair suits small tensors."""
    first, costs = job.producer, job.target.costs.pointwise_pair
    assert first is not None
    if job.inputs[0] is not job.handed:  # A patch holds only the pixels that the anchor reads.
        return False
    work = first.estimate(first.node.size * (first.inputs[0].shape[1] + costs.finishing_work))
    if isinstance(job.node.op, ops.Reduce) and not (
        first.dtype == "fp16" and job.target.use_matrices
    ):
        work *= costs.whole_image_penalty
    return work <= job.target.cores * costs.work_for_a_core and bool(candidates(job))


def candidates(job: Job) -> list[Config]:
    assert job.producer is not None
    target, taps = job.target, math.prod(window.size for window in windows_of(job.node))
    height, width = map(sizes.evaluate, job.node.shape[2:])
    ranks = {}
    for patch in dict.fromkeys(
        (even_part(width, across), even_part(height, down))
        for across, down in ((4, 4), (8, 4), (8, 8), (16, 8), (16, 16))
    ):
        patches = Patches(job, patch)
        extents = cost.extents_of(patches)
        for core in _cores(patches, extents.rows) if extents.rows <= _MOST_PIXELS else ():
            channels = core.block[0]
            groups = math.ceil(
                extents.batches * math.ceil(extents.columns / channels) / target.cores
            )
            warps = groups * math.prod(patch) * channels / VECTOR / target.costs.occupancy.warp
            time = cost.nanoseconds(extents, core, target)
            time += warps * taps * target.costs.pointwise_pair.tap_time
            slow = isinstance(core, SubgroupTiles) and not target.use_matrices
            kept = extents.rows * job.producer.out.itemsize + 4 * taps
            if target.allows(core.thread_count, core.shared_bytes + channels * kept):
                ranks[Config(patch, core)] = slow, core.core != "direct", time
    return sorted(ranks, key=ranks.__getitem__)


def even_part(length: int, most: int) -> int:
    return math.ceil(length / math.ceil(length / most))


def _cores(patches: Patches, rows: int) -> Iterator[cost.Config]:
    """Configurations whose block covers all the rows of a patch."""
    target, dtype = patches.target, patches.dtype
    fragment = target.device.matrix_shape(dtype)
    if fragment and shared_mma.suits(patches) and staging.suits(patches):
        yield from _matrix_cores(patches, rows, fragment)
        if target.use_matrices:
            return
    core = "fma" if dtype != "int8" else "dot" if target.device.fast_dot else "integer"
    chunk = max(target.thread_bytes // patches.factor_type.itemsize, VECTOR)
    for across, down, split in itertools.product((2, 4, 8), (2, 4), (1, 2, 4)):
        threads = across, math.ceil(rows / down)
        yield register_fma.Config(
            core, (VECTOR, down), threads, split, chunk, 1 + target.unrolls_loops
        )


def _matrix_cores(
    patches: Patches, rows: int, fragment: tuple[int, int, int]
) -> Iterator[cost.Config]:
    target, steps = patches.target, math.ceil(sizes.evaluate(patches.depth) / fragment[2])
    words, lanes = fragment[2] // lang.per_word(patches.factor_type), target.device.subgroup_size
    for tile in itertools.product((1, 2, 4), (1, 2)):
        count = math.ceil(rows / fragment[0] / tile[1])
        for slabs in (1, 2)[:steps] if 2 <= count <= 16 else ():
            slab = -(-math.ceil(steps / slabs) * words // 4) * 4
            yield shared_mma.Config("matrix", fragment, tile, (1, count), 1, lanes, slab)
        for split in (1, 2, 4) if register_mma.suits(patches) else ():
            if 2 <= count * split <= 16 and 2 * split <= steps + 1:
                ahead = min(math.ceil(steps / 2 / split), 4)
                yield from register_mma.arranged(target, tile, (1, count), split, ahead)


def run(job: Job, config: Config) -> None:
    patches = Patches(job, config.patch)
    channels, rows = config.gemm.block
    tile = launch_tiles(patches, rows, channels, config.gemm.thread_count)
    image, corner, region = patches.corners(tile.batch)
    kept = Kept(patches.job, patches.region, region, tile.column, channels)
    produce = partial(gemm.multiply, patches, config.gemm, tile, partial(patches.keep, kept))
    job = job.fed_by(kept)
    if isinstance(job.node.op, ops.Reduce):
        produce()
        _pool(job, tile, image, channels)
    else:
        _depthwise(job, config, tile, [image, *corner], produce)


def _pool(job: Job, tile: Tile, image: Size, channels: int) -> None:
    x = job.inputs[0]
    channel = tile.column + VECTOR * tile.thread

    def add_row(row: Size, totals: list[Value]) -> list[Value]:
        for column in range(sizes.evaluate(x.shape[3])):
            values = x.run([image, channel, row, column], 1, VECTOR)
            totals = [total + value for total, value in zip(totals, values)]
        return totals

    lang.barrier()
    with lang.when(lang.within(tile.thread, channels // VECTOR)):
        totals = lang.fold(x.shape[2], [lang.as_value(0.0)] * VECTOR, add_row, short=True)
        job.out.write([image, channel, 0, 0], totals)


def _depthwise(
    job: Job, config: Config, tile: Tile, corner: list[Size], produce: Callable[[], None]
) -> None:
    """A loop takes the window's rows, since a short step spends its time fetching code."""
    vectors = config.gemm.block[0] // VECTOR
    pixels = math.prod(config.patch)
    first_pixel, vector = sizes.divide(tile.thread, vectors)
    stride = tile.threads // vectors
    layer = _StagedLayer(job, tile, vectors)

    def output(trip: Size) -> depthwise.Tile:
        y, x = sizes.unravel(first_pixel + trip * stride, config.patch[::-1])
        place = [corner[0], corner[1] + y, corner[2] + x, tile.column // VECTOR + vector]
        return depthwise.Tile(layer, (1, 1), place)

    def finish(trip: Size) -> None:
        exists = lang.within(first_pixel + trip * stride, pixels)
        with lang.when(lang.all_of(exists, lang.within(first_pixel, stride))):
            one = output(trip)
            one.write(0, one.sums("loop")[0])

    output(0).prefetch(0)
    produce()
    layer.stage()
    lang.barrier()
    lang.loop(math.ceil(pixels / stride), finish)


class _StagedLayer(depthwise.Layer):
    """A workgroup's weights, which its threads fetch together and then read from shared memory."""

    def __init__(self, job: Job, tile: Tile, vectors: int) -> None:
        super().__init__(job, VECTOR)
        self.tile = tile
        self.shape = [*(window.size for window in ops.Conv.of(job.node).windows), vectors]
        self.shared = lang.Shared(math.prod(self.shape) * VECTOR, VECTOR)
        self.fetched = {}
        for first in range(0, math.prod(self.shape), tile.threads):
            ky, kx, vector = sizes.unravel(first + tile.thread, self.shape)
            self.fetched[first + tile.thread] = super().weights(
                tile.column + vector * VECTOR, ky, kx
            )

    def stage(self) -> None:
        for number, values in self.fetched.items():
            with lang.when(lang.within(number, math.prod(self.shape))):
                self.shared.write(number * VECTOR, values)

    def weights(self, channel: Size, ky: Size, kx: Size) -> list[Value]:
        number = sizes.ravel([ky, kx, (channel - self.tile.column) // VECTOR], self.shape)
        return self.shared.read(number * VECTOR, VECTOR, self.type)
