import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.support import (
    Function,
    assert_matches,
    check,
    check_onnx,
    graph_of,
    node,
    ops,
    random,
    roomy_target,
    run_onnx,
)
from vulkite import lang, planner
from vulkite.kernels import depthwise, gemm

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(1, 1, 1), (1, 1, 1, 1)),
        (lambda: nn.Conv2d(3, 33, 7, 2, 3), (1, 3, 19, 22)),
        (lambda: nn.Conv2d(31, 7, (1, 5), (1, 3), (0, 4), (1, 2)), (2, 31, 4, 17)),
        (lambda: nn.Conv2d(32, 10, 1, 2), (3, 32, 5, 7)),
        (lambda: nn.Conv2d(5, 6, 4, padding="same"), (1, 5, 6, 7)),
        (lambda: nn.Conv2d(5, 6, 3, padding=2, padding_mode="reflect"), (1, 5, 6, 7)),
        (lambda: nn.Conv2d(24, 36, 3, groups=3), (2, 24, 5, 5)),
        (lambda: nn.Conv2d(15, 10, 3, groups=5), (2, 15, 5, 5)),
        (lambda: nn.Conv2d(14, 42, 1, groups=7), (1, 14, 3, 5)),
        (lambda: nn.Conv2d(6, 18, 3, groups=6), (1, 6, 7, 5)),
        (lambda: nn.Conv2d(5, 5, 9, padding=4, groups=5), (1, 5, 7, 12)),
        (lambda: nn.Conv1d(7, 9, 3, 2, 1), (2, 7, 21)),
        (lambda: nn.Conv2d(3, 4, 3), (3, 6, 6)),
        (lambda: nn.ConvTranspose2d(8, 12, 4, 2, 1), (2, 8, 5, 3)),
        (
            lambda: nn.ConvTranspose2d(6, 9, (3, 2), (2, 3), (2, 0), (1, 2), 3, dilation=(2, 1)),
            (1, 6, 4, 5),
        ),
        (lambda: nn.ConvTranspose2d(8, 8, 3, 2, groups=8), (1, 8, 4, 5)),
    ],
)
@pytest.mark.parametrize("precision", [None, pytest.param("fp16", marks=pytest.mark.full)])
def test_layers(layer, shape, precision):
    check(layer(), shape, precision=precision)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_weights_may_be_inputs(groups):
    inputs = {"x": random(2, 6, 7, 5), "w": random(6, 6 // groups, 3, 2), "b": random(6)}
    check_onnx(node("Conv", "x w b", group=groups, pads=[2, 0, 0, 1]), inputs)


@pytest.mark.parametrize(("stride", "dilation", "size"), [(2, 1, 5), (1, 2, 9), (2, 3, 5)])
def test_depthwise_with_stride_and_dilation(stride, dilation, size):
    model = check(nn.Conv2d(6, 6, 3, stride, dilation, dilation, groups=6), (1, 6, 9, 9))
    assert model.outputs[0].shape == (1, 6, size, size)
    assert "depthwise_conv2d" in ops(model)


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ({"auto_pad": "SAME_UPPER"}, [[45, 39], [66, 50]]),
        ({"pads": [0, 0, 1, 1]}, [[45, 39], [66, 50]]),
        ({"auto_pad": "SAME_LOWER"}, [[10, 24], [51, 90]]),
    ],
)
def test_uneven_padding(padding, expected):
    x, w = np.arange(16, dtype="f").reshape(1, 1, 4, 4), np.ones((1, 1, 3, 3), "f")
    y = run_onnx(node("Conv", "x w", strides=[2, 2], **padding), {"x": x}, {"w": w})
    assert y[0, 0].tolist() == expected


@pytest.mark.parametrize(
    "transposed",
    [
        lambda x, w: F.conv_transpose1d(x, w, stride=2, padding=1, output_padding=1),
        lambda x, w: F.conv_transpose2d(x[None], w[None], None, (1, 2), (0, 1), (0, 1)),
    ],
)
def test_transposed_with_output_padding(transposed):
    x, w = torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[[1.0, 10, 100]]])
    assert check(Function(transposed, w), x)(x).flatten().tolist() == [10, 102, 20, 203, 30, 300]


def test_groups_do_not_leak():
    x = torch.zeros(1, 6, 5, 5)
    x[:, :2].normal_()
    assert not check(nn.Conv2d(6, 9, 3, padding=1, groups=3, bias=False), x)(x)[:, 3:].any()


def test_images_of_a_batch_do_not_mix():
    module, x = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU()), torch.randn(3, 3, 7, 7)
    alone = vulkite.compile(module, x[:1])
    assert_matches(check(module, x)(x), torch.cat([alone(image[None]) for image in x]))


def listing(layer, shape, kernel, config=None):
    """The IR of the step that runs `layer`."""
    plan = planner.prepare(graph_of(layer, torch.randn(shape)), roomy_target(), half=False)
    job = plan.draft(next(group for group in plan.groups if group.anchor)).job
    return str(lang.trace(lambda: kernel.run(job, config or kernel.candidates(job)[0])))


@pytest.mark.parametrize(
    ("tile", "loads"), [((1, 1), 9), ((2, 1), 12), ((4, 1), 18), ((2, 2), 16), ((4, 2), 24)]
)
def test_a_depthwise_tile_loads_each_input_once(tile, loads):
    layer, config = nn.Conv2d(8, 8, 3, padding=1, groups=8), depthwise.Config(tile, 4, "unrolled")
    lines = listing(layer, (1, 8, 16, 16), depthwise, config).splitlines()
    assert sum(" load " in line and " load weights" not in line for line in lines) == loads


def test_pointwise_has_no_im2col_arithmetic():
    config = gemm.register_fma.Config("fma", (4, 1), (4, 16), split=1, chunk=4, unroll=1)
    pointwise, general = (
        listing(nn.Conv2d(12, 16, size, padding=size // 2), (1, 12, 24, 24), gemm, config)
        for size in (1, 3)
    )
    loop = pointwise[pointwise.index("= get") : pointwise.index("loop")]
    assert not any(op in loop for op in ("div", "select", "below"))
    assert "select" in general


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_row_of_the_window_that_is_always_padding(precision):
    def block(x, conv):
        return conv(F.max_pool2d(x, 3, 1, 1))

    check(Function(block, nn.Conv2d(8, 3, 1)), torch.randn(1, 8, 1, 5) - 3, precision=precision)
