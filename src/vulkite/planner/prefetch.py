"""Reading each step's weights into the GPU's cache beside the step before it.

A small step mostly waits for memory. It waits longer if the weights are too large to stay cached.
"""

from collections.abc import Sequence
from functools import cache

from vulkite import lang, sizes
from vulkite.graph.node import INT32
from vulkite.program import Block, Needs, Step
from vulkite.targets import Target

_THREADS, _LINES_FOR_A_THREAD = 128, 4


def prefetches(steps: Sequence[Step], target: Target) -> list[list[Step]]:
    """For each step, those to put before it."""
    weights = [[block for block in step.bindings if block.data is not None] for step in steps]
    total = sum(sizes.evaluate(block.nbytes) for block in {b for some in weights for b in some})
    if not 0 < target.cache_bytes < total:
        return [[] for _ in steps]
    costs = target.costs.prefetch

    def of(step: Step, blocks: list[Block]) -> list[Step]:
        nbytes = sum(sizes.evaluate(block.nbytes) for block in step.bindings)
        small = nbytes < costs.cache_share * target.cache_bytes
        if step is steps[0] or not (small and step.op.endswith("conv2d")):
            return []
        large = [block for block in blocks if sizes.evaluate(block.nbytes) >= costs.fewest_bytes]
        return [_prefetch(step, block, costs.line_bytes // 4) for block in large]

    return [*map(of, steps, weights)]


def _prefetch(step: Step, weights: Block, line_words: int) -> Step:
    shader, given = _shader(line_words), {"words": sizes.evaluate(weights.nbytes) // 4}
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
def _shader(line_words: int) -> lang.Shader:
    """One for every size, since each pipeline adds to the time that loading takes."""
    words = sizes.dimension("words")

    def kernel() -> None:
        weights = lang.Array(lang.Memory("weights"), INT32, words)
        count = sizes.ceil_div(words, line_words * _LINES_FOR_A_THREAD)
        with lang.each_thread([count], _THREADS) as [thread]:
            lines = (thread + turn * count for turn in range(_LINES_FOR_A_THREAD))
            total = sum((weights.read(line * line_words)[0] for line in lines), lang.as_value(0))
            with lang.when(lang.apply("equal", total, 1)):  # Or the driver would drop the loads.
                lang.Array(lang.Memory("unused"), INT32, 1).write(0, [total])

    return lang.trace(kernel)
