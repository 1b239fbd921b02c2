"""The benchmark's measurements as Markdown tables."""

from collections import Counter

# ExecuTorch's wheels lack its Vulkan runtime, so these are recorded: its main of 2026-08-22 on an
# H100, batch 1. Milliseconds for its fastest float mode, and for int8.
EXECUTORCH_ON_H100 = {
    "mobilenet_v2": (1.91, 1.13),
    "mobilenet_v3_small": (1.66, None),
    "efficientnet_b0": (4.25, None),
    "resnet18": (3.33, 1.65),
    "resnet50": (7.47, 3.47),
}
WRONG = 0.5  # An engine with an error this large did not compute the model.


def table(headings, rows):
    """Columns that are empty throughout are left out."""
    used = [i for i in range(len(headings)) if any(row[i] for row in rows)]
    lines = [[headings[i] for i in used], ["---"] * len(used)]
    lines += [[row[i] or "-" for i in used] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def cell(run):
    return run and f"{run['ms']:.3g} ({run['error']:.0e})".replace("e-0", "e-")


def ratio(slow, run):
    return slow and run and f"{slow / run['ms']:.1f}x"


def markdown(rows, with_steps=False):
    cases = {}
    for row in rows:
        label = row["model"] + (f", batch {row['batch']}" if row["batch"] > 1 else "")
        cases.setdefault(label, {})[row["engine"], row["precision"]] = row
    device = next((row["device"] for row in rows if "device" in row), "")
    floats, integers, details = [], [], []
    for label, runs in cases.items():
        recorded, recorded_int8 = EXECUTORCH_ON_H100.get(
            label if "H100" in device else "", (None, None)
        )
        half, full, quantized = (runs.get(("vulkite", p)) for p in ("fp16", "fp32", "int8"))
        peers = [
            min(
                (r for (e, _), r in runs.items() if e == engine and r["error"] < WRONG),
                key=lambda r: r["ms"],
                default=None,
            )
            for engine in ("ncnn", "ort", "inductor")
        ]
        fastest = min(
            filter(None, [recorded, *(peer and peer["ms"] for peer in peers[:2])]), default=None
        )
        against_inductor = peers[2] and half and f"{peers[2]['ms'] / half['ms']:.2f}x"
        floats.append(
            [label, cell(half), cell(full), *map(cell, peers[:2]), recorded and str(recorded)]
        )
        floats[-1] += [ratio(fastest, half), ratio(fastest, full), cell(peers[2]), against_inductor]
        if quantized and half and full:
            integers.append(
                [
                    label,
                    cell(quantized),
                    ratio(recorded_int8, quantized),
                    f"{quantized['gpu_ms']:.3g}",
                ]
            )
            integers[-1].append(f"{half['gpu_ms'] / quantized['gpu_ms']:.2f}x")
            integers[-1].append(f"{quantized['memory']['weights'] / full['memory']['weights']:.2f}")
        if half:
            by_op = Counter()
            for op, _, _, microseconds in half["steps"]:
                by_op[op] += microseconds * (op != "prefetch")  # Only alone does it take time.
            megabytes = " + ".join(
                f"{half['memory'][role] / 1e6:.1f}" for role in ("weights", "activation")
            )
            largest = ", ".join(
                f"{op} {time / by_op.total():.0%}" for op, time in by_op.most_common(3)
            )
            details.append(
                [label, f"{half['gpu_ms']:.3g}", str(len(half["steps"])), megabytes, largest]
            )
    parts = [
        f"Milliseconds on {device}, with each relative L2 error in brackets.",
        table(
            [
                "Model",
                "fp16",
                "fp32",
                "ncnn",
                "ORT WebGPU",
                "ExecuTorch",
                "fp16 lead",
                "fp32 lead",
                "Inductor",
                "Lead",
            ],
            floats,
        ),
        table(
            [
                "Model",
                "int8",
                "Lead over ExecuTorch int8",
                "GPU ms",
                "GPU lead over fp16",
                "Weights over fp32's",
            ],
            integers,
        ),
        table(
            [
                "Model, fp16",
                "GPU ms",
                "Steps",
                "Weights + activations, MB",
                "Largest shares of GPU time",
            ],
            details,
        ),
    ]
    for row in rows if with_steps else ():
        if "steps" in row:
            steps = [[op, dtype, node, f"{time:.1f}"] for op, dtype, node, time in row["steps"]]
            parts.append(
                table([f"{row['model']}, {row['precision']}", "Type", "Node", "us"], steps)
            )
    return "\n\n".join(filter(None, parts))
