"""PyTorch's ops, and the ONNX cases that its node tests do not reach."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from bench.architectures import best_detections
from tests.support import Function, check, check_onnx, node, random, run_onnx

IMAGE = (2, 6, 7, 9)


def each(*functions):
    """Several ops as one model, since compiling dominates."""
    return lambda *inputs: [function(*inputs) for function in functions]


def with_options(function, *options):
    return each(*(lambda *x, keywords=keywords: function(*x, **keywords) for keywords in options))


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


PICKS = torch.tensor([[4, 0, 4], [1, 2, 5]])
CASES = {
    "activations": each(
        F.relu,
        F.relu6,
        F.silu,
        F.mish,
        F.elu,
        F.selu,
        F.celu,
        F.gelu,
        F.hardswish,
        F.hardsigmoid,
        F.leaky_relu,
        F.softplus,
        F.softsign,
        F.logsigmoid,
        F.hardtanh,
        F.tanhshrink,
        torch.sigmoid,
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.glu(x, 1),
        lambda x: F.prelu(x, torch.linspace(-1, 1, 6)),
    ),
    "maths": each(
        torch.exp,
        torch.expm1,
        torch.erf,
        torch.tanh,
        torch.sinh,
        torch.cosh,
        torch.asinh,
        torch.sign,
        torch.round,
        torch.trunc,
        torch.floor,
        lambda x: (50 * x).sin(),
        lambda x: (50 * x).cos(),
        lambda x: x.abs().log1p(),
        lambda x: x.abs().rsqrt(),
        lambda x: x.abs() ** 1.7,
        lambda x: 2**x,
        lambda x: x**3,
        lambda x: 1 - x,
        lambda x: x % 0.7,
        lambda x: x.fmod(-0.7),
        lambda x: x.clamp(max=0.2),
        lambda x: torch.where(x > 0, x, 2),
        lambda x: (x > 0) & (x < 1),
        lambda x: (3 * x).int() / 2,
    ),
    "pooling": each(
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, (2, 3), 1, 0, 2),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        lambda x: F.max_pool1d(x[0], 2),
        lambda x: F.avg_pool1d(x[0], 3, 2, 1),
        lambda x: F.max_pool2d(x[0], 2),
        lambda x: F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True, return_indices=True),
        lambda x: F.max_pool2d(x.relu().log(), 3, 1, 1, (2, 1), return_indices=True)[1],
        lambda x: F.max_pool3d(x, 2, return_indices=True),
        lambda x: F.max_unpool2d(*F.max_pool2d(x[..., 1:, 1:], 2, return_indices=True), 2),
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        lambda x: F.adaptive_avg_pool2d(x, (7, 3)),
        lambda x: F.adaptive_avg_pool2d(x, (10, None)),
        lambda x: F.adaptive_max_pool2d(x, (2, 5)),
        lambda x: F.adaptive_max_pool2d(x, 1),
    ),
    "resizing": with_options(
        F.interpolate,
        {"scale_factor": 2},
        {"scale_factor": 1.7},
        {"size": (5, 20)},
        {"size": (4, 11), "mode": "nearest-exact"},
        {"scale_factor": 1.5, "mode": "bilinear"},
        {"size": (3, 1), "mode": "bilinear"},
        {"size": (12, 5), "mode": "bilinear", "align_corners": True},
        {"scale_factor": 2, "mode": "bicubic"},
        {"size": (5, 11), "mode": "bicubic", "align_corners": True},
        {"size": (3, 3), "mode": "area"},
        {"size": (3, 4), "mode": "bilinear", "antialias": True},
        {"size": (4, 13), "mode": "bicubic", "antialias": True},
    ),
    "padding": with_options(
        F.pad,
        {"pad": (1, 2, 0, 3, 1, 0), "value": 1.5},
        {"pad": (-1, 2, 1, -3)},
        *({"pad": (3, 1, 0, 2), "mode": mode} for mode in ("reflect", "replicate", "circular")),
        *({"pad": (-2, 3, 1, 0), "mode": mode} for mode in ("reflect", "replicate")),
        {"pad": (-6, 5, 4, -5), "mode": "reflect"},
        {"pad": (-9, 2, 0, 0), "mode": "replicate"},
    ),
    "norms": each(
        lambda x: F.layer_norm(x + 30, (7, 9)),
        lambda x: F.group_norm(x, 3, x[0, :, 0, 0], x[1, :, 0, 0]),
        F.instance_norm,
        lambda x: F.rms_norm(x, (9,)),
        F.normalize,
        lambda x: x.log_softmax(1),
        lambda x: x.softmax(0),
        lambda x: F.local_response_norm(x, 3),
    ),
    "reductions": each(
        torch.sum,
        lambda x: x.mean((0, 3)),
        lambda x: x.amax(1, True),
        lambda x: x.prod(2),
        lambda x: x.var(1),
        lambda x: x.std((2, 3), correction=0),
        lambda x: x.norm(dim=1),
        lambda x: x.logsumexp(2),
        lambda x: (x > 2).any(3),
        lambda x: (x > -2).all(1),
        lambda x: (x > 0).sum(),
        lambda x: x.cumsum(1),
        lambda x: x.flatten().cumsum(0),
        lambda x: x + torch.ones(x.shape[-1]).cumsum(0),
        lambda x: x * torch.full(x.shape[-2:], 1.1).cumprod(0),
        lambda x: F.max_pool2d(x, 1).cumsum(1).cumprod(2),
    ),
    "searches": each(
        lambda x: x.argmax(1),
        torch.argmin,
        lambda x: tuple(x.max(2)),
        lambda x: x.round().argmax(3, True),
        lambda x: tuple(x.topk(3, 1)),
        lambda x: tuple(x.flatten().topk(5, largest=False)),
        lambda x: tuple(x.sort()),
    ),
    "views": each(
        lambda x: x.permute(3, 0, 2, 1),
        lambda x: x[:, 1:5:2, -3:, 4],
        lambda x: x.flip(1, 3),
        lambda x: x.roll((2, -1), (1, 3)),
        lambda x: x.repeat(1, 2, 1, 2),
        lambda x: x.chunk(4, 1),
        lambda x: torch.stack([x, -x], 2),
        lambda x: x.unbind(0),
        lambda x: F.pixel_shuffle(x[:, :4], 2),
        lambda x: F.pixel_unshuffle(x[..., :6, :], 3),
        lambda x: x.unfold(3, 4, 2),
        lambda x: F.unfold(x, 3, padding=1),
        lambda x: x.diagonal(1, 1, 3),
        torch.tril,
        lambda x: x.repeat_interleave(2, 1),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: x.view(2, 3, 2, 7, 3, 3, 1, 1) * x[0, 0, 0, :4].view(2, 2),
    ),
    "indexing": each(
        lambda x: x[:, PICKS],
        lambda x: x[:, PICKS, PICKS],
        lambda x: x[PICKS % 2, :, -PICKS],
        lambda x: x.gather(1, x.argmax(1, True)),
        lambda x: x.scatter(1, x.argmax(1, True), 9.0),
        lambda x: x.scatter_add(3, (x > 0).long(), x),
        lambda x: x.scatter(2, x.argmin(2, True).expand(-1, -1, 2, -1), x),
        lambda x: x.scatter_reduce(1, (x > 0).long(), x, "amax"),
        lambda x: x.scatter_add(0, (x[:, :2] > 0).long(), x),
        lambda x: x.masked_scatter(x[0] > 0, -x),
        lambda x: assign(x, np.s_[:, 1:5:2], 7),
        lambda x: assign(x, np.s_[1, :, 2:4], x[0, :, :2]),
        lambda x: assign(x, x > 0, 0.5),
        lambda x: assign(x, np.s_[:, PICKS[1]], x[:, :3]),
        lambda x: x[0, 0].index_add(0, PICKS[0], x[1, 1, :3]),
        lambda x: F.embedding(x.argmax(1), x[0, 0]),
        lambda x: F.one_hot(x.argmax(1), 6),
    ),
    "products": each(
        lambda x: x @ x.mT,
        lambda x: torch.cdist(x, x[:, :, :3] + 1, 1.5),
        lambda x: F.conv3d(x[None], x[..., :2, :3].view(4, 1, 3, 2, 3), None, 2, 1, 1, 2),
        lambda x: x @ x[0, 0, 0],
        lambda x: x[0, 0, :, 0] @ x,
        lambda x: F.linear(x, x[0, 0], x[1, 0, :, 0]),
        lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
        lambda x: torch.baddbmm(x[0, :, :, :7], x[0], x[1].mT, alpha=2),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(
            x, x[:, :2], x[:, 2:4], x[..., :7] > 1, enable_gqa=True
        ),
    ),
}


@pytest.mark.parametrize("family", CASES)
def test_pytorch_ops(family):
    check(CASES[family], IMAGE)


@pytest.mark.parametrize("largest", [True, False])
def test_the_top_of_a_long_axis_keeps_ties_in_order(largest):
    x = torch.randn(2, 90_001).mul(3).round()
    values, indices = vulkite.compile(Function(lambda x: (*x.topk(70, 1, largest),)), x)(x)
    expected = x.sort(stable=True, descending=largest)
    assert torch.equal(values, expected.values[:, :70])
    assert torch.equal(indices, expected.indices[:, :70])


def test_a_sort_beyond_the_limit_is_refused():
    with pytest.raises(vulkite.ModelError, match="1000000000000 pairs"):
        vulkite.compile(Function(lambda x: x.sort()[0]), torch.zeros(10**6))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0].item(),
        lambda x: x * x[0].item(),
        lambda x: x * (x[0] > 0).item(),
        lambda x: x.add(x, alpha=x.argmax().item() + 1),
        lambda x: x * float(x[0]),
        lambda x: x if x[0] > 0 else -x,
    ],
)
def test_a_number_taken_from_a_tensor_is_refused(function):
    with pytest.raises(vulkite.UnsupportedError, match=r"\.item\(\), depends on the data"):
        vulkite.compile(Function(function), torch.randn(4))


@pytest.mark.parametrize("function", [lambda x: x.shape[0] / 2, lambda x: x * (x.shape[0] > 2)])
def test_a_fraction_or_truth_value_of_an_open_size_is_refused(function):
    open_rows = (({0: torch.export.Dim.DYNAMIC},),)
    program = torch.export.export(Function(function), (torch.ones(4),), dynamic_shapes=open_rows)
    with pytest.raises(vulkite.UnsupportedError, match="depends on an open dimension"):
        vulkite.compile(program)


def test_long_reductions():
    check(
        each(F.instance_norm, lambda x: F.group_norm(x, 1), lambda x: x.amax((1, 2, 3))),
        (2, 5, 130, 131),
    )


def test_grid_sample():
    options = [
        {"mode": mode, "padding_mode": padding, "align_corners": (i + j) % 2 == 0}
        for i, mode in enumerate(["bilinear", "nearest", "bicubic"])
        for j, padding in enumerate(["zeros", "border", "reflection"])
    ]
    check(with_options(F.grid_sample, *options), IMAGE, (2, 4, 5, 2))


def test_outputs_may_be_inputs_constants_scalars_or_empty():
    check(
        lambda x, s: (x, x, torch.ones(2), s * 2, x[:0], x[:, :0].sum(1)), (3, 2), torch.tensor(1.5)
    )


@pytest.mark.parametrize("index", [2**40, -(2**40)])
def test_an_index_beyond_32_bits_is_out_of_range(index):
    table = np.arange(4, dtype="f")
    with pytest.raises(vulkite.InputError, match=f"index {index}"):
        run_onnx(node("Gather", "t i"), {"i": np.array([index, 1])}, {"t": table})


def test_top_300_of_8400_is_exact_in_fp16():
    found = (torch.randperm(12 * 8400) / (12 * 8400)).view(1, 12, 8400)
    model = vulkite.compile(Function(lambda x: best_detections(x, 300)), found, precision="fp16")
    assert all(map(torch.equal, model(found), best_detections(found, 300)))


# Pooling and resizing


def test_cells_beyond_the_edge_never_count_as_zero():
    x = -torch.arange(1.0, 10).view(1, 1, 3, 3)
    assert check(nn.MaxPool2d(2, 2, ceil_mode=True), x)(x)[0, 0].tolist() == [[-1, -3], [-7, -9]]


def test_padding_counts_in_an_average_but_the_overhang_does_not():
    x, share = torch.ones(1, 1, 6, 6), np.array([2 / 3, 1, 1, 1 / 2])
    y = check(nn.AvgPool2d(3, 2, 1, ceil_mode=True), x)(x)
    np.testing.assert_allclose(y[0, 0], np.outer(share, share), 1e-6)
    pool = node("AveragePool", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    np.testing.assert_allclose(run_onnx(pool, {"x": x.numpy()}), np.ones((1, 1, 4, 4)), 1e-6)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("align_corners", [0, 1, 2, 3]),
        ("half_pixel", [0, 0.75, 2.25, 3]),
        ("asymmetric", [0, 1.5, 3, 3]),
    ],
)
def test_bilinear_coordinates(mode, expected):
    resize = node("Resize", "x _ _ n", mode="linear", coordinate_transformation_mode=mode)
    y = run_onnx(resize, {"x": np.float32([[[[0, 3]]]])}, {"n": [1, 1, 1, 4]})
    np.testing.assert_allclose(y.ravel(), expected, 1e-6)


def test_nearest_is_exact_at_a_large_scale():
    resize = node(
        "Resize", "x _ s", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    y = run_onnx(
        resize, {"x": np.arange(7, dtype="f").reshape(1, 1, 1, 7)}, {"s": np.float32([1, 1, 1, 41])}
    )
    assert y.ravel().tolist() == [i // 41 for i in range(7 * 41)]


# Broadcasting, slicing and joining


def test_broadcasting_on_both_sides():
    a, b = torch.tensor([1.0, 2]).view(1, 1, 2, 1), torch.full((1, 6, 1, 3), 10.0)
    forward, backward, spread = check(lambda a, b: (a - b, b - a, a.expand(1, 6, 2, 3)), a, b)(a, b)
    assert forward[0].tolist() == (-backward[0]).tolist() == [[[-9] * 3, [-8] * 3]] * 6
    assert spread[0].tolist() == [[[1] * 3, [2] * 3]] * 6


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [(-1, -(2**63), -2, [6, 4, 2, 0]), (1, 2**63 - 1, 3, [1, 4])],
)
def test_slices_to_the_limits(axis, start, end, step, expected):
    x = np.moveaxis(np.arange(7, dtype="f").reshape(7, 1, 1, 1), 0, axis)
    nodes = [node("MaxPool", "x", "t", kernel_shape=[1, 1]), node("Slice", "t a b c d")]
    assert (
        run_onnx(nodes, {"x": x}, {"a": [start], "b": [end], "c": [axis], "d": [step]})
        .ravel()
        .tolist()
        == expected
    )


def test_flipping_channels():
    check(lambda x: torch.flip(F.max_pool2d(x, 1), [1]), (1, 3, 2, 2))


def test_joining_ragged_channels():
    def join(*parts):
        joined = torch.cat([F.max_pool2d(part, 1) for part in parts], 1)
        return joined, joined.sum(1)

    parts = [
        torch.full((2, channels, 2, 2), value) for channels, value in ((3, 1.0), (1, 2.0), (5, 3.0))
    ]
    joined, total = check(join, *parts)(*parts)
    assert joined[:, :, 1, 0].tolist() == [[1, 1, 1, 2, 3, 3, 3, 3, 3]] * 2
    assert (total == 20).all()


def test_joining_bytes():
    parts = {
        name: np.arange(6, dtype=np.uint8).reshape(1, 2, 3) + i for i, name in enumerate("abc")
    }
    check_onnx(node("Concat", "a b c", axis=2), parts)


# Overflow


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("channels", [[-1000.0, -1000, -1100], [1000.0, 1000, 900]])
def test_softmax_of_large_values(channels, dtype):
    x = torch.tensor(channels, dtype=dtype).view(1, 3, 1, 1).expand(1, 3, 2, 2)
    y = vulkite.compile(Function(lambda x: F.max_pool2d(x, 1).softmax(1)), x)(x)
    np.testing.assert_allclose(y[0].flatten(1).T, [[0.5, 0.5, 0]] * 4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_activations_saturate(dtype):
    x = torch.tensor([-200, -20, 0, 20, 200], dtype=dtype)
    functions = each(F.gelu, lambda x: F.gelu(x, approximate="tanh"), torch.tanh, torch.sigmoid)
    expected = [[0, 0, 0, 20, 200]] * 2 + [[-1, -1, 0, 1, 1], [0, 0, 0.5, 1, 1]]
    np.testing.assert_allclose(
        torch.stack(vulkite.compile(Function(functions), x)(x)), expected, atol=1e-3
    )


def test_a_long_sum_does_not_overflow_fp16():
    x = torch.full((1, 5, 160, 160), 8, dtype=torch.float16)
    assert (
        vulkite.compile(nn.AdaptiveAvgPool2d(1), x, precision="fp16")(x).flatten().tolist()
        == [8] * 5
    )


@pytest.mark.parametrize(("opset", "expected"), [(11, 1 / 12), (13, 1 / 2)])
def test_softmax_axes_depend_on_the_opset(opset, expected):
    y = run_onnx(node("Softmax", "x", axis=1), {"x": np.zeros((1, 2, 2, 3), "f")}, opset=opset)
    np.testing.assert_allclose(y, np.full((1, 2, 2, 3), expected), 1e-6)


@pytest.mark.parametrize(
    ("opset", "op", "constants"),
    [
        (7, node("Upsample", "x", scales=[1.0, 1.0, 2.0, 3.0]), {}),
        (9, node("Upsample", "x s", mode="linear"), {"s": np.float32([1, 1, 2, 2])}),
        (10, node("Resize", "x s"), {"s": np.float32([1, 1, 1.5, 2])}),
        (9, node("Slice", "x", starts=[1], ends=[-1], axes=[2]), {}),
        (10, node("Pad", "x", pads=[0, 0, 1, 2, 0, 0, 3, 0], value=2.0), {}),
        (10, node("Clip", "x", min=-0.5), {}),
        (11, node("ReduceSum", "x", axes=[1], keepdims=0), {}),
        (11, node("Unsqueeze", "x", axes=[0, -1]), {}),
    ],
)
def test_early_forms_of_onnx_ops(opset, op, constants):
    check_onnx(op, {"x": random(*IMAGE)}, constants, opset=opset)


def test_a_count_beyond_fp16_still_divides():
    x = (torch.randn(1, 2, 256, 256) + 1).half()
    check(
        each(lambda x: x.mean((2, 3)), F.instance_norm, lambda x: x.var((2, 3))),
        x,
        precision="fp16",
    )


def test_nan_is_not_swallowed():
    x = torch.tensor([[[[1.0, torch.nan], [-2, 3]]]])
    functions = each(
        F.relu,
        F.relu6,
        torch.tanh,
        torch.sigmoid,
        torch.max,
        lambda x: F.max_pool2d(x, 2),
        lambda x: torch.minimum(x.mT, x),
    )
    torch.testing.assert_close(
        vulkite.compile(Function(functions), x)(x), functions(x), equal_nan=True
    )


def test_nan_spreads_along_a_normalized_row():
    x = np.float32([[np.nan, 1], [0, 0], [3, 4]])
    y = run_onnx(node("LpNormalization", "x"), {"x": x})
    np.testing.assert_allclose(y, [[np.nan, np.nan], [0, 0], [0.6, 0.8]], 1e-6)


def test_a_large_mask_survives_fp16():
    def attend(q, keep):
        scores = q @ q.mT
        return scores.masked_fill(~keep, -1e9).softmax(-1) @ q, (
            scores + (1 - keep.float()) * -1e9
        ).softmax(-1) @ q

    check(
        attend,
        (1, 2, 3, 8),
        torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1]]).bool(),
        precision="fp16",
    )


def test_resizing_where_floats_decide_the_pixel():
    options = [{"size": (46, 22)}, {"scale_factor": 2.01}, {"scale_factor": 0.6667}]
    check(
        with_options(F.interpolate, *options, {"scale_factor": 14.1 / 14, "mode": "bicubic"}),
        (1, 2, 14, 26),
    )
    check_onnx(
        node("Resize", "x s"),
        {"x": random(1, 1, 7, 7)},
        {"s": np.float32([1, 1, 0.6, 2])},
        opset=10,
    )


def test_blending_bytes_is_refused():
    with pytest.raises(vulkite.UnsupportedError, match="needs floats"):
        check(
            lambda x: F.interpolate(x, (2, 2), mode="bilinear", antialias=True),
            torch.ones(1, 1, 4, 4).byte(),
        )


def test_booleans_and_scalars_in_unusual_places():
    check(
        lambda a, b, s: (a > b, a <= b, s.cumsum(0), tuple(s.max(0))),
        torch.rand(9) < 0.5,
        torch.rand(9) < 0.5,
        torch.tensor(2.0),
    )
    check_onnx(node("Pow", "x p"), {"x": np.int64([7, -2])}, {"p": np.float32(10)})


def test_a_scale_may_not_widen_its_tensor():
    with pytest.raises(vulkite.ModelError, match=r"\[2\] does not fit \[3, 1\]"):
        run_onnx(node("LayerNormalization", "x s"), {"x": random(3, 1)}, {"s": random(2)})
