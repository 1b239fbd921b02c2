"""Frames in flight, writing into the model's own buffers, and uint8 images."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

import vulkite
from tests.api.test_api import affine
from tests.support import assert_matches, integers, node, onnx_model, random


def test_map_keeps_order_across_sizes_and_reused_arrays():
    model, reused = vulkite.compile(affine(["n"])), np.zeros(9, "f")

    def frames():
        for k in range(20):
            reused[:] = k
            yield reused[: 1 + k % 9]

    assert [y.tolist() for y in model.map(frames())] == [
        [2 * k + 1] * (1 + k % 9) for k in range(20)
    ]


def test_map_takes_tuples_and_dicts():
    model, a, b = (
        vulkite.compile(onnx_model(node("Sub", "a b"), {"a": [1], "b": [1]})),
        torch.ones(1),
        torch.zeros(1),
    )
    assert [y.item() for y in model.map([(a, b), {"b": a, "a": b}])] == [1, -1]


def test_an_abandoned_or_failed_map_leaves_the_model_usable():
    model, x = vulkite.compile(affine([2])), random(2)
    next(model.map([x] * 9))
    with pytest.raises(vulkite.InputError):
        list(model.map([x, x, random(3)]))
    assert_matches(model(x), 2 * x + 1)
    model.close()
    assert not model._pool.idle


def test_writing_into_a_frame():
    model = vulkite.compile(affine([4]))
    frame = model.frame(np.zeros(4, "f"))
    first = frame()
    frame.inputs[0][1:] = 3
    model(random(4))
    assert (first.tolist(), frame().tolist()) == ([1] * 4, [1, 7, 7, 7])
    part = frame.inputs[0][2:]
    model.close()
    del frame, model
    gc.collect()
    assert part.tolist() == [3, 3]


@pytest.mark.parametrize("shapes", [None, {"input": (None, 3, None, None)}])
def test_normalising_on_the_gpu(shapes):
    module, mean, std = nn.Conv2d(3, 5, 3, padding=1).requires_grad_(False), [0.4, 0.5, 0.6], 0.25
    model = vulkite.compile(module, torch.randn(2, 3, 7, 5), shapes=shapes, normalize=(mean, std))
    pixels = integers(np.uint8, 2, 7, 5, 3)
    assert_matches(
        model(pixels), module(torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2))
    )
    assert len(model.steps) == 3
