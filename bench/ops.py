"""Each family of ops, small and large, in fp16, against the floor of its memory or arithmetic.

python -m bench.ops --bandwidth 3000 --tflops 554
"""

import argparse
import itertools
import multiprocessing

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import vulkite
from bench import report
from bench.turns import median_seconds

SIZES = {"small": (1, 64, 28, 28), "large": (8, 128, 192, 192)}


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def attention(x):
    heads = tokens(x[..., :32, :32]).unflatten(2, (-1, 64)).transpose(1, 2)
    return (
        F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2).mT[..., None]
    )


# Each takes the channel count, and gives a function from an image to an image.
FAMILIES = {
    "conv 3x3": lambda c: nn.Conv2d(c, c, 3, 1, 1),
    "conv 1x1": lambda c: nn.Conv2d(c, c, 1),
    "grouped conv": lambda c: nn.Conv2d(c, c, 3, 1, 1, groups=c // 8),
    "depthwise 3x3": lambda c: nn.Conv2d(c, c, 3, 1, 1, groups=c),
    "depthwise 7x7": lambda c: nn.Conv2d(c, c, 7, 1, 3, groups=c),
    "transposed conv": lambda c: nn.ConvTranspose2d(c, c // 4, 4, 2, 1),
    "attention": lambda c: attention,
    "max pool": lambda c: nn.MaxPool2d(3, 2, 1),
    "average pool": lambda c: nn.AvgPool2d(3, 1, 1),
    "global pool": lambda c: nn.AdaptiveAvgPool2d(1),
    "elementwise": lambda c: F.gelu,
    "softmax": lambda c: nn.Softmax(1),
    "layer norm": lambda c: lambda x: F.layer_norm(x.movedim(1, 3), (c,)).movedim(3, 1),
    "group norm": lambda c: nn.GroupNorm(8, c),
    "instance norm": lambda c: nn.InstanceNorm2d(c),
    "bilinear resize": lambda c: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "reflection pad": lambda c: nn.ReflectionPad2d(3),
    "pixel shuffle": lambda c: nn.PixelShuffle(2),
    "transpose": lambda c: lambda x: x.transpose(1, 3),
    "argmax and gather": lambda c: lambda x: x.gather(1, x.argmax(1, keepdim=True)),
    "top-k": lambda c: lambda x: x[:, :1].flatten(2).topk(100)[0][..., None],
    "cumsum": lambda c: lambda x: x.cumsum(3),
}


class Between(nn.Module):
    """The op between two layers, so that it reads and writes activations on the device."""

    def __init__(self, op, channels, outputs):
        super().__init__()
        self.before, self.op = nn.Conv2d(4, channels, 1), op
        self.after = nn.Conv2d(outputs, 4, 2, 4, padding=1)

    def forward(self, x):
        y = self.before(x)
        return self.after(self.op(y)), y[:, :1, :1]


def prepare(family, size):
    torch.set_grad_enabled(False)
    batch, channels, *area = SIZES[size]
    op, sample = FAMILIES[family](channels), torch.randn(1, channels, *area)
    with FlopCounterMode(display=False) as counter:
        result = op(sample)
    flops = counter.get_total_flops() or 4 * channels * result.shape[2] ** 2 * (
        family == "attention"
    )
    touched = {"attention": result.numel(), "top-k": sample[0, 0].numel()}.get(
        family, sample.numel()
    )
    module, x = Between(op, channels, result.shape[1]).eval(), torch.randn(batch, 4, *area)
    model = vulkite.compile(module, x, precision="fp16")
    ours, theirs = model(x)[0][:1], module(x[:1])[0]
    error = float((ours - theirs).norm() / theirs.norm())

    around = {"before", "x", "after"}
    own = [not around & {*step.nodes} and step.writes.role != "output" for step in model.steps]
    return model, x.numpy(), own, 2 * batch * (touched + result.numel()), batch * flops, error


def prepare_int8_pool(channels):
    import onnx

    side = int((6e8 / channels) ** 0.5)
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        pool (int8[1,{channels},1,1] x) => (int8[] y)
        <int64[4] shape = {{1, {channels}, {side}, {side}}}> {{
        large = Expand(x, shape)
        pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(large)
        y = MaxPool<kernel_shape=[1,1], strides=[{side},{side}]>(pooled) }}"""
    model = vulkite.compile(onnx.parser.parse_model(text))
    x = np.random.default_rng(0).integers(-128, 127, (1, channels, 1, 1), np.int8)
    error = float((model(x) != x).mean())

    pools = [number for number, step in enumerate(model.steps) if "pool" in step.op]
    own = [number == pools[0] for number in range(len(model.steps))]
    return model, x, own, 1.25 * channels * side**2, 0, error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--bandwidth", type=float, required=True, help="of a copy, in GB/s")
    parser.add_argument("--tflops", type=float, required=True, help="of fp16 matrix products")
    arguments = parser.parse_args()

    def cells(model, x, own, nbytes, flops, error):
        with model:
            median_seconds(lambda: model(x), window=0)
            seconds = sum(itertools.compress(model.time(x).steps, own))
        floor = max(nbytes / arguments.bandwidth / 1e9, flops / arguments.tflops / 1e12)
        share = f"{floor / seconds:.0%}" if seconds else "no step"
        return [f"{1e6 * seconds:.1f}", f"{1e6 * floor:.1f}", share, f"{error:.0e}"]

    # One process then times them all, so that the GPU never idles and slows down.
    with multiprocessing.get_context("spawn").Pool() as pool:
        pools = pool.map_async(prepare_int8_pool, (64, 256))
        cases = iter(pool.starmap(prepare, itertools.product(arguments.families, SIZES), 1))
        pools = pools.get()
    median_seconds(lambda: pools[0][0](pools[0][1]), warm=1.5, window=0)
    rows = [[name, cells(*next(cases))[0], *cells(*next(cases))] for name in arguments.families]
    rows += [[f"int8 max pool, {case[1].size} channels", "", *cells(*case)] for case in pools]
    print(
        report.table(
            ["Op", "Small, us", "Large, us", "Floor, us", "Share of the floor's speed", "Error"],
            rows,
        )
    )


if __name__ == "__main__":
    main()
