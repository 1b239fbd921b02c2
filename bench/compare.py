"""Time Vulkite beside its peers, from a host array to a host array.

python -m bench --peers ncnn ort --steps
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import report
from bench.engines import ENGINES, convert_for_ncnn
from bench.turns import in_turns, median_seconds

CLASSIFIERS = ["mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "resnet18", "resnet50"]
QUANTIZED = ["mobilenet_v2", "resnet18", "resnet50"]
SUITES = {
    "classifiers": CLASSIFIERS,
    "batched": [f"{name}:32" for name in QUANTIZED],
    "transformers": ["convnext_tiny", "vit_b_16", "swin_t", "dinov2_small", "mobilevit", "minilm"],
    "ocr": ["ocr_det", "ocr_cls", "ocr_rec"],
    "dense": [
        "detector",
        "detector_top300",
        "detr",
        "deeplabv3",
        "lraspp",
        "unet",
        "depth",
        "upscaler",
        "flow_warp",
    ],
}


def write_files(files, name, batch, peers):
    """The model in each engine's format, an input, and its own framework's answer on the CPU."""
    import onnxruntime
    import torch

    from bench import models

    torch.set_num_threads(1 if batch == 1 else 4)
    source = files.with_suffix(".onnx")
    if name in models.OCR:
        x = models.write_ocr_model(name, batch, source)
        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        y = session.run(None, {"x": x})[0]
    else:
        module, x = models.build(name, batch)
        models.export_onnx(module, x, source)
        if name in QUANTIZED:
            models.quantize_onnx(source, files.with_suffix(".int8.onnx"), [x])
        if "ncnn" in peers:
            source = files.with_suffix(".pt")
            torch.jit.trace(module, x[:1], check_trace=False).save(source)
        x, y = x.numpy(), torch.utils._pytree.tree_leaves(module(x))[0].numpy()
    if "ncnn" in peers:
        convert_for_ncnn(source, x[:1])
    np.savez(files, x=x, y=y)
    return lambda: time.sleep(0.1)


def prepare(files, engine, precision):
    x, expected = np.load(files.with_suffix(".npz")).values()
    call = ENGINES[engine](files, x, precision)
    y = call(x)
    y = (y[0] if isinstance(y, tuple) else y).reshape(expected.shape)
    if "top300" in files.name:  # Detections with nearly equal scores may swap places.
        y, expected = y[..., 4], expected[..., 4]

    def measure():
        result = {"ms": 1e3 * median_seconds(lambda: call(x))}
        result["error"] = float(np.linalg.norm(y - expected) / np.linalg.norm(expected))
        if engine == "vulkite":
            timing = call.time(x)
            steps = [(s.op, s.dtype, s.nodes[0], 1e6 * t) for s, t in zip(call.steps, timing.steps)]
            result |= {
                "gpu_ms": 1e3 * timing.total,
                "steps": steps,
                "memory": call.memory,
                "device": call.device.name,
            }
        return result

    return measure


def runs_of(name, batch, peers):
    yield from (("vulkite", p) for p in ["fp16", "fp32", "int8"][: 2 + (name in QUANTIZED)])
    for peer in peers:
        if peer != "inductor":
            yield from ((peer, precision) for precision in ("fp16", "fp32"))
        elif name in [*CLASSIFIERS, "convnext_tiny", "vit_b_16"] and (name, batch) != (
            "resnet18",
            32,
        ):
            yield peer, "fp16"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "models", nargs="*", default=["classifiers"], help=f"NAME[:BATCH], or {', '.join(SUITES)}"
    )
    parser.add_argument("--peers", nargs="*", default=[], choices=list(ENGINES)[1:])
    parser.add_argument("--steps", action="store_true", help="print each step's GPU time too")
    parser.add_argument("--files", type=Path, help="keep the exported models here, and reuse them")
    parser.add_argument("--json", type=Path, help="save every measurement here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.files or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        specs = (
            spec.partition(":") for name in arguments.models for spec in SUITES.get(name, [name])
        )
        cases = {
            (name, int(batch or 1)): folder / f"{name}-{batch or 1}" for name, _, batch in specs
        }
        missing = [
            (f, *case, arguments.peers)
            for case, f in cases.items()
            if not f.with_suffix(".npz").exists()
        ]
        for failure in filter(None, in_turns(write_files, missing)):
            print(failure, file=sys.stderr)
        runs = [(*case, *run) for case in cases for run in runs_of(*case, arguments.peers)]
        runs.sort(key=lambda run: run[2] != "inductor")  # It takes by far the longest to prepare.
        outcomes = in_turns(prepare, [(cases[run[:2]], *run[2:]) for run in runs])
        rows = []
        for run, outcome in zip(runs, outcomes):
            if isinstance(outcome, Exception):
                print(*run, "failed:", str(outcome).strip().splitlines()[-1][:200], file=sys.stderr)
            else:
                rows.append(dict(zip(["model", "batch", "engine", "precision"], run)) | outcome)
    rows.sort(key=lambda row: list(cases).index((row["model"], row["batch"])))
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))
    print(report.markdown(rows, arguments.steps))
