"""A pointwise convolution and the depthwise one after it, in one dispatch.

A workgroup owns a patch of the result and a slice of its channels. A GEMM core computes the pixels
that the patch needs into shared memory, so the widest tensor of a mobile block is never stored.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vulkite import lang, sizes
from vulkite.graph.node import Node
from vulkite.graph.passes.convolution import is_depthwise, is_pointwise
from vulkite.kernels import depthwise, gemm
from vulkite.kernels.gemm import cost, direct_core, matrix_core, staging, thread_core
from vulkite.kernels.gemm.problems import Pointwise
from vulkite.kernels.gemm.tiles import SubgroupTiles, launch_tiles
from vulkite.kernels.job import Job
from vulkite.kernels.tensors import VECTOR, Index, Tensor
from vulkite.lang import Scalar, Truth, Value
from vulkite.sizes import Size

_MOST_PIXELS = 400
_MOST_TAPS = 25
_TAP_NANOSECONDS = 10  # For one warp, measured on an H100.


@dataclass(frozen=True)
class Config:
    patch: tuple[int, int]  # Width and height.
    gemm: gemm.Config


def suits(first: Node, second: Node) -> bool:
    if not (first.op == second.op == "conv" and is_pointwise(first) and is_depthwise(second)):
        return False
    fixed = all(isinstance(size, int) for size in first.shape[1:])
    small = math.prod(window.size for window in second["windows"]) <= _MOST_TAPS
    return fixed and small and first["groups"] == 1 and first.shape[1] == second.shape[1]


def name(job: Job) -> str:
    return "pointwise_depthwise_conv2d"


class _Patches(Pointwise):
    """A batch is a patch of the depthwise result, and a row is one of the pixels that it reads."""

    def __init__(self, consumer: Job, patch: tuple[int, int]) -> None:
        assert consumer.producer is not None
        super().__init__(consumer.producer)
        self.windows, self.patch = consumer.node["windows"], patch[::-1]
        self.area = [sizes.evaluate(size) for size in self.pixels[1:]]
        self.region = [
            min((length - 1) * window.stride + window.reach, size)
            for length, window, size in zip(self.patch, self.windows, self.area)
        ]
        self.grid = [self.pixels[0], *map(sizes.ceil_div, consumer.node.shape[2:], self.patch)]
        self.batches, self.rows = sizes.product(self.grid), math.prod(self.region)
        self.kept: _Kept

    def corners(self, batch: Size) -> tuple[Size, list[Size], list[Size]]:
        """The image, the patch's corner, and the region's, which is moved to lie inside."""
        image, *place = sizes.unravel(batch, self.grid)
        patch = [at * length for at, length in zip(place, self.patch)]
        region = [
            sizes.minimum(sizes.maximum(window.source(at, 0), 0), size - length)
            for at, window, size, length in zip(patch, self.windows, self.area, self.region)
        ]
        return image, patch, region

    def _result_index(self, batch: Size, row: Size, column: Size) -> list[Size]:
        image, _, corner = self.corners(batch)
        return [image, column, *(a + b for a, b in zip(corner, sizes.unravel(row, self.region)))]

    def _left(self, batch: Size, row: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        return self.x.run(
            self._result_index(batch, row, k), 1, count, valid, self.job.inputs[2].at(())
        )

    def weights_batch(self, batch: Size) -> Size:
        return 0

    def _right(self, batch: Size, column: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        return super()._right(0, column, k, count, valid)

    def write(
        self, batch: Size, row: Size, column: Size, values: Sequence[Value], valid: Truth
    ) -> None:
        with lang.when(valid):
            self.kept.write(
                row, column, self.job.out.finished(self._result_index(batch, row, column), values)
            )


class _Kept(Tensor):
    """A region's pixels for one slice of channels, in shared memory as they would be stored."""

    def __init__(self, patches: _Patches, corner: list[Size], first: Size, channels: int) -> None:
        self.shape, self.dtype = patches.job.node.shape, patches.job.out.stored.dtype
        self.region, self.corner, self.first, self.channels = (
            patches.region,
            corner,
            first,
            channels,
        )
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
        return [
            lang.unpack(word, self.dtype, lane) for word in words for lane in range(self.per_word)
        ]


def candidates(job: Job) -> list[Config]:
    assert job.producer is not None
    target, taps = job.target, math.prod(window.size for window in job.node["windows"])
    height, width = map(sizes.evaluate, job.node.shape[2:])
    timed = []
    for patch in dict.fromkeys(
        (_even_part(width, across), _even_part(height, down))
        for across, down in ((4, 4), (8, 4), (8, 8), (16, 8), (16, 16))
    ):
        patches = _Patches(job, patch)
        extents = cost.extents_of(patches)
        for core in _cores(patches, extents.rows) if extents.rows <= _MOST_PIXELS else ():
            kept = extents.rows * core.block[0] * job.producer.out.itemsize
            if target.allows(core.thread_count, core.shared_bytes + kept):
                groups = math.ceil(
                    extents.batches * math.ceil(extents.columns / core.block[0]) / target.cores
                )
                warps = math.prod(patch) * core.block[0] / VECTOR / 32
                time = (
                    cost.nanoseconds(extents, core, target.cores)
                    + groups * warps * taps * _TAP_NANOSECONDS / 4
                )
                timed.append(
                    (
                        isinstance(core, SubgroupTiles) and not target.use_matrices,
                        time,
                        Config(patch, core),
                    )
                )
    return [config for *_, config in sorted(timed, key=lambda entry: entry[:2])]


def _even_part(length: int, most: int) -> int:
    return math.ceil(length / math.ceil(length / most))


def _cores(patches: _Patches, rows: int) -> Iterator[gemm.Config]:
    """Configurations whose block covers all the rows of a patch."""
    target, dtype = patches.target, patches.dtype
    fragment = target.device.matrix_shape(dtype)
    if fragment and matrix_core.suits(patches) and staging.suits(patches):
        words = fragment[2] // lang.per_word(patches.factor_type)
        steps = math.ceil(sizes.evaluate(patches.depth) / fragment[2])
        for across, down, slabs in itertools.product((1, 2, 4), (1, 2), (1, 2)):
            subgroups = math.ceil(rows / fragment[0] / down)
            slab = -(-math.ceil(steps / slabs) * words // 4) * 4
            if 2 <= subgroups <= 16 and slabs <= steps:
                size = target.device.subgroup_size
                yield matrix_core.Config(
                    "matrix", fragment, (across, down), (1, subgroups), 1, size, slab
                )
        for across, down, split in itertools.product((1, 2, 4), (1, 2), (1, 2, 4)):
            subgroups, ahead = (
                math.ceil(rows / fragment[0] / down),
                min(math.ceil(steps / 2 / split), 4),
            )
            if (
                direct_core.suits(patches)
                and 2 <= subgroups * split <= 16
                and 2 * split <= steps + 1
            ):
                yield from direct_core.arranged(
                    target, dtype, (across, down), (1, subgroups), split, ahead
                )
        if target.use_matrices:
            return
    core = "fma" if dtype != "int8" else "dot" if target.device.fast_dot else "integer"
    chunk = max(target.thread_bytes // patches.factor_type.itemsize, VECTOR)
    for across, down, split in itertools.product((2, 4, 8), (2, 4), (1, 2, 4)):
        threads = across, math.ceil(rows / down)
        yield thread_core.Config(
            core, (VECTOR, down), threads, split, chunk, 1 + target.spare_registers
        )


def run(job: Job, config: Config) -> None:
    patches, (channels, rows) = _Patches(job, config.patch), config.gemm.block
    tile = launch_tiles(patches, rows, channels, config.gemm.thread_count)
    image, corner, region = patches.corners(tile.batch)
    patches.kept = _Kept(patches, region, tile.column, channels)
    reader, vectors = replace(job, inputs=[patches.kept, *job.inputs[1:]]), channels // VECTOR
    # A thread keeps its channels through every turn, so it loads their weights once, and early.
    first_pixel, vector = sizes.divide(tile.thread, vectors)
    pixels, stride = math.prod(config.patch), tile.threads // vectors
    layer = depthwise.Layer(reader, depthwise.Config((1, 1), VECTOR, "unrolled"))

    def output(turn: Size) -> depthwise.Tile:
        y, x = sizes.unravel(first_pixel + turn * stride, patches.patch)
        return depthwise.Tile(
            layer, [image, corner[0] + y, corner[1] + x, tile.column // VECTOR + vector]
        )

    def finish(turn: Size, state: list[Value]) -> list[Value]:
        with lang.when(
            lang.all_of(
                lang.within(first_pixel + turn * stride, pixels), lang.within(first_pixel, stride)
            )
        ):
            one = output(turn)
            one.write(0, one.accumulate(range(patches.windows[0].size), layer.zeros))
        return state

    output(0).prefetch(0, weights=True)
    gemm.multiply(patches, config.gemm, tile)
    lang.barrier()
    lang.fold(math.ceil(pixels / stride), [], finish)
