"""A squeeze-and-excite's gate, worked out by each workgroup of the convolution that it scales."""

import math

import numpy as np

from vulkite import lang, sizes
from vulkite.graph.node import Node, is_numeric
from vulkite.graph.passes.convolution import is_dense_pointwise
from vulkite.kernels import gemm
from vulkite.kernels.access.tensors import VECTOR, Index, Tensor
from vulkite.kernels.common.job import Job
from vulkite.kernels.gemm import cost
from vulkite.kernels.gemm.problems import problem_of
from vulkite.kernels.gemm.tiles import Tile, launch_tiles
from vulkite.lang import Value
from vulkite.sizes import Size

_FAVOURITES = 40


def suits(first: Node, second: Node) -> bool:
    if not (is_dense_pointwise(first) and is_dense_pointwise(second)):
        return False
    gate = first.size == first.shape[1] and first.dtype.kind == "f" and is_numeric(first.inputs[1])
    return gate and isinstance(second.size, int) and second.size != second.shape[1]


def name(job: Job) -> str:
    return "excited_conv2d"


def pays(job: Job) -> bool:
    saved = job.target.costs.squeeze_excite.dispatch_time
    return any(_nanoseconds(job, config) < saved for config in candidates(job)[:1])


def candidates(job: Job) -> list[cost.Config]:
    assert job.producer is not None
    extents = cost.extents_of(problem_of(job))
    shared_bytes = 4 * sizes.evaluate(sum(job.producer.inputs[1].shape) + 2 * VECTOR)
    times = {
        config: cost.nanoseconds(extents, config, job.target) + _nanoseconds(job, config)
        for config in cost.ranked(problem_of(job))[:_FAVOURITES]
        if job.target.allows(0, config.shared_bytes + shared_bytes)
    }
    return sorted(times, key=times.__getitem__)


def _nanoseconds(job: Job, config: gemm.Config) -> float:
    """What the gate adds to the busiest core."""
    assert job.producer is not None
    problem, (columns, rows) = problem_of(job), config.block
    channels, depth = map(sizes.evaluate, job.producer.inputs[1].shape[:2])
    groups = sizes.ceil_div(problem.rows, rows) * sizes.ceil_div(problem.columns, columns)
    costs, nbytes = job.target.costs.squeeze_excite, channels * depth * problem.factor_type.itemsize
    each = costs.gate_time + nbytes / costs.bytes_in_a_nanosecond
    terms = math.ceil(channels / config.thread_count) * depth
    return math.ceil(sizes.evaluate(groups) / job.target.cores) * each + terms * costs.term_time


def run(job: Job, config: gemm.Config) -> None:
    assert job.producer is not None
    columns, rows = config.block
    tile = launch_tiles(problem_of(job), rows, columns, config.thread_count)
    problem = problem_of(job.fed_by(_Gate(job.producer, tile)))
    gemm.multiply(problem, config, tile, problem.write)


class _Gate(Tensor):
    """Computed into shared memory on construction, by a thread for each channel."""

    def __init__(self, job: Job, tile: Tile) -> None:
        self.shape = job.node.shape
        self.dtype = job.node.dtype
        [data] = problem_of(job).constant_matrix()
        run = lang.VECTOR_BYTES // data.itemsize
        data = np.pad(data, [(0, 0), (0, -data.shape[1] % run)])
        channels, depth = data.shape
        packed = job.constants.add(data.reshape(channels, -1, run).swapaxes(0, 1))

        def weights_of(channel: Size) -> list[Value]:
            runs = (packed.read(k * channels + channel * run, run) for k in range(0, depth, run))
            return [weight for values in runs for weight in values]

        own = [first + tile.thread for first in range(0, channels, tile.threads)]
        weights = [weights_of(channel) for channel in own]
        for channel in own:
            job.out.finished([0, channel, 0, 0], [lang.as_value(0.0)])  # Starts the bias's load.
        inputs = _shared_inputs(job.inputs[0], depth, tile)
        self.shared = lang.Shared(channels, width=1)
        for channel, row in zip(own, weights):
            sums = [lang.as_value(0.0)] * VECTOR
            for k, pair in enumerate(zip(inputs, row)):
                sums[k % VECTOR] = lang.multiply_add(*pair, sums[k % VECTOR])
            with lang.when(lang.within(channel, channels)):
                gate = job.out.finished([0, channel, 0, 0], [sum(sums[1:], sums[0])])
                self.shared.write(channel, gate)
        lang.barrier()

    def at(self, index: Index) -> Value:
        def read() -> Value:
            channel = sizes.minimum(sizes.maximum(index[1], 0), self.shape[1] - 1)
            return self.shared.read(channel, 1, lang.FLOAT)[0]

        return lang.remembered((self, index[1]), read)


def _shared_inputs(x: Tensor, depth: int, tile: Tile) -> list[Value]:
    """Each is a sum of a squeeze's partial results, so one thread works it out for all."""
    shared = lang.Shared(depth, VECTOR)
    for first in range(0, depth // VECTOR, tile.threads):
        with lang.when(lang.within(k := VECTOR * (first + tile.thread), depth)):
            shared.write(k, x.run([0, k, 0, 0], 1, VECTOR, lang.within(k, x.shape[1])))
    lang.barrier()
    return shared.read(0, depth, lang.FLOAT)
