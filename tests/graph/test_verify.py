"""The verifier, the listing, and what an anchor must define."""

from dataclasses import replace

import numpy as np
import pytest

from vulkite.graph import ops, reductions, views, windows
from vulkite.graph.listing import listing
from vulkite.graph.node import FLOAT32, INT32, Graph, constant, make, source
from vulkite.graph.verify import MalformedGraphError, verify

with source("x"):
    X = make(ops.Input(), (), (1, 4, 6, 6), FLOAT32)


def conv():
    return windows.conv(X, constant(np.ones((8, 4, 3, 3), "float32")), [ops.Window(3)] * 2, 1)


@pytest.mark.parametrize(
    ("node", "change", "fault"),
    [
        (conv(), {"shape": (1, 8, 6, 6)}, r"should be \[1, 8, 4, 4\]"),
        (conv(), {"op": ops.Conv((ops.Window(7),) * 2, 1)}, "does not fit"),
        (reductions.reduce(X, "add", [2]), {"op": ops.Reduce((3,), "add")}, "should be"),
        (X + 1, {"inputs": (X, constant(1, INT32))}, "mixes types"),
        (X + 1, {"inputs": (X, constant([1, 2], FLOAT32))}, "do not broadcast"),
        (X + 1, {"inputs": (replace(X), X)}, "not one of the graph's inputs"),
        (views.reshape(X, [4, 36]), {"shape": (4, 35)}, "number of elements"),
        (views.swap_axes(X, 1, 2), {"dtype": INT32}, "mixes types"),
    ],
)
def test_a_malformed_node_is_found(node, change, fault):
    verify(Graph((X,), (("y", node),)))
    with pytest.raises(MalformedGraphError, match=fault):
        verify(Graph((X,), (("y", replace(node, **change)),)))


def test_the_listing():
    with source("two\nlines"):
        y = reductions.reduce(X * 2, "max", [1])
    assert listing(Graph((X,), (("y", y),))).splitlines() == [
        "%0: float32[1, 4, 6, 6] = input()  # 'x'",
        r"%1: float32[] = constant(2.0)  # 'two\nlines'",
        r"%2: float32[1, 4, 6, 6] = mul(%0, %1)  # 'two\nlines'",
        r"%3: float32[1, 1, 6, 6] = reduce(%2, axes=(1,), combine='max')  # 'two\nlines'",
        "output 'y' = %3",
    ]


def test_an_anchor_has_no_default_rules():
    class Forgetful(ops.Anchor):
        reads, writes, rereads, is_wide = (), None, False, False

    with pytest.raises(TypeError, match="input_axes"):
        Forgetful()
