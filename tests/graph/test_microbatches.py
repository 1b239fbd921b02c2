"""A large batch, whose first layers run on one part while the next is being copied."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import vulkite
from bench.architectures import UNet
from bench.models import with_real_statistics
from tests.support import Function, assert_matches, graph_of, ops, roomy_target
from vulkite import planner
from vulkite.runtime import transfers
from vulkite.runtime.commands import Commands
from vulkite.targets.costs import MicrobatchCosts


def residual(x, first, second, last):
    x = first(x)
    return last(second(x).relu() + x).mean((2, 3))


def convolutions():
    return nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, 1, 1), nn.Conv2d(8, 4, 1)


def split(module, *inputs, operations_for_a_byte=1e9, **rules):
    microbatching = MicrobatchCosts(16, 1, operations_for_a_byte, operations_for_a_byte)
    target = replace(roomy_target(), cores=1, microbatching=microbatching, **rules)
    model = vulkite.Model(planner.plan(graph_of(module.eval(), *inputs), target))
    assert_matches(model(*inputs), module(*inputs).detach())
    return model


def ends(model):
    return [end for _, end in model.inputs[0].microbatches]


@pytest.mark.parametrize(("batch", "expected"), [(1, []), (2, [1, 2]), (7, [1, 3, 5, 7])])
def test_each_microbatch_is_submitted_once_its_part_is_there(batch, expected, monkeypatch):
    module, x = Function(residual, *convolutions()), torch.randn(batch, 3, 9, 9)
    model = split(module, x)
    assert ends(model) == expected
    assert len(model.program.blocks("weights")) == 3

    submit = Commands.submit
    monkeypatch.setattr(
        Commands, "submit", lambda c: (submit(c), c.lib.vkQueueWaitIdle(c.device.queue))
    )
    assert_matches(model(-x), module(-x).detach())


def test_a_microbatch_waits_for_every_core_that_copies_it():
    """A row of over 3 MiB is shared unevenly among up to three cores."""
    source, ends, seen = np.arange(1.0, 1 + 7 * 400_001).reshape(7, -1), [1, 4, 7], []
    view = np.zeros_like(source)
    mapped = transfers.Mapped([view], 0)
    mapped.write_in_microbatches(source, ends, lambda i: seen.append(view[: ends[i]].copy()))
    assert [np.array_equal(part, source[:end]) for part, end in zip(seen, ends)] == [True] * 3
    source = np.full(source.shape, 1.0, object)
    source[3, -1] = "in the last core's share"
    with pytest.raises(ValueError, match="last core"):
        mapped.write_in_microbatches(source, ends, lambda i: seen.append(i))
    assert seen[3:] == [0]


def test_the_parts_join_once_the_copy_is_hidden():
    model = split(
        Function(residual, *convolutions()),
        torch.randn(4, 3, 9, 9),
        operations_for_a_byte=1,
    )
    assert ops(model).count("conv2d") == 4 + 1


@pytest.mark.parametrize(
    "mix", [lambda x: x - x.mean(0), lambda x: x.flip(0), lambda x: x.softmax(0)]
)
def test_layers_that_mix_the_batch_see_all_of_it(mix):
    first, second, last = convolutions()
    module = nn.Sequential(first, second, Function(mix), last)
    assert ends(split(module, torch.randn(4, 3, 9, 9))) == [1, 2, 3, 4]


def test_the_largest_of_several_inputs_is_split():
    first, second, _ = convolutions()
    module = Function(lambda gain, x, first, second: second(first(x * gain)), first, second)
    inputs = torch.randn(4, 3, 1, 1), torch.randn(4, 3, 9, 9)
    model = split(module, *inputs)
    assert [len(port.microbatches) for port in model.inputs] == [0, 4]


def test_winograd_runs_on_each_microbatch():
    layers = (nn.Conv2d(4, 4, 3, 1, 1) for _ in range(3))
    model = split(nn.Sequential(*layers), torch.randn(2, 4, 9, 9), winograd_from=(1, 1))
    assert ends(model) == [1, 2]
    assert ops(model).count("winograd_transform") == 2 * (2 + 2 + 1)


def test_skip_connections():
    assert ends(split(with_real_statistics(UNet(), (3, 16, 16)), torch.randn(2, 3, 16, 16)))


def test_every_way_to_call_a_staged_model(tmp_path):
    module, x = Function(residual, *convolutions()).requires_grad_(False), torch.randn(4, 3, 9, 9)
    split(module, x).save(tmp_path / "split.vulkite")
    model = vulkite.load(tmp_path / "split.vulkite")
    assert ends(model) == [1, 2, 3, 4]
    assert_matches(list(model.map([x, -x, 2 * x])), [module(x), module(-x), module(2 * x)])
    assert_matches(model.frame(x)(), module(x))
    assert_matches(model(np.asfortranarray(x)), module(x))
