"""Softmax and the norms in one dispatch: find each slice's statistics, then write the slice."""

from vulkite import lang
from vulkite.graph import ops
from vulkite.kernels.access.tensors import VECTOR, Index
from vulkite.kernels.common import workgroup_reduce
from vulkite.kernels.common.job import Job
from vulkite.lang import Truth, Value

candidates = workgroup_reduce.candidates


def name(job: Job) -> str:
    kind = ops.Normalize.of(job.node).kind
    return {"standard": "layer_norm", "rms": "rms_norm"}.get(kind, kind)


def _log1p(x: Value) -> Value:
    return lang.select(x < 0.01, x * (1 - x * (1 / 2 - x * (1 / 3))), lang.apply("log", x + 1))


def run(job: Job, config: workgroup_reduce.Config) -> None:
    op = ops.Normalize.of(job.node)
    threads, kind = workgroup_reduce.WorkgroupReduce(job, config), op.kind
    if job.target.prefetches_epilogue:
        threads.prefetch(job.out)
    if kind == "softmax":
        centre = threads.total("max")
        sums = threads.total("add", lambda lane, x: lang.apply("exp", x - centre[lane]))
    elif kind == "log_softmax":
        # The largest terms are exactly 1. Counting them apart keeps the digits of a small rest.
        centre = threads.total("max")
        ones = threads.total("add", lambda lane, x: lang.select(x < centre[lane], 0.0, 1.0))
        rests = threads.total(
            "add",
            lambda lane, x: lang.select(x < centre[lane], lang.apply("exp", x - centre[lane]), 0.0),
        )
        sums = [_log1p(count - 1 + rest) for count, rest in zip(ones, rests)]
    else:
        count = lang.convert(op.terms(job.node), lang.FLOAT)
        centre = [lang.as_value(0.0)] * VECTOR
        if kind == "standard":
            centre = [total / count for total in threads.total("add")]
        squares = threads.total("add", lambda lane, x: (x - centre[lane]) * (x - centre[lane]))
        sums = [lang.apply("sqrt", total / count + op.epsilon) for total in squares]

    def finish(lane: int, x: Value) -> Value:
        # A lone term is its own centre, which `lang` must see to keep a NaN.
        centred = x - (x if kind != "rms" and op.terms(job.node) == 1 else centre[lane])
        if kind == "log_softmax":
            return centred - sums[lane]
        return (lang.apply("exp", centred) if kind == "softmax" else centred) * (1 / sums[lane])

    def write(index: Index, values: list[Value], exists: Truth, state: list[Value]) -> list[Value]:
        finished = [finish(lane, x) for lane, x in enumerate(values)]
        job.out.write(index, finished, lang.all_of(threads.exists, exists))
        return state

    threads.sweep([], write)
