"""Tracing a draft leaves it as it was."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.fingerprint import H100
from tests.support import Function, graph_of
from vulkite import planner, targets


def layers(x, grow, depthwise, squeeze, excite, project, first, norm, second):
    x = depthwise(F.silu(grow(x)))
    x = project(x * excite(F.relu(squeeze(x.mean((2, 3), keepdim=True)))).sigmoid())
    x = second(norm(first(x.flatten(2).transpose(1, 2))))[None]
    return F.scaled_dot_product_attention(x, x, x)


@pytest.fixture(scope="module")
def plan():
    parts = (
        nn.Conv2d(8, 32, 1),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Conv2d(32, 8, 1),
        nn.Conv2d(8, 32, 1),
        nn.Conv2d(32, 16, 1),
        nn.Linear(16, 64),
        nn.LayerNorm(64),
        nn.Linear(64, 32),
    )
    graph = graph_of(Function(layers, *parts).eval(), torch.randn(1, 8, 6, 6))
    return planner.prepare(graph, targets.named(H100), True)


def contents(step):
    """Blocks are equal only to themselves, and each trace makes its own for the weights."""
    blocks = [block if block.data is None else block.data.tobytes() for block in step.bindings]
    return replace(step, bindings=()), blocks


def test_tracing_again_gives_the_same_step(plan):
    ops = set()
    for group in plan.groups:
        draft = plan.draft(group)
        configs = draft.candidates()
        best, other = configs[0], configs[len(configs) // 2]
        first = draft.trace(best)
        between = draft.trace(other)
        assert contents(draft.trace(best)) == contents(first)
        assert contents(between) == contents(plan.draft(group).trace(other))
        ops.add(first.op)
    assert ops >= {"pointwise_depthwise_conv2d", "excited_conv2d", "matmul", "attention"}
