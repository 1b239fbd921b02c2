"""Short networks that have one of each kind of layer, for `bench.fingerprint`."""

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import SqueezeExcitation

from bench.architectures import SplitStage, unit


def mobile():
    return nn.Sequential(
        unit(3, 16, 3, 2, nn.Hardswish),
        unit(16, 64, 1, activation=nn.ReLU6),
        nn.Conv2d(64, 64, 3, 2, 1, groups=64),
        unit(64, 96, 1, activation=nn.ReLU),
        nn.Conv2d(96, 96, 5, 4, 2, groups=96),
        SqueezeExcitation(96, 24),
        nn.Conv2d(96, 40, 1),
        unit(40, 160, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(160, 10),
        nn.Softmax(1),
    )


def residual():
    return nn.Sequential(
        unit(3, 128, 7, 2, nn.ReLU),
        nn.MaxPool2d(3, 2, 1),
        BasicBlock(128, 128),
        nn.Conv2d(128, 128, 3, 2, 1, groups=32),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(128 * 49, 3000),
    )


def transformer():
    return VisionTransformer(embed_dim=384, num_heads=6, depth=1, num_classes=10)


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(unit(3, 16, 3, 2), SplitStage(16, 16), nn.GroupNorm(4, 16))
        self.flow, self.mix = nn.ConvTranspose2d(16, 2, 3, 2, 1, 1), nn.Conv2d(19, 4, 1)

    def forward(self, x):
        features = self.down(x)
        warped = F.grid_sample(x, self.flow(features).permute(0, 2, 3, 1), align_corners=False)
        grown = F.interpolate(features, scale_factor=2, mode="bilinear")
        scores = self.mix(torch.cat([grown, warped], 1)).cumsum(3).flatten(2)
        return scores.gather(2, scores.topk(5).indices), scores.argmax(1)


ALL = {"mobile": mobile, "residual": residual, "transformer": transformer, "warp": Warp}
