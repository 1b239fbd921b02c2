"""The benchmark's models, with seeded weights that behave like trained ones."""

import timm
import torch
from torch import nn
from torchvision import models
from torchvision.models import segmentation

from bench import architectures


class MainOutput(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)["out"]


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
}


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
    """The model and an input for it."""
    torch.manual_seed(0)
    make, usual = OTHERS.get(name, (lambda: models.get_model(name), (3, 224, 224)))
    shape = shape or usual
    return with_real_statistics(make(), shape), torch.randn(batch, *shape)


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
