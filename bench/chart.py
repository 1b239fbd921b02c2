"""Draw the README's chart from the benchmark's --json file. This needs matplotlib.

python -m bench.chart results.json docs/speed.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from bench.report import EXECUTORCH_ON_H100, WRONG

MODELS = {
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "resnet50": "ResNet-50",
    "convnext_tiny": "ConvNeXt-T",
}


def main(results, picture):
    rows = [
        r for r in json.loads(Path(results).read_text()) if r["batch"] == 1 and r["error"] < WRONG
    ]

    def fastest(model, *engines):
        own = (r for r in rows if r["model"] == model and r["engine"] in engines)
        recorded = EXECUTORCH_ON_H100.get(model, [])[: "ncnn" in engines]
        return min([*(r["ms"] for r in own if r["precision"] != "int8"), *recorded])

    bars = {
        "Vulkite, fp16": ("#d9480f", "vulkite"),
        "PyTorch's CUDA compiler, fp16": ("#5c7cfa", "inductor"),
        "Fastest of ncnn, ORT WebGPU and ExecuTorch": ("#adb5bd", "ncnn", "ort"),
    }
    plt.rcParams.update({"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 2.5), layout="constrained")
    for place, (label, (colour, *engines)) in enumerate(bars.items()):
        times = [fastest(model, *engines) for model in MODELS]
        drawn = axes.barh(
            np.arange(len(MODELS)) + 0.28 * (place - 1), times, 0.28, color=colour, label=label
        )
        axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
    axes.set(yticks=range(len(MODELS)), yticklabels=MODELS.values(), xticks=[])
    axes.set_title(
        "Milliseconds an image on an H100, from host array to host array", loc="left", fontsize=10
    )
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right", fontsize=8)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
