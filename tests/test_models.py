"""Whole classifiers, in float and int8, through both importers."""

import copy
import itertools
import os
import warnings
from functools import cache

import pytest
import skimage.data
import timm
import torch
from onnxruntime import quantization
from PIL import Image

import vulkite
from bench import models
from tests.support import arithmetics, error, export_onnx, ops, run_onnxruntime
from vulkite.targets import PROFILES

PRETRAINED = {
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "mobilenet_v3_small": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
}
EGYPTIAN_CAT, TABBIES = 285, (281, 282)


def cases(quick, *choices):
    """Every combination, of which those in `quick` run without --full."""
    return [
        pytest.param(*case, marks=() if case in quick else pytest.mark.full)
        for case in itertools.product(*choices)
    ]


@cache
def photos():
    transform = timm.data.create_transform(224)
    names = "chelsea", "coffee", "astronaut", "rocket"
    return torch.stack(
        [transform(Image.fromarray(getattr(skimage.data, name)())) for name in names]
    )


@cache
def from_timm(name):
    """Pretrained where the weights can be had, and seeded elsewhere."""
    try:
        module = timm.create_model(PRETRAINED[name], pretrained=True)
        return module.eval().requires_grad_(False), True
    except Exception as problem:
        if "CI" in os.environ:
            raise
        warnings.warn(f"{name} has seeded weights: {problem}", stacklevel=1)
        return models.with_real_statistics(
            timm.create_model(PRETRAINED[name]), (3, 224, 224)
        ), False


def network(library, name):
    return from_timm(name)[0] if library == "timm" else models.build(name)[0]


@pytest.mark.parametrize(
    ("library", "name", "importer", "precision"),
    cases(
        [
            ("timm", "mobilenet_v2", "onnx", None),
            ("timm", "mobilenet_v3_small", "torch", "fp16"),
            ("timm", "efficientnet_b0", "onnx", "fp16"),
            ("timm", "resnet18", "torch", None),
            ("timm", "resnet50", "onnx", None),
            ("torchvision", "mobilenet_v2", "torch", "fp16"),
            ("torchvision", "mobilenet_v3_small", "onnx", None),
            ("torchvision", "efficientnet_b0", "torch", None),
            ("torchvision", "resnet18", "onnx", "fp16"),
        ],
        ["timm", "torchvision"],
        PRETRAINED,
        ["torch", "onnx"],
        [None, "fp16"],
    ),
)
def test_float(library, name, importer, precision):
    module, x = network(library, name), photos()[: 1 if importer == "onnx" else 2]
    source = module if importer == "torch" else export_onnx(module, x)
    model, expected = vulkite.compile(source, (x,), precision=precision), module(x)
    allowed = 2 * error(copy.deepcopy(module).half()(x.half()), expected) if precision else 1e-4
    assert error(model(x), expected) <= allowed
    assert {step.dtype for step in model.steps} == {precision or "fp32"}
    blocks = model.program.blocks("activation")
    # Live means from the step that writes a block to the last that reads it.
    uses = {b: [i for i, step in enumerate(model.steps) if b in step.bindings] for b in blocks}
    peak = max(
        sum(b.nbytes for b in blocks if uses[b][0] <= i <= uses[b][-1])
        for i in range(len(model.steps))
    )
    assert model.memory["activation"] <= 1.5 * peak
    weights = sum(p.numel() for p in module.parameters()) * (2 if precision else 4)
    if name == "resnet18" and "winograd_transform" in ops(model):  # It keeps 16 weights for 9.
        convs = (m for m in module.modules() if isinstance(m, torch.nn.Conv2d))
        weights += sum(m.weight.nbytes for m in convs if m.stride == (1, 1)) * 7 / 9
    assert model.memory["weights"] <= 1.02 * weights


def test_a_photo_is_classified():
    module, pretrained = from_timm("mobilenet_v2")
    if not pretrained:
        pytest.skip("the pretrained weights cannot be downloaded")
    x = photos()[:1]
    assert vulkite.compile(module, x, precision="fp16")(x).argmax() in (EGYPTIAN_CAT, *TABBIES)


@pytest.mark.parametrize(
    ("target", "precision"),
    cases(
        [(name, [None, "fp16"][i % 2]) for i, name in enumerate(PROFILES)], PROFILES, [None, "fp16"]
    ),
)
def test_each_profiles_plan(target, precision):
    module, x = network("timm", "mobilenet_v3_small"), photos()[:1, :, 64:160, 64:160]
    model, expected = vulkite.compile(module, x, precision=precision, target=target), module(x)
    allowed = 2 * error(copy.deepcopy(module).half()(x.half()), expected) if precision else 1e-4
    assert error(model(x), expected) <= allowed
    assert not any(step.needs.unmet_by(PROFILES[target]) for step in model.steps)


@pytest.mark.parametrize(
    ("name", "target"),
    cases([("resnet18", "mali-g610")], PRETRAINED, ["mali-g610", "adreno-740", "amd-rdna2"]),
)
def test_fp16_arithmetic(name, target):
    module, x = network("timm", name), photos()[:1]
    model, expected = vulkite.compile(module, x, precision="fp16", target=target), module(x)
    assert "fp16" in arithmetics(model)
    assert error(y := model(x), expected) <= 2 * error(
        copy.deepcopy(module).half()(x.half()), expected
    )
    assert y.argmax() == expected.argmax()


def batches(size):
    """Each photo and its mirror image. One image's error swings with any change of rounding."""
    both = torch.cat([photos(), photos().flip(3)])
    return [both.roll(-start, 0)[:size] for start in range(0, len(both), size)]


def with_onnxruntime(module, inputs, folder, **options):
    path = folder / "int8.onnx"
    models.export_onnx(module, inputs[0], folder / "float.onnx")
    models.quantize_onnx(folder / "float.onnx", path, inputs, **options)
    return path, [run_onnxruntime(path, {"x": x.numpy()}) for x in inputs]


def with_pt2e(module, inputs, folder):
    from examples.quantize_pt2e import quantize

    program = quantize(module, inputs)
    torch.export.save(program, folder / "int8.pt2")
    return folder / "int8.pt2", list(map(program.module(), inputs))


FORMS = {
    "pt2e": with_pt2e,
    "qdq": with_onnxruntime,
    "operators": lambda *args: with_onnxruntime(
        *args,
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
    ),
}


@pytest.mark.parametrize(
    ("name", "form", "batch"),
    cases(
        [("mobilenet_v2", "qdq", 1), ("resnet18", "pt2e", 3), ("resnet18", "operators", 1)],
        ["mobilenet_v2", "resnet18", "resnet50"],
        FORMS,
        [1, 3],
    ),
)
def test_int8(name, form, batch, tmp_path):
    if form == "pt2e":
        pytest.importorskip("torchao")
    module, inputs = network("timm", name), batches(batch)
    path, reference = FORMS[form](module, inputs, tmp_path)
    model, exact = vulkite.compile(path), [module(x) for x in inputs]
    assert error([model(x) for x in inputs], exact) <= 1.1 * error(reference, exact)
    assert {step.dtype for step in model.steps} == {"int8"}
    assert model.memory["weights"] <= 0.3 * 4 * sum(p.numel() for p in module.parameters())
