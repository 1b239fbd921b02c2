"""Small definitions of the network families that torchvision and timm do not have."""

import torch
import torch.nn.functional as F
from torch import nn


def unit(inputs, outputs, size=3, stride=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class SplitStage(nn.Module):
    """Half of the channels pass through residual pairs, and every stage's result is kept."""

    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        half = outputs // 2
        self.enter = unit(inputs, outputs, 1)
        self.pairs = nn.ModuleList(
            nn.Sequential(unit(half, half), unit(half, half)) for _ in range(depth)
        )
        self.leave = unit((2 + depth) * half, outputs, 1)

    def forward(self, x):
        kept = list(self.enter(x).chunk(2, 1))
        for pair in self.pairs:
            kept.append(kept[-1] + pair(kept[-1]))
        return self.leave(torch.cat(kept, 1))


class Detector(nn.Module):
    """An anchor-free detector in the style of YOLOv8n: [batch, 4 + classes, cells] in pixels.

    With `top`, it ends as NMS-free detectors do: [batch, top, box + score + class], and the cells.
    """

    BINS = 16

    def __init__(self, width=16, classes=80, top=None):
        super().__init__()
        w, self.classes, self.top = width, classes, top
        self.stem = nn.Sequential(unit(3, w, 3, 2), unit(w, 2 * w, 3, 2), SplitStage(2 * w, 2 * w))
        self.stages = nn.ModuleList(
            nn.Sequential(unit(n * w, 2 * n * w, 3, 2), SplitStage(2 * n * w, 2 * n * w, depth))
            for n, depth in ((2, 2), (4, 2), (8, 1))
        )
        self.squeeze, self.pyramid = unit(16 * w, 8 * w, 1), unit(32 * w, 16 * w, 1)
        self.up = nn.ModuleList([SplitStage(24 * w, 8 * w), SplitStage(12 * w, 4 * w)])
        self.shrink = nn.ModuleList([unit(4 * w, 4 * w, 3, 2), unit(8 * w, 8 * w, 3, 2)])
        self.down = nn.ModuleList([SplitStage(12 * w, 8 * w), SplitStage(24 * w, 16 * w)])

        def heads(hidden, outputs):
            return nn.ModuleList(
                nn.Sequential(
                    unit(n * w, hidden), unit(hidden, hidden), nn.Conv2d(hidden, outputs, 1)
                )
                for n in (4, 8, 16)
            )

        self.boxes, self.scores = heads(4 * w, 4 * self.BINS), heads(5 * w, classes)

    def features(self, x):
        x, levels = self.stem(x), []
        for stage in self.stages:
            levels.append(x := stage(x))
        pooled = [self.squeeze(x)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        levels[2] = self.pyramid(torch.cat(pooled, 1))
        for at, stage in zip((1, 0), self.up):
            levels[at] = stage(
                torch.cat([F.interpolate(levels[at + 1], scale_factor=2), levels[at]], 1)
            )
        for at, shrink, stage in zip((1, 2), self.shrink, self.down):
            levels[at] = stage(torch.cat([shrink(levels[at - 1]), levels[at]], 1))
        return levels

    def forward(self, x):
        raw, centres, strides = [], [], []
        for level, boxes, scores, stride in zip(
            self.features(x), self.boxes, self.scores, (8, 16, 32)
        ):
            raw.append(torch.cat([boxes(level), scores(level)], 1).flatten(2))
            rows, columns = (torch.arange(size).to(x.dtype) + 0.5 for size in level.shape[2:])
            centres.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1))
            strides.append(torch.full_like(centres[-1][:1], stride))
        bins, scores = torch.cat(raw, 2).split([4 * self.BINS, self.classes], 1)
        chances = bins.unflatten(1, (4, self.BINS)).softmax(2)
        before, after = (chances * torch.arange(self.BINS).to(x.dtype)[:, None]).sum(2).chunk(2, 1)
        centre = torch.cat(centres, 1) + (after - before) / 2
        boxes = torch.cat([centre, before + after], 1) * torch.cat(strides, 1)
        found = torch.cat([boxes, scores.sigmoid()], 1)
        return best_detections(found, self.top) if self.top else found


def best_detections(found, top):
    boxes, scores = found.transpose(1, 2).split([4, found.shape[1] - 4], 2)
    classes, cells = scores.shape[2], scores.amax(2).topk(top).indices
    best, pairs = scores.gather(1, cells[..., None].expand(-1, -1, classes)).flatten(1).topk(top)
    cells = cells.gather(1, pairs // classes)
    boxes = boxes.gather(1, cells[..., None].expand(-1, -1, 4))
    return torch.cat(
        [boxes, best[..., None], (pairs % classes)[..., None].to(best.dtype)], 2
    ), cells


class UNet(nn.Module):
    def __init__(self, width=32, classes=2):
        super().__init__()

        def double(inputs, outputs):
            return nn.Sequential(
                unit(inputs, outputs, activation=nn.ReLU),
                unit(outputs, outputs, activation=nn.ReLU),
            )

        widths = [width * 2**level for level in range(5)]
        self.down = nn.ModuleList(map(double, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(double(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1]):
            x = block(torch.cat([skip, grow(x)], 1))
        return self.head(x)


class DenseBlock(nn.Module):
    def __init__(self, width, growth):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(width + i * growth, growth if i < 4 else width, 3, 1, 1) for i in range(5)
        )

    def forward(self, x):
        seen = [x]
        for conv in self.convs[:-1]:
            seen.append(F.leaky_relu(conv(torch.cat(seen, 1)), 0.2))
        return x + 0.2 * self.convs[-1](torch.cat(seen, 1))


class Upscaler(nn.Module):
    """A 4x upscaler in the style of ESRGAN, the size of its six-block models."""

    def __init__(self, width=64, blocks=6):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, 1, 1), nn.Conv2d(width, 3, 3, 1, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(DenseBlock(width, width // 2) for _ in range(3))) for _ in range(blocks)
        )
        self.body, self.fine, *doubling = (nn.Conv2d(width, width, 3, 1, 1) for _ in range(4))
        self.doubling = nn.ModuleList(doubling)

    def forward(self, x):
        x = start = self.first(x)
        for block in self.blocks:
            x = x + 0.2 * block(x)
        x = start + self.body(x)
        for conv in self.doubling:
            x = F.leaky_relu(conv(F.interpolate(x, scale_factor=2)), 0.2)
        return self.last(F.leaky_relu(self.fine(x), 0.2))


class FlowWarp(nn.Module):
    """Predicts a flow between two stacked frames, and warps the first along it."""

    def __init__(self, width=32):
        super().__init__()
        self.flow = nn.Sequential(
            unit(6, width, 3, 2, nn.PReLU),
            unit(width, 2 * width, 3, 2, nn.PReLU),
            unit(2 * width, 2 * width, 3, 1, nn.PReLU),
            nn.ConvTranspose2d(2 * width, 8, 4, 2, 1),
            nn.PixelShuffle(2),
        )

    def forward(self, frames):
        rows, columns = (
            torch.linspace(-1, 1, size, dtype=frames.dtype) for size in frames.shape[2:]
        )
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        moved = grid + 0.01 * self.flow(frames).permute(0, 2, 3, 1)
        return F.grid_sample(frames[:, :3], moved, padding_mode="border", align_corners=True)


class DepthDecoder(nn.Module):
    """A decoder in the style of DPT, on four layers of a timm vision transformer."""

    def __init__(self, encoder, width=64):
        super().__init__()
        self.encoder, hidden = encoder, encoder.embed_dim
        resamplers = (
            nn.ConvTranspose2d(width, width, 4, 4),
            nn.ConvTranspose2d(width, width, 2, 2),
            nn.Identity(),
            nn.Conv2d(width, width, 3, 2, 1),
        )
        self.project = nn.ModuleList(
            nn.Sequential(nn.Conv2d(hidden, width, 1), each) for each in resamplers
        )
        self.refine = nn.ModuleList(
            nn.Sequential(
                nn.ReLU(),
                nn.Conv2d(width, width, 3, 1, 1),
                nn.ReLU(),
                nn.Conv2d(width, width, 3, 1, 1),
            )
            for _ in resamplers
        )
        self.head = nn.Sequential(
            nn.Conv2d(width, width // 2, 3, 1, 1), nn.ReLU(), nn.Conv2d(width // 2, 1, 1)
        )

    def forward(self, image):
        maps = self.encoder.forward_intermediates(image, 4, norm=True, intermediates_only=True)
        levels, x = [project(level) for project, level in zip(self.project, maps)], None
        for level, refine in zip(reversed(levels), self.refine):
            x = (
                level
                if x is None
                else level + F.interpolate(x, level.shape[2:], mode="bilinear", align_corners=True)
            )
            x = x + refine(x)
        return self.head(F.interpolate(x, image.shape[2:], mode="bilinear", align_corners=True))
