"""Upscale a 12-megapixel photo four times, in tiles: python -m bench.photo"""

import time

import numpy as np
import skimage.data
import skimage.transform

import vulkite
from bench import models


def main():
    module, example = models.build("upscaler")
    photo = skimage.transform.resize(skimage.data.coffee(), (3000, 4000), order=1)
    x = np.float32(photo).transpose(2, 0, 1)[None]
    # A stretch that a seam crosses, with room around it for PyTorch's own edges.
    expected = module(example.new_tensor(x[..., :112, :700])).numpy()[..., :64, :2400]
    for precision in "fp32", "fp16":
        shapes = {"x": (1, 3, None, None)}
        model = vulkite.compile(module, example, shapes=shapes, precision=precision)
        start = time.perf_counter()
        y = vulkite.run_tiled(model, x)
        seconds, megabytes = time.perf_counter() - start, sum(model.memory.values()) / 1e6
        worst = np.abs(y[..., :64, :2400] - expected).max() / np.ptp(expected)
        print(f"{precision}: {y.shape} in {seconds:.1f} s and {megabytes:.0f} MB of GPU memory;")
        print(f"across a seam, the largest error is {worst:.0e} of the result's range")
        model.close()


if __name__ == "__main__":
    main()
