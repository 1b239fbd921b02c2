"""The ways to run any depthwise convolution, ranked by what timings taught."""

import itertools
from dataclasses import dataclass

from vulkite.graph import ops
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.job import Job

TILES = (1, 1), (2, 1), (4, 1), (2, 2), (4, 2)
UNROLLED_TAPS = 25
SPLIT_TILES = 32  # In a workgroup whose threads split the kernel's rows.


@dataclass(frozen=True)
class Config:
    tile: tuple[int, int]  # Width and height.
    lanes: int
    # How the kernel's rows are taken: "unrolled", in a "loop" that needs fewer registers, in a loop
    # over their "taps" that needs fewer still, or "split" between threads. Only when unrolled is a
    # tile more than one row high.
    rows: str
    arithmetic: str = ""  # With one, it is a `LeanLayer`.


def candidates(job: Job) -> list[Config]:
    target, (down, across) = job.target, ops.Conv.of(job.node).windows
    taps, split_threads = down.size * across.size, SPLIT_TILES * down.size
    lane_counts = dict.fromkeys([VECTOR, job.lanes(max(job.out.itemsize, 2))])
    configs = []
    for tile, lanes in itertools.product(TILES, lane_counts):
        can_split = down.size > 1 and target.allows(
            split_threads, 4 * split_threads * tile[0] * lanes
        )
        possible = {
            "unrolled": taps <= UNROLLED_TAPS,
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
