"""What open dimensions cost, on an ONNX model that takes any image size.

python -m bench.sizes text_detector.onnx
"""

import argparse
import time

import numpy as np
import onnxruntime

import vulkite
from bench.turns import median_seconds


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--multiple", type=int, default=32, help="of heights and widths")
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    model, rng = vulkite.compile(arguments.model, precision="fp16"), np.random.default_rng(0)
    name = model.inputs[0].name
    areas = [
        (h * arguments.multiple, w * arguments.multiple) for h in range(4, 32) for w in range(4, 32)
    ]
    model(np.zeros((1, 3, *areas[0]), np.float32))
    extra, repeated = [], []
    for area in rng.permutation(areas)[: arguments.count]:
        x = rng.standard_normal((1, 3, *area), np.float32)
        first, second, *later = (seconds(lambda x=x: model(x)) for _ in range(5))
        extra.append(first - min(later))
        repeated.append(second - min(later))
    shaders = {step.spirv for step in model.program.steps_and_variants()}
    print(f"{len(shaders)} shaders serve {len(extra)} sizes.")
    print(
        f"A new size costs {1e3 * np.median(extra):.1f} ms extra, {1e3 * max(extra):.1f} at worst."
    )
    print(f"A recent one costs {1e3 * np.median(repeated):.2f} ms extra.")
    print(f"Memory ends at {sum(model.memory.values()) / 1e6:.0f} MB.")
    reference = onnxruntime.InferenceSession(arguments.model, providers=["CPUExecutionProvider"])
    for area in (160, 224), (640, 640), (736, 992):
        x = rng.standard_normal((1, 3, *area), np.float32)
        fixed = vulkite.compile(arguments.model, shapes={name: x.shape}, precision="fp16")
        ours, theirs = (
            1e3 * median_seconds(lambda m=m, x=x: m(x), warm=0.6) for m in (model, fixed)
        )
        gpu = model.time(x).total / fixed.time(x).total
        error = np.abs(model.run(x)[0] - reference.run(None, {name: x})[0]).max()
        print(
            f"{area}: {ours:.3f} ms open, {theirs:.3f} ms fixed, "
            f"{ours / theirs:.2f}x, and {gpu:.2f}x in GPU time; largest error {error:.0e}"
        )


if __name__ == "__main__":
    main()
