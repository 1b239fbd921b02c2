"""Sizes, bounds and pixels that are computed from open dimensions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.support import (
    Function,
    assert_matches,
    check_onnx,
    export_onnx,
    node,
    onnx_model,
    random,
    run_onnxruntime,
)
from vulkite.program import MAX_PARAMETERS


def opened(function, example, shape):
    module = nn.Sequential(Function(function))
    return vulkite.compile(module, example, shapes={"input": shape})


def ramp(height, width):
    return torch.arange(float(height * width)).view(1, 1, height, width)


@pytest.mark.parametrize("side", [6, 15, 224])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: F.interpolate(x, (n, n), mode="bilinear"),
        lambda x, n: F.interpolate(x, (n, n), mode="bicubic", align_corners=True),
        lambda x, n: F.interpolate(x, (n, n), mode="bilinear", antialias=True),
        lambda x, n: F.adaptive_avg_pool2d(x, n),
    ],
)
def test_an_open_image_to_a_fixed_size(function, side, tmp_path):
    model = opened(lambda x: function(x, side), torch.randn(1, 1, 40, 50), (1, 1, None, None))
    model.save(tmp_path / "m.vulkite")
    for x in torch.randn(1, 1, 48, 64), torch.randn(1, 1, 9, 7):
        assert_matches(vulkite.load(tmp_path / "m.vulkite")(x), function(x, side), 2e-5)


def test_more_derived_sizes_than_push_constants():
    def function(x):
        return x * sum(x.shape[0] // n * (n % 5) for n in range(2, 60))

    model = opened(function, torch.randn(70), (None,))
    assert max(len(step.parameters) for step in model.steps) <= MAX_PARAMETERS
    for x in torch.randn(3), torch.randn(333):
        assert_matches(model(x), function(x))


def test_too_many_open_dimensions_in_one_step_are_refused():
    inputs = {f"x{i}": [f"a{i}_{axis}" for axis in range(9)] for i in range(4)}
    flats = [node("Reshape", f"{name} flat", f"{name}_flat") for name in inputs]
    joined = node("Concat", " ".join(f"{name}_flat" for name in inputs), axis=0)
    with pytest.raises(vulkite.UnsupportedError, match=r"open sizes .*`shapes`"):
        vulkite.compile(onnx_model([*flats, joined], inputs, {"flat": [-1]}))


def written(x, start):
    x = x.clone()
    x[start:] = 0
    return x


SLICES = [
    lambda x: x[x.shape[0] // 4 : -(x.shape[0] // 4)] + 1,
    lambda x: x[-(x.shape[0] // 3) :] + 1,
    lambda x: x[x.shape[0] - 24 :] + 1,
    lambda x: x[: 9 - x.shape[0] : 2] + 1,
    lambda x: x[: x.shape[0] // -2] + 1,
    lambda x: written(x, -(x.shape[0] // 4)),
]


@pytest.mark.parametrize("function", SLICES)
@pytest.mark.parametrize("importer", ["torch", "onnx"])
def test_slice_bounds_of_either_sign(function, importer):
    example = torch.arange(20.0)
    if importer == "torch":
        model, lengths = opened(function, example, (None,)), (20, 17, 22)
    else:
        proto = export_onnx(Function(function), example, dynamic_axes={"x": {0: "n"}})
        model, lengths = vulkite.compile(proto), (20, 3, 8, 9, 24, 41)
    for x in map(torch.randn, lengths):
        expected = function(x) if importer == "torch" else run_onnxruntime(proto, {"x": x.numpy()})
        assert_matches(model(x), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0) if x.shape[0] > 1 else x,
        lambda x: x + 1 if x.size(0) == 1 else x * 2,
        lambda x: x * 2 if x.shape[0] - 1 else x,
        lambda x: x * 2 if x.numel() >= 6 else x,
        lambda x: x + 1 if x.shape == (1, 3) else x * 2,
        lambda x: x.squeeze(0) + 1,
        lambda x: x.sum(1, keepdim=True).squeeze(),
        lambda x: x[:2].sum(0) / x[:2].shape[0],
        lambda x: x * x[:2].shape[0],
    ],
)
def test_a_size_of_one_is_refused_where_the_trace_does_not_hold(function):
    model, x = opened(function, torch.randn(1, 3), (None, 3)), torch.randn(5, 3)
    assert_matches(model(x), function(x))
    with pytest.raises(vulkite.InputError, match="input_0 = 1"):
        model(x[:1])


def test_a_branch_on_a_derived_size_of_one():
    module = nn.Sequential(Function(lambda x: x + 1 if x.shape[0] // 8 == 1 else x * 2))
    x = torch.randn(32)
    exported = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for model in vulkite.compile(exported), vulkite.compile(module, x, shapes={"input": [None]}):
        assert_matches(model(x[:20]), module(x[:20]))
        with pytest.raises(vulkite.InputError, match="input_0 = 9"):
            model(x[:9])


def test_a_size_of_one_runs_where_the_trace_holds():
    def function(x):
        assert x.shape[0] > 0
        return x.squeeze().view(-1, 3).T.contiguous().view(-1) / max(x.shape[0] - 1, 1)

    model = opened(function, torch.randn(4, 1, 3), (None, 1, 3))
    for x in torch.randn(1, 1, 3), torch.randn(6, 1, 3):
        assert_matches(model(x), function(x))


def test_attention_with_open_heads():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x)

    model, x = opened(function, torch.randn(1, 5, 8), (1, 5, None)), torch.randn(1, 5, 20)
    assert_matches(model(x), function(x))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    "how",
    [
        lambda x: {"size": (1, 2 * x.shape[3] - 1)},
        lambda x: {"size": (2, 123)},
        lambda x: {"size": (2, 188)},
        lambda x: {"size": (x.shape[2], 3001)},
        lambda x: {"scale_factor": 3.0},
        lambda x: {"scale_factor": (1, 1.015625)},
        lambda x: {"scale_factor": (1, 2.03125)},
    ],
)
def test_nearest_resizing_picks_torchs_pixel(how, mode):
    def function(x):
        return F.interpolate(x, mode=mode, **how(x))

    model = opened(function, ramp(2, 20), (1, 1, 2, None))
    for width in [*range(2, 100), 2999, 4031, 5471]:
        assert torch.equal(model(ramp(2, width)), function(ramp(2, width))), width
    for x in ramp(2, 6), ramp(2, 8):
        assert torch.equal(vulkite.compile(Function(function), x)(x), function(x))


COORDINATES = "half_pixel pytorch_half_pixel asymmetric tf_half_pixel_for_nn align_corners"
ROUNDINGS = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"


def resizing(coordinates, shapes, inputs, constants):
    """A result for each rounding, of the size of the input `like`, or else by `scales`."""
    nodes = [node("Shape", "like", "lengths")] if "like" in shapes else []
    nodes += [
        node("Resize", inputs, mode, coordinate_transformation_mode=coordinates, nearest_mode=mode)
        for mode in ROUNDINGS
    ]
    opset = 13 if coordinates.startswith("tf") else 19
    return onnx_model(nodes, shapes, constants, " ".join(ROUNDINGS), opset)


@pytest.mark.parametrize("coordinates", COORDINATES.split())
def test_nearest_resizing_picks_onnx_runtimes_pixel(coordinates):
    proto = resizing(coordinates, {"x": [1, "n"], "like": [1, "m"]}, "x _ _ lengths", {})
    model, rng = vulkite.compile(proto), np.random.default_rng(0)
    pairs = [(14, 19), (7, 2), (42, 3), (44, 26), (9, 9), (1, 5), (5, 1), (44, 52), (29, 42)]
    for size, length in [*pairs, *rng.integers(1, 60, (60, 2)), *rng.integers(99, 6000, (20, 2))]:
        feeds = {"x": np.arange(size, dtype=np.float32)[None], "like": random(1, length)}
        assert_matches(model(**feeds), run_onnxruntime(proto, feeds), 0)


@pytest.mark.parametrize("scale", [0.5, 0.75, 1.015625, 2.0, 3.0])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_nearest_resizing_by_a_scale(coordinates, scale):
    if coordinates == "half_pixel" and scale == 3:
        coordinates += "_symmetric"
    proto = resizing(coordinates, {"x": [1, "n"]}, "x _ scales", {"scales": np.float32([1, scale])})
    model = vulkite.compile(proto)
    for size in 2, 7, 33, 70, 4031:
        x = np.arange(size, dtype=np.float32)[None]
        assert_matches(model(x), run_onnxruntime(proto, {"x": x}), 0)


@pytest.mark.parametrize("coordinates", [*COORDINATES.split(), "half_pixel_symmetric"])
def test_nearest_resizing_of_fixed_sizes(coordinates):
    for size, length in (3, 11), (11, 29), (14, 19), (42, 3), (22, 41), (2770, 2909):
        proto = resizing(coordinates, {"x": [1, size]}, "x _ _ lengths", {"lengths": [1, length]})
        x = np.arange(size, dtype=np.float32)[None]
        assert_matches(vulkite.compile(proto)(x), run_onnxruntime(proto, {"x": x}), 0)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_axis_that_became_empty_cannot_be_resized(mode):
    nodes = [node("Slice", "x one end", "rest"), node("Resize", "rest _ _ five", mode=mode)]
    model = vulkite.compile(onnx_model(nodes, {"x": ["n"]}, {"one": [1], "end": [99], "five": [5]}))
    assert model(np.float32([1, 2])).tolist() == [2] * 5
    with pytest.raises(vulkite.InputError, match="n = 1"):
        model(random(1))


@pytest.mark.parametrize("importer", ["torch", "onnx"])
def test_a_scale_that_leaves_some_sizes_as_they_are(importer):
    def function(x):
        return F.interpolate(x, scale_factor=1.25, mode="bilinear")

    proto = export_onnx(Function(function), ramp(8, 8), dynamic_axes={"x": {2: "h", 3: "w"}})
    model = (
        vulkite.compile(proto)
        if importer == "onnx"
        else opened(function, ramp(8, 8), (1, 1, None, None))
    )
    for x in ramp(3, 3), ramp(8, 3), ramp(9, 6):
        expected = run_onnxruntime(proto, {"x": x.numpy()}) if importer == "onnx" else function(x)
        assert_matches(model(x), expected)


def shifted_windows(x):
    height, width = x.shape[2:]
    padded = F.pad(x, (0, (7 - width % 7) % 7, 0, (7 - height % 7) % 7))
    return padded.roll((-3, -3), (2, 3))[:, :, :height, :width] + 1


@pytest.mark.parametrize(
    "step",
    [
        shifted_windows,
        lambda x: x[..., 1:-1, 1:-1] + 1,
        lambda x: torch.cat([x[..., ::2], x[..., 1::2]], 3),
        lambda x: torch.cat([x[..., x.shape[3] // 2 :], x[..., : x.shape[3] // 2]], 3),
    ],
)
def test_sizes_stay_short_along_a_chain_of_slices(step):
    def function(x):
        for _ in range(8):
            x = step(x)
        return x

    proto = export_onnx(Function(function), ramp(40, 44), dynamic_axes={"x": {2: "h", 3: "w"}})
    model = vulkite.compile(proto)
    assert len(str(model.outputs[0].shape)) < 300
    for x in random(1, 1, 21, 28), random(1, 1, 19, 33), random(1, 1, 2, 1):
        assert_matches(model(x), run_onnxruntime(proto, {"x": x}), 1e-6)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_every_slice_of_an_open_axis(step):
    ends = [-(2**40), -5, -2, -1, 0, 1, 4, 2**40]
    constants = {"step": [step], **{f"at{i}": [end] for i, end in enumerate(ends)}}
    pairs = [(i, j) for i in range(len(ends)) for j in range(len(ends))]
    nodes = [node("Slice", f"x at{i} at{j} _ step", f"y{i}{j}") for i, j in pairs]
    joined = node("Concat", " ".join(each.output[0] for each in nodes), axis=0)
    proto = onnx_model([*nodes, joined], {"x": ["n"]}, constants)
    model = vulkite.compile(proto)
    for x in map(random, [1, 2, 4, 5, 9]):
        assert_matches(model(x), run_onnxruntime(proto, {"x": x}), 0)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [[1, 3, 4, 5], [1, 2, 4, 3, 2]])
def test_an_affine_grid_for_a_batch_of_one(size, corners):
    theta = random(1, len(size) - 2, len(size) - 1)
    check_onnx(node("AffineGrid", "t size", align_corners=corners), {"t": theta}, {"size": size})


def test_writing_to_a_strided_slice_that_may_be_empty():
    def function(x):
        copy = x.clone()
        copy[:, :, -9:7:2] = -x[:, :, -9:7:2]
        return copy

    model = opened(function, ramp(18, 4), (1, 1, None, 4))
    for x in ramp(18, 4), ramp(19, 4), ramp(33, 4):
        assert_matches(model(x), function(x), 0)
