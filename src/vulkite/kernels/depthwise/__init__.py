"""Depthwise convolution, channels last. One thread computes a tile of pixels for a few channels."""

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import INT8
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.arithmetic import arithmetic_named
from vulkite.kernels.common.job import Job
from vulkite.kernels.depthwise import configs, counts
from vulkite.kernels.depthwise.configs import SPLIT_TILES, Config
from vulkite.kernels.depthwise.layers import Layer, LeanLayer
from vulkite.kernels.depthwise.tile import Tile
from vulkite.sizes import Size

__all__ = ["Config", "Layer", "Tile", "candidates", "name", "run"]


def name(job: Job) -> str:
    return "depthwise_conv2d"


def candidates(job: Job) -> list[Config]:
    lean, general = counts.candidates(job), configs.candidates(job)
    return lean + general if job.target.chip else general + lean


def run(job: Job, config: Config) -> None:
    (width, height), lanes = config.tile, config.lanes
    batch, channels, rows, columns = job.node.shape
    grid = batch, *map(sizes.ceil_div, (rows, columns, channels), (height, width, lanes))
    if config.rows == "split":
        _run_split(job, config, grid)
        return
    with lang.each_thread(grid, job.target.threads) as place:
        tile = Tile(_layer(job, config), config.tile, place)
        tile.prefetch(0)
        for pixel, sums in enumerate(tile.sums(config.rows)):
            tile.write(pixel, sums)


def _layer(job: Job, config: Config) -> Layer:
    if config.arithmetic:
        arithmetic = arithmetic_named(config.arithmetic, job.target, job.inputs[0].dtype == INT8)
        return LeanLayer(job, config.lanes, arithmetic)
    return Layer(job, config.lanes)


def _run_split(job: Job, config: Config, grid: tuple[Size, ...]) -> None:
    """A thread for each kernel row. They then take the tile's pixels in turn, and add them up."""
    width, lanes, kernel_rows = config.tile[0], config.lanes, ops.Conv.of(job.node).windows[0].size
    count, threads = sizes.product(grid), SPLIT_TILES * kernel_rows
    group, thread = lang.launch(sizes.ceil_div(count, SPLIT_TILES), threads)
    ky, local = sizes.divide(thread, SPLIT_TILES)
    number = group * SPLIT_TILES + local
    place = sizes.unravel(sizes.minimum(number, count - 1), grid)
    tile = Tile(Layer(job, lanes), config.tile, place)
    tile.prefetch(ky)
    shared = lang.Shared(threads * width * lanes, width=VECTOR)

    def word(row: Size, pixel: Size) -> Size:
        return sizes.ravel([row, pixel, local, 0], [kernel_rows, width, SPLIT_TILES, lanes])

    for pixel, sums in enumerate(tile.accumulate(tile.zeros(), [ky], range(tile.windows[1].size))):
        shared.write(word(ky, pixel), sums)
    lang.barrier()
    for first in range(0, width, kernel_rows):
        with lang.when(lang.all_of(lang.within(first + ky, width), lang.within(number, count))):
            parts = [
                shared.read(word(row, first + ky), lanes, tile.layer.type)
                for row in range(kernel_rows)
            ]
            tile.write(first + ky, [sum(lane[1:], lane[0]) for lane in zip(*parts)])
