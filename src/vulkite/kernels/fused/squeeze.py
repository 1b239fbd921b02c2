"""Global average pooling and a product with weights. A workgroup does one slice of the channels."""

import math

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.kernels.access.tensors import VECTOR, Constant
from vulkite.kernels.access.weights import stored_weights
from vulkite.kernels.common import workgroup_reduce
from vulkite.kernels.common.job import Job


def name(job: Job) -> str:
    return "pooled_conv2d"


def candidates(job: Job) -> list[workgroup_reduce.Config]:
    teams = sizes.evaluate(job.inputs[1].shape[1] // job.node.shape[2]) // VECTOR
    pixels = job.estimate(sizes.product(job.inputs[0].shape[2:]))
    best = max(3 * pixels**0.5, pixels / 8)  # Few enough loads for all to be in flight at once.
    splits = [2**n for n in range(2, 10) if job.target.allows(teams * 2**n, 32 * teams * 2**n)]
    vectors = sizes.evaluate(job.node.shape[1]) // VECTOR
    splits.sort(key=lambda split: (split < vectors, abs(math.log2(split / best))))
    return [workgroup_reduce.Config(teams, split) for split in splits]


def run(job: Job, config: workgroup_reduce.Config) -> None:
    weight, outputs = job.inputs[1], job.node.shape[1]
    assert isinstance(weight, Constant)
    vectors, channels = sizes.evaluate(outputs) // VECTOR, weight.data.shape[1]
    data = stored_weights(weight.data, job.dtype).reshape(vectors, VECTOR, channels)
    packed = job.constants.add(data.transpose(0, 2, 1))
    threads = workgroup_reduce.WorkgroupReduce(job, config, vectors=channels // VECTOR)
    image, channel = threads.index(0)[:2]
    # The threads that shared a vector of channels now share out the outputs.
    turns = [threads.part + first for first in range(0, vectors, config.split)]
    weights = [
        packed.read((vector * channels + channel) * VECTOR, VECTOR * VECTOR) for vector in turns
    ]
    means = [total * ops.PooledProduct.of(job.node).factor for total in threads.total("add")]
    exists = lang.within(channel, job.inputs[0].shape[1])
    means = [lang.select(exists, mean, 0.0) for mean in means]
    shared = lang.Shared(config.split * config.teams * VECTOR, VECTOR)
    for turn, (vector, values) in enumerate(zip(turns, weights)):
        sums = [lang.as_value(0.0)] * VECTOR
        for at, value in enumerate(values):
            sums[at % VECTOR] = lang.multiply_add(means[at // VECTOR], value, sums[at % VECTOR])
        if turn:
            lang.barrier()
        shared.write((threads.part * config.teams + threads.local) * VECTOR, sums)
        lang.barrier()
        with lang.when(lang.all_of(lang.within(threads.local, 1), lang.within(vector, vectors))):
            parts = shared.read(
                threads.part * config.teams * VECTOR, config.teams * VECTOR, lang.FLOAT
            )
            totals = [sum(parts[lane + VECTOR :: VECTOR], parts[lane]) for lane in range(VECTOR)]
            job.out.write([image, vector * VECTOR, channel // (config.teams * VECTOR), 0], totals)
