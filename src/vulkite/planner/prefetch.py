"""Reading each step's weights into the GPU's cache beside the step before it.

A small step mostly waits for memory. It waits longer if the weights are too large to stay cached.
"""

from collections.abc import Sequence
from functools import cache

from vulkite import lang, sizes
from vulkite.graph.node import INT32
from vulkite.program import Block, Needs, Step
from vulkite.targets import Target

_LINE_WORDS, _THREADS, _LINES_FOR_A_THREAD = 16, 128, 4
_FEWEST_BYTES = 60_000


def with_prefetches(steps: Sequence[Step], target: Target) -> list[Step]:
    weights = [[block for block in step.bindings if block.data is not None] for step in steps]
    total = sum(sizes.evaluate(block.nbytes) for blocks in weights for block in blocks)
    if not 0 < target.cache_bytes < total:
        return list(steps)
    result = []
    for number, (step, blocks) in enumerate(zip(steps, weights)):
        small = sum(sizes.evaluate(b.nbytes) for b in step.bindings) < target.cache_bytes // 4
        for block in blocks if number and small and step.op.endswith("conv2d") else ():
            if sizes.evaluate(block.nbytes) >= _FEWEST_BYTES:
                result.append(_prefetch(step, block))
        result.append(step)
    return result


def _prefetch(step: Step, weights: Block) -> Step:
    shader, given = _shader(), {"words": sizes.evaluate(weights.nbytes) // 4}
    return Step(
        op="prefetch",
        dtype=step.dtype,
        config={},
        nodes=step.nodes[:1],
        spirv=shader.spirv,
        bindings=(weights, Block("unused", "activation", lang.VECTOR_BYTES)),
        written=1,
        groups=sizes.evaluate(shader.groups, given),
        parameters=tuple(sizes.evaluate(size, given) for size in shader.parameters),
        needs=Needs(shader.features, shader.threads, 0, len(shader.buffers), 0),
    )


@cache
def _shader() -> lang.Shader:
    """One for every size, since each pipeline adds to the time that loading takes."""
    words = sizes.dimension("words")

    def kernel() -> None:
        weights = lang.Array(lang.Memory("weights"), INT32, words)
        count = sizes.ceil_div(words, _LINE_WORDS * _LINES_FOR_A_THREAD)
        with lang.each_thread([count], _THREADS) as [thread]:
            lines = (thread + turn * count for turn in range(_LINES_FOR_A_THREAD))
            total = sum((weights.read(line * _LINE_WORDS)[0] for line in lines), lang.as_value(0))
            with lang.when(lang.apply("equal", total, 1)):  # Or the driver would drop the loads.
                lang.Array(lang.Memory("unused"), INT32, 1).write(0, [total])

    return lang.trace(kernel)
