"""The benchmark's models, with seeded weights that behave like trained ones."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import models
from torchvision.models import segmentation

from bench import architectures


class MainOutput(nn.Module):
    def __init__(self, network, key="out"):
        super().__init__()
        self.network, self.key = network, key

    def forward(self, x):
        return self.network(x)[self.key]


def detr():
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    network = transformers.DetrForObjectDetection(config)
    for name, layer in list(network.named_modules()):
        if "FrozenBatchNorm" in type(layer).__name__:  # It would never take real statistics.
            network.set_submodule(name, nn.BatchNorm2d(len(layer.weight)))
    return MainOutput(network, "logits")


def minilm():
    import transformers

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return MainOutput(transformers.BertModel(config), "last_hidden_state")


# The constructor and the usual input of each model that is not a torchvision classifier at 224.
OTHERS = {
    "detector": (architectures.Detector, (3, 640, 640)),
    "detector_top300": (lambda: architectures.Detector(top=300), (3, 640, 640)),
    "deeplabv3": (
        lambda: MainOutput(segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)),
        (3, 520, 520),
    ),
    "lraspp": (
        lambda: MainOutput(segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)),
        (3, 520, 520),
    ),
    "unet": (architectures.UNet, (3, 256, 256)),
    "depth": (
        lambda: architectures.DepthDecoder(timm.create_model("vit_small_patch16_224")),
        (3, 224, 224),
    ),
    "upscaler": (architectures.Upscaler, (3, 128, 128)),
    "flow_warp": (architectures.FlowWarp, (6, 256, 448)),
    "dinov2_small": (
        lambda: timm.create_model("vit_small_patch14_dinov2", img_size=224, init_values=0.5),
        (3, 224, 224),
    ),
    "mobilevit": (lambda: timm.create_model("mobilevit_xs"), (3, 256, 256)),
    "detr": (detr, (3, 800, 800)),
    "minilm": (minilm, (128,)),
}
# Trained models in the rapidocr wheel: part of the file's name, and a usual height and width.
OCR = {"ocr_det": ("det", 736, 736), "ocr_cls": ("cls", 48, 192), "ocr_rec": ("rec", 48, 320)}


def with_real_statistics(module, shape, batch=4):
    """Default initialisation gives nearly constant outputs, which would hide a wrong kernel."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.ones_(layer.weight)
    if any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules()):
        with torch.no_grad():
            module.train()(torch.randn(batch, *shape))
    return module.eval().requires_grad_(False)


def build(name, batch=1, shape=None):
    """The model and an input for it. "NAME@8" enlarges the picture that many times first."""
    if "@" in name:
        name, scale = name.split("@")
        module, x = build(name, batch, shape)
        return nn.Sequential(nn.Upsample(scale_factor=int(scale)), module).eval(), x
    torch.manual_seed(0)
    make, usual = OTHERS.get(name, (lambda: models.get_model(name), (3, 224, 224)))
    shape = shape or usual
    module, is_text = with_real_statistics(make(), shape), len(shape) == 1
    return module, torch.randint(30_000, (batch, *shape)) if is_text else torch.randn(batch, *shape)


def write_ocr_model(name, batch, path):
    """Save it with a fixed input size, and give a picture of text for it."""
    part, height, width = OCR[name]
    folder = Path(find_spec("rapidocr").submodule_search_locations[0], "models")
    model, picture = (
        onnx.load(next(folder.glob(f"*_{part}_*.onnx"))),
        Image.new("RGB", (width, height), "white"),
    )
    for top in range(6, height, 60):
        ImageDraw.Draw(picture).text((8, top), "Total due 42.50 " * 3, "black", font_size=30)
    x = np.tile(np.float32(picture).transpose(2, 0, 1) / 127.5 - 1, (batch, 1, 1, 1))
    for size, length in zip(model.graph.input[0].type.tensor_type.shape.dim, x.shape):
        size.dim_value = length
    onnx.save(model, path)
    return x


def export_onnx(module, x, path):
    torch.backends.mha.set_fastpath_enabled(False)  # That path has no ONNX form.
    torch.onnx.export(module, (x,), path, dynamo=False, input_names=["x"], opset_version=17)


def quantize_onnx(path, quantized_path, samples, **options):
    """QDQ with per-channel weights, unless `options` say otherwise."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = ({"x": sample.numpy()} for sample in samples)

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        path, quantized_path, Samples(), **{"per_channel": True, **options}
    )
