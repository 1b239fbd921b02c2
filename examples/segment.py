"""Tint what LR-ASPP recognises in a photo: python examples/segment.py PHOTO RESULT.png"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.models import segmentation

import vulkite

WEIGHTS = segmentation.LRASPP_MobileNet_V3_Large_Weights.DEFAULT


class Classes(torch.nn.Module):
    """Choosing each pixel's class on the GPU leaves 84 times less to read back."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)["out"].argmax(1).to(torch.uint8)


def segment(network, photo):
    x = WEIGHTS.transforms()(photo)[None]
    classes = vulkite.compile(Classes(network).eval(), (x,), precision="fp16")(x)[0].numpy()
    colours = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    colours[0] = 0
    tint = Image.fromarray(colours[classes]).resize(photo.size, Image.Resampling.NEAREST)
    return Image.blend(photo, tint, 0.5), classes


if __name__ == "__main__":
    photo = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
    picture, classes = segment(segmentation.lraspp_mobilenet_v3_large(weights=WEIGHTS), photo)
    picture.save(sys.argv[2])
    print(*(WEIGHTS.meta["categories"][index] for index in np.unique(classes)))
