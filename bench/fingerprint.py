"""Hash the shaders and weights of several models' plans, to show that a change leaves them alone.

    python -m bench.fingerprint > before.txt
    python -m bench.fingerprint | diff before.txt -

No GPU is needed. The models are small, but between them they reach every pass and kernel.
"""

import argparse
import hashlib
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from vulkite import hardware, importers, planner, targets
from vulkite.profiles import PROFILES

FOLDER = Path(tempfile.gettempdir(), "vulkite-fingerprint")
H100 = Path(__file__).with_name("recorded") / "h100.json"
SOFTWARE = hardware.DeviceInfo(
    "A software driver", "software", max_threads=1024, features=(hardware.FP16, hardware.INT64)
)
# A file in `FOLDER`, the shape of its input, and the bytes of a binding if they are few.
CASES = {
    "mobile": ("mobile", (1, 3, 128, 128), None),
    "mobile, batch 32": ("mobile", (32, 3, 128, 128), None),
    "mobile, open": ("mobile", (None, 3, None, None), None),
    "mobile, int8": ("mobile.int8", (1, 3, 128, 128), None),
    "residual": ("residual", (1, 3, 224, 224), None),
    "residual, banded": ("residual", (1, 3, 224, 224), 2 << 20),
    "transformer": ("transformer", (1, 3, 224, 224), None),
    "transformer, batch 8": ("transformer", (8, 3, 224, 224), None),
    "warp": ("warp", (1, 3, 64, 96), None),
}


def write_models():
    """Exporting takes longer than planning, so the files are kept."""
    import torch

    from bench import medleys, models

    FOLDER.mkdir(exist_ok=True)
    for name, make in medleys.ALL.items():
        torch.manual_seed(0)
        x = torch.randn(2, *CASES[name][1][1:])
        export = partial(torch.onnx.export, dynamo=False, input_names=["x"], opset_version=17)
        export(make().eval(), (x,), FOLDER / f"{name}.onnx", dynamic_axes={"x": [0]})
    samples = [torch.randn(1, 3, 128, 128)]
    models.quantize_onnx(FOLDER / "mobile.onnx", FOLDER / "mobile.int8.onnx", samples)


def fingerprint(program):
    digest = hashlib.sha256()
    for step in program.steps_and_variants():
        digest.update(step.spirv + repr((step.op, step.groups, step.parameters)).encode())
        for block in step.bindings:
            digest.update(repr(block.nbytes).encode() if block.data is None else block.data)
    return digest.hexdigest()[:16]


def main():
    known = {name: targets.named(name) for name in PROFILES}
    known |= {"h100": targets.named(H100), "software": targets.for_device(SOFTWARE)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", choices=known, default=[*known])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--dump", type=Path, help="also write the shaders into this folder")
    arguments = parser.parse_args()
    if not (FOLDER / "mobile.int8.onnx").exists():
        write_models()
    for case in arguments.cases:
        file, shape, binding_bytes = CASES[case]
        request = importers.Request(shapes={"x": shape})
        graph = importers.import_model(FOLDER / f"{file}.onnx", request).graph
        for name in arguments.targets:
            target = known[name]
            if binding_bytes:
                device = replace(target.device, max_binding_bytes=binding_bytes)
                target = replace(target, device=device)
            for precision in "fp32", "fp16":
                program = planner.plan(graph, target, precision == "fp16")
                print(f"{fingerprint(program)} {len(program.steps):3} {name} {precision} {case}")
                for number, step in enumerate(program.steps if arguments.dump else ()):
                    label = f"{name} {precision} {case} {number} {step.op}".replace(",", "")
                    (arguments.dump / f"{label.replace(' ', '_')}.spv").write_bytes(step.spirv)


if __name__ == "__main__":
    main()
