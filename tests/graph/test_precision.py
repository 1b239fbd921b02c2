"""What fp16 mode keeps in fp32: unasked, and with `keep_fp32`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.support import Function, check, error, export_onnx, random

pytestmark = pytest.mark.kernels


def types(model, op="conv2d"):
    return [step.dtype for step in model.steps if step.op.endswith(op)]


def off_by(module, *inputs, importer="torch", **options):
    """The error in fp16, and the model."""
    module = module.eval().requires_grad_(False)
    source = (module, inputs) if importer == "torch" else [export_onnx(module, *inputs)]
    model = vulkite.compile(*source, precision="fp16", **options)
    return error(model(*inputs), module(*inputs)), model


def conv(inputs, outputs, size=1):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


def pixels(height, width):
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))[
        None
    ].float()


def warped(x, grid, mix):
    return mix(F.grid_sample(x, grid, align_corners=True))


def by_flow(x, features, flow, mix):
    span = torch.tensor([x.shape[3] - 1.0, x.shape[2] - 1.0])
    places = (pixels(*x.shape[2:]) + flow(features(x))).permute(0, 2, 3, 1)
    return warped(x, places / span * 2 - 1, mix)


def by_affine_map(x, features, flow, mix):
    theta = torch.eye(2, 3) * 0.97 + flow(features(x))[:, :, 0, :3] * 1e-4
    return warped(x, F.affine_grid(theta, x.shape, align_corners=True), mix)


def by_smoothed_grid(x, features, flow, mix):
    grid = pixels(*x.shape[2:]) / x.shape[3] + flow(features(x)) * 1e-4
    smooth = F.conv2d(
        F.avg_pool2d(grid, 3, 1, 1), torch.tensor([0.7, 0.9]).view(2, 1, 1, 1), groups=2
    )
    return warped(x, smooth.permute(0, 2, 3, 1), mix)


def by_spline(x, features, flow, mix):
    basis = torch.from_numpy(random(x[0, 0].numel(), 8)) / 8
    points = flow(features(x))[:, :, 0, :8].mT * 1e-4 + torch.linspace(-1, 1, 16).view(8, 2)
    return warped(x, (basis @ points).view(1, *x.shape[2:], 2), mix)


def by_hand(x, features, flow, mix):
    at = pixels(*x.shape[2:])[:, :1] + flow(features(x))[:, :1]
    left = at.floor()
    a, b = (
        x.gather(3, (left + step).long().clamp(0, x.shape[3] - 1).expand_as(x)) for step in (0, 1)
    )
    return mix(torch.lerp(a, b, at - left))


@pytest.mark.parametrize("function", [by_flow, by_affine_map, by_smoothed_grid, by_spline, by_hand])
def test_what_feeds_a_grid_or_an_index(function):
    module = Function(function, conv(3, 8), conv(8, 2, 3), conv(3, 3))
    found, model = off_by(module, torch.rand(1, 3, 4, 1920))
    assert found < 1.5e-3
    assert types(model)[0] == types(model)[-1] == "fp16"


def test_scores_that_choose_an_index():
    def chosen(x, score, mix):
        return mix(x[(score(x)[:, 0] + 30).topk(20).indices])

    module = Function(chosen, nn.Linear(8, 1), nn.Linear(8, 8))
    module.layers[0].weight.data = module.layers[0].weight.half().float()
    assert off_by(module, torch.randn(300, 8).half().float())[0] < 1.5e-3


@pytest.mark.parametrize("importer", ["torch", "onnx"])
@pytest.mark.parametrize(
    "offset", [pixels(2, 600), torch.arange(600.0), torch.tensor(3000.0), pixels(2, 600) / 16]
)
def test_a_sum_with_a_large_constant(offset, importer):
    def refined(x, first, second, last):
        places = first(x) + offset
        for _ in range(2):
            places = places + second(places - offset)
        return last(F.avg_pool2d(places, 1) - offset)

    module = Function(refined, conv(3, 2), conv(2, 2), conv(2, 4))
    found, model = off_by(module, torch.randn(1, 3, 2, 600), importer=importer)
    assert found < 1.5e-3
    assert types(model)[:3] == ["fp16"] * 3


def test_positions_along_an_open_size():
    def refined(x, first, last):
        columns = torch.arange(x.shape[3]).float()
        places = first(x) + columns
        return last(places - columns) + last((places * 2).flip(2) - columns * 2)

    module = nn.Sequential(Function(refined, conv(3, 2), conv(2, 4))).requires_grad_(False)
    shapes = {"input": (1, 3, 2, None)}
    model = vulkite.compile(module, torch.randn(1, 3, 2, 5), shapes=shapes, precision="fp16")
    x = torch.randn(1, 3, 2, 900)
    assert error(model(x), module(x)) < 1.5e-3


def test_a_soft_argmax():
    def flow(x, last):
        columns = torch.arange(700.0)[:, None] * 0.7
        return last(x.softmax(-1) @ columns - columns[::100])

    x = torch.randn(7, 700) - (torch.arange(700) - torch.arange(7)[:, None] * 100).abs()
    assert off_by(Function(flow, nn.Linear(1, 4)), x)[0] < 1.5e-3


def test_the_phase_of_a_sine():
    def embedded(t, last):
        phase = t * torch.linspace(0.1, 1, 8)
        return last(phase.sin()) + last(phase.cos())

    assert off_by(Function(embedded, nn.Linear(8, 4)), torch.rand(5, 1) * 999)[0] < 1.5e-3


def with_ones(q, k, v):
    y = (F.pad(v, (0, 0, 0, 1), value=1.0) @ k.mT) @ q
    return y[:, :-1] / (y[:, -1:] + 1e-15)


def with_reciprocal(q, k, v):
    z = 1 / (torch.einsum("bdn,bd->bn", q, k.sum(2)) + 1e-6)
    return torch.einsum("bdn,bde,bn->ben", q, torch.einsum("bdn,ben->bde", k, v), z)


@pytest.mark.parametrize("attend", [with_ones, with_reciprocal])
@pytest.mark.parametrize("side", [14, 64])
def test_linear_attention(attend, side):
    def block(x, first, last):
        q, k, v = first(x).flatten(2).chunk(3, 1)
        return last(attend(q.relu(), k.relu(), v).unflatten(2, x.shape[2:]))

    found, model = off_by(
        Function(block, conv(3, 48), conv(16, 8)), torch.randn(1, 3, side, side) * 20
    )
    assert found < 1.5e-3
    assert types(model) == ["fp16"] * 2


def test_linear_attention_that_is_normed_after_its_projection():
    def block(x, first, project, last):
        q, k, v = first(x).chunk(3, -1)
        return last(F.layer_norm(project(q.relu() @ (k.relu().mT @ v)), (16,)))

    module = Function(block, nn.Linear(3, 48), nn.Linear(16, 16), nn.Linear(16, 8))
    assert off_by(module, torch.randn(1, 4096, 3) * 9)[0] < 3e-3


def test_linear_attention_with_tiny_features():
    def block(x, first, last):
        q, k, v = first(x).chunk(3, -1)
        q, k = (q - 20).exp(), (k - 20).exp()
        return last(q @ (k.mT @ v) / (q @ k.sum(1)[..., None]))

    module = Function(block, nn.Linear(3, 48), nn.Linear(16, 8))
    assert off_by(module, torch.randn(1, 512, 3))[0] < 1.5e-3


def test_ordinary_sums_stay_in_fp16():
    def block(x, first, second, gate, last):
        mean = torch.tensor([123.0, 116, 103]).view(3, 1, 1)
        y = first((x - mean) / 58).relu() + table
        y = second(y * gate(y.mean((2, 3), True)).sigmoid()).flatten(2).mT
        return last((y @ y.mT).softmax(-1) @ y)

    parts = conv(3, 8), conv(8, 132), conv(8, 8), nn.Linear(132, 4)
    table = torch.randn(8, 20, 20)
    model = check(Function(block, *parts), torch.rand(1, 3, 20, 20) * 255, precision="fp16")
    assert {*types(model), *types(model, "matmul")} == {"fp16"}


def test_a_faint_gain_is_not_folded_into_fp16_weights():
    check(Function(lambda x, layer: layer(x) * 1e-6, conv(4, 4)), (1, 4, 5, 5), precision="fp16")


def overflowing():
    module = nn.Sequential(conv(3, 8), conv(8, 8), nn.ReLU(), conv(8, 8), conv(8, 4))
    module[1].weight.data *= 1e6
    module[3].weight.data *= 1e-3
    return module.requires_grad_(False), torch.randn(1, 3, 6, 6)


@pytest.mark.parametrize(("importer", "globs"), [("torch", "[13]"), ("onnx", ["/1/*", "/3/Conv"])])
def test_keep_fp32(importer, globs):
    module, x = overflowing()
    assert not off_by(module, x, importer=importer)[0] < 1
    found, model = off_by(module, x, importer=importer, keep_fp32=globs)
    assert found < 1.5e-3
    assert types(model)[:3] == ["fp16", "fp32", "fp32"]


@pytest.mark.parametrize("glob", ["1", "2"])
def test_the_next_layer_reads_a_kept_result_whole(glob):
    assert off_by(*overflowing(), keep_fp32=[glob])[0] < 1.5e-3


def test_keeping_a_node_that_is_fused_away():
    module = Function(
        lambda x, first: ((y := first(x)) @ y.transpose(1, 2)).softmax(-1) @ y, nn.Linear(8, 8)
    )
    _, model = off_by(module, torch.randn(1, 9, 8), importer="onnx", keep_fp32=["/Softmax"])
    assert (types(model, "matmul"), types(model, "attention")) == (["fp16"], ["fp32"])


@pytest.mark.parametrize(
    ("globs", "message"), [(["1", "decoder*"], r"'decoder\*', which matches no"), ([3], "globs")]
)
def test_a_wrong_glob_is_an_error(globs, message):
    with pytest.raises(vulkite.UsageError, match=message):
        off_by(*overflowing(), keep_fp32=globs)
