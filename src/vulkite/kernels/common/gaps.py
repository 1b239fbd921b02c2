"""Convolutions whose weights have gaps: merged groups, and the phases of a transposed one.

The kernels multiply by a gap as by any zero, which would carry a NaN or an infinity to results that
do not depend on it. So a thread that gets NaN works those results out again, slowly, without them.
"""

from collections.abc import Sequence

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import Node
from vulkite.kernels.access.tensors import Index, Tensor, broadcast_index
from vulkite.lang import Value
from vulkite.sizes import Size


def without_gaps(
    conv: Node, inputs: Sequence[Tensor], index: Index, values: Sequence[Value]
) -> list[Value]:
    """`values` is a run of the result's channels, from `index`."""
    (x, weight, _, used), (image, first, *pixel) = inputs, index
    outputs, group_inputs, *taps = weight.shape
    terms = sizes.product([group_inputs, *taps])

    def add_term(term: Size, state: list[Value]) -> list[Value]:
        channel, *tap = sizes.unravel(term, [group_inputs, *taps])
        source = [
            window.source(*pair) for window, *pair in zip(ops.Conv.of(conv).windows, pixel, tap)
        ]
        inside = lang.all_of(*map(lang.within, source, x.shape[2:]))
        done, *sums = state
        for lane in range(len(sums)):
            place = [first + lane, channel, *tap]
            group = (first + lane) // (outputs // ops.Conv.of(conv).groups)
            value = x.at([image, group * group_inputs + channel, *source])
            counts = lang.all_of(inside, used.at(broadcast_index(place, used.shape)))
            product = value * lang.convert(weight.at(place), lang.FLOAT)
            sums[lane] += lang.select(counts, product, 0.0)
        return [done + 1, *sums]

    spoiled = lang.apply("is_nan", sum(values[1:], values[0]))
    count = lang.as_index(lang.select(spoiled, lang.as_value(terms), 0), terms + 1)
    start = [lang.as_value(0), *[lang.as_value(0.0)] * len(values)]
    done, *sums = lang.fold(count, start, add_term, short=True, counted=False)
    # A software driver may end the loop early, and then the NaN stays.
    return [lang.select(lang.apply("equal", done, terms), *pair) for pair in zip(sums, values)]
