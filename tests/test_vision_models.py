"""Detection, segmentation, upscaling, OCR and transformers."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.utils import _pytree as pytree

import vulkite
from bench import architectures, models
from examples import segment
from tests import validation
from tests.support import Function, error, export_onnx, ops, run_onnxruntime
from tests.test_models import cases, photos

# Those that take any size run small here. The benchmark checks them at their usual size.
SMALL = {
    "detector": (3, 96, 128),
    "deeplabv3": (3, 97, 65),
    "lraspp": (3, 97, 65),
    "unet": (3, 32, 48),
    "upscaler": (3, 10, 12),
    "flow_warp": (6, 32, 56),
    "convnext_tiny": (3, 64, 64),
    "swin_t": (3, 64, 96),
    "mobilevit": (3, 64, 64),
}
FIXED = ["depth", "dinov2_small", "vit_b_16"]


def check_model(model, x, module, precision):
    with torch.no_grad():
        expected, actual = (pytree.tree_leaves(each(x)) for each in (module, model))
        exact = pytree.tree_leaves(copy.deepcopy(module).double()(x.double()))
    for ours, theirs, truth in zip(actual, expected, exact, strict=True):
        assert error(ours, truth) <= (3e-2 if precision else max(1e-4, 2 * error(theirs, truth)))


@pytest.mark.parametrize(
    ("name", "importer", "precision"),
    cases(
        [
            ("detector", "onnx", None),
            ("lraspp", "torch", None),
            ("unet", "onnx", "fp16"),
            ("upscaler", "torch", "fp16"),
            ("flow_warp", "torch", None),
            ("convnext_tiny", "onnx", None),
            ("swin_t", "torch", None),
            ("dinov2_small", "onnx", "fp16"),
        ],
        [*SMALL, *FIXED],
        ["torch", "onnx"],
        [None, "fp16"],
    ),
)
def test_seeded(name, importer, precision):
    module, x = models.build(name, shape=SMALL.get(name))
    source = module if importer == "torch" else export_onnx(module, x, opset_version=17)
    check_model(vulkite.compile(source, (x,), precision=precision), x, module, precision)


@pytest.mark.full
def test_a_detector_saved_in_fp16():
    module, x = models.build("detector", shape=SMALL["detector"])
    model = vulkite.compile(export_onnx(copy.deepcopy(module).half(), x.half(), opset_version=17))
    y, expected = model(x.half()), module(x)
    assert y.dtype == torch.float16
    assert max(error(y[:, part], expected[:, part]) for part in (slice(4), slice(4, None))) < 3e-2


def test_a_decode_tail_keeps_fp32_coordinates():
    module = models.with_real_statistics(
        architectures.Detector(width=4, classes=3, top=20), (3, 64, 64)
    )
    x = torch.randn(1, 3, 64, 64)
    model = vulkite.compile(module, x, precision="fp16")
    last_layer = max(i for i, op in enumerate(ops(model)) if "conv" in op)
    assert "fp16" not in [step.dtype for step in model.steps[last_layer + 1 :]]
    assert model(x)[1].dtype == torch.int64


def hub():
    transformers = pytest.importorskip("transformers")
    import huggingface_hub

    if huggingface_hub.is_offline_mode():
        pytest.skip("the pretrained weights cannot be downloaded")
    return transformers, huggingface_hub


@pytest.mark.full
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("importer", ["torch", "onnx"])
@pytest.mark.parametrize(
    "name", ["facebook/detr-resnet-50", "facebook/dinov2-small", "google/vit-base-patch16-224"]
)
def test_pretrained(name, importer, precision):
    transformers, _ = hub()
    kind = {"detr": "ForObjectDetection", "vit-": "ForImageClassification"}.get(
        name.split("/")[1][:4], ""
    )
    network = getattr(transformers, f"AutoModel{kind}").from_pretrained(name)
    module = (
        Function(lambda x, network: network(x).to_tuple()[:2], network).eval().requires_grad_(False)
    )
    x = photos()[:1]
    source = (
        module
        if importer == "torch"
        else torch.onnx.export(module, (x,), verbose=False).model_proto
    )
    model = vulkite.compile(source, (x,), precision=precision)
    check_model(model, x, module, precision)
    assert "attention" in ops(model)


@pytest.mark.parametrize("precision", [None, pytest.param("fp16", marks=pytest.mark.full)])
def test_a_text_encoder_with_open_dimensions(precision):
    path = hub()[1].hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = vulkite.compile(path, precision=precision)
    assert [ops(model).count(op) for op in ("attention", "layer_norm")] == [6, 13]
    for shape in (1, 9), (3, 37):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        mask = (np.arange(shape[1]) < shape[1] - 4 * np.arange(shape[0])[:, None]).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        assert error(model(**feeds), run_onnxruntime(path, feeds)) <= (5e-3 if precision else 1e-4)


def page():
    image = Image.new("RGB", (420, 110), "white")
    for row, line in enumerate(["Vulkan reads this page", "Total due 42.50"]):
        ImageDraw.Draw(image).text((12, 12 + 48 * row), line, "black", ImageFont.load_default(30))
    return image


@pytest.mark.parametrize("precision", [None, pytest.param("fp16", marks=pytest.mark.full)])
def test_rapidocr_reads_the_same_text(precision):
    rapidocr = pytest.importorskip("rapidocr")
    settings = {"Det.limit_side_len": 128}
    expected = rapidocr.RapidOCR(params=settings)(page()).txts
    with vulkite.patch_onnxruntime(precision):
        reader = rapidocr.RapidOCR(params=settings)
        assert reader(page()).txts == expected
        assert isinstance(reader.text_rec.session.session, vulkite.InferenceSession)
    assert "42.50" in expected[1]


def run_example(name, *args):
    command = [sys.executable, f"examples/{name}.py", *map(str, args)]
    result = subprocess.run(
        command, env=validation.without_layer(), capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.full
def test_the_examples(tmp_path):
    hub()
    pytest.importorskip("rapidocr")
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    page().save(tmp_path / "page.png")
    assert "cat" in run_example("classify")
    assert "cat" in run_example("detect", tmp_path / "cat.png", tmp_path / "found.png")
    assert "42.50" in run_example("read_page", tmp_path / "page.png")
    assert "int8" in run_example("quantize_pt2e")


@pytest.mark.full
def test_the_segmentation_example():
    network, photo = (
        models.build("lraspp", shape=SMALL["lraspp"])[0].network,
        Image.fromarray(skimage.data.coffee()),
    )
    picture, classes = segment.segment(network, photo)
    expected = network(segment.WEIGHTS.transforms()(photo)[None])["out"].argmax(1)[0].numpy()
    assert picture.size == photo.size
    assert (classes == expected).mean() > 0.97
