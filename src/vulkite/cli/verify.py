"""`vulkite verify`"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from vulkite.cli import options, overflows, recordings, terminal
from vulkite.cli.checker import Checker, Verdict
from vulkite.cli.inputs import Preparation, read_sample
from vulkite.cli.recordings import Recorded
from vulkite.cli.samples import Samples, samples_in
from vulkite.errors import InputError, UsageError
from vulkite.program import file
from vulkite.program.signature import made_up_inputs


def verify(
    path: Annotated[
        Path | None, typer.Argument(metavar="[MODEL]", help="Without one, test the kernels.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[INPUT]...", help="As for run. By default, made up."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative L2 error to allow.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Save the inputs and the reference's outputs.")
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Compare with a file from --record.")] = None,
    as_json: options.Json = False,
    mean: options.Mean = None,
    std: options.Std = None,
    imagenet: options.Imagenet = False,
    bgr: options.Bgr = False,
    crop: options.Crop = None,
    levels: options.Range = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    accumulate: options.Accumulate = None,
    device: options.Device = None,
    target: options.Target = None,
    shapes: options.Shapes = None,
) -> None:
    """Compare with ONNX Runtime or PyTorch on the CPU, and name the first layer that diverges."""
    if path is None:
        if record or against:
            raise UsageError("--record and --against need a model.")
        if precision or keep_fp32 or accumulate or target or shapes or tolerance is not None:
            raise UsageError("Without a model, verify takes only --device and --json.")
        from vulkite.cli import self_test

        raise typer.Exit(0 if self_test.run(device, as_json) else 1)
    if file.is_saved_program(path) and not against:
        raise UsageError(
            "A saved program needs --against a file from `vulkite verify MODEL --record`."
        )
    if against and (inputs or record):
        raise UsageError("--against has inputs and answers of its own: give no INPUT or --record.")
    preparation = Preparation.from_options(mean, std, imagenet, bgr, crop, levels)
    wishes = {
        "shapes": options.parse_shapes(shapes),
        "precision": precision,
        "keep_fp32": keep_fp32 or [],
        "accumulate": accumulate,
        "device": device,
        "target": target,
    }
    with terminal.working("Compiling"):
        checker = Checker(path, wishes, tolerance)
    samples = samples_in(inputs, len(checker.model.inputs)) if inputs else Samples([[]], {})
    terminal.say_each(samples.notes(), stderr=as_json)
    sources = [path, *(each for sample in samples.files for each in sample)]
    options.refuse_overwriting([record] if record else [], sources)
    findings = _Findings()
    if against:
        for number, (feeds, answer) in enumerate(recordings.read(against), 1):
            name = f"{against}, sample {number}"
            findings.verdicts.append((name, checker.against_recording(feeds, answer)))
    else:
        _compare(checker, samples.files, preparation, record, findings)
    report = findings.report(checker.tolerance) | {"left_out": samples.left_out}
    if as_json:
        terminal.say_json(report)
    elif findings.verdicts:
        _print(report, checker.model.device.name)
    raise typer.Exit(0 if report["passed"] else 1)


@dataclass
class _Findings:
    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)
    first_divergence: str | None = None  # In the first sample that fails.
    keep_fp32: list[str] = field(default_factory=list)  # What cures the overflows among them.

    def report(self, tolerance: float) -> dict[str, Any]:
        worst: dict[str, float] = {}
        for _, verdict in self.verdicts:
            worst = {name: max(error, worst.get(name, 0)) for name, error in verdict.errors.items()}
        return {
            "passed": not self.unusable and all(each.passed for _, each in self.verdicts),
            "tolerance": tolerance,
            "errors": worst,
            "first_divergence": self.first_divergence,
            "keep_fp32": self.keep_fp32,
            "samples": [{"input": name, **each._asdict()} for name, each in self.verdicts],
            "unusable": self.unusable,
        }


def _compare(
    checker: Checker,
    samples: list[list[Path]],
    preparation: Preparation,
    record: Path | None,
    findings: _Findings,
) -> None:
    """An empty sample stands for made-up inputs."""
    model, recorded = checker.model, []
    for sample in terminal.progress(samples, "Comparing"):
        name = ", ".join(map(str, sample)) or "made-up inputs"
        try:
            feeds = (
                read_sample(sample, model.inputs, preparation)
                if sample
                else made_up_inputs(model.program)
            )
            verdict, answer = checker.against_reference(feeds)
        except InputError as error:
            terminal.complain(f"{name}: {error}")
            findings.unusable[name] = str(error)
            continue
        findings.verdicts.append((name, verdict))
        recorded += [Recorded(feeds, answer)] if record else []
        if not verdict.passed:
            findings.keep_fp32 = overflows.cure(checker, feeds, findings.keep_fp32)
            if not findings.first_divergence:
                findings.first_divergence = checker.first_divergence(feeds, answer)
    if record and findings.unusable:
        terminal.complain(f"{record} is not written, since it would lack some inputs.")
    elif record:
        recordings.write(record, recorded)


def _print(report: dict[str, Any], device: str) -> None:
    samples, tolerance = report["samples"], report["tolerance"]
    terminal.say_table(
        ["input", "output", "relative L2 error"],
        [
            (sample["input"], name, f"{error:.1e}")
            for sample in samples
            for name, error in sample["errors"].items()
        ],
    )
    for sample in samples:
        if sample["near_ties"]:
            terminal.say(f"{sample['input']}: near ties rank differently, which is allowed for.")
        for name, count in sample["wrong_indices"].items():
            terminal.say(f"{sample['input']}: {count} of the indices in {name} are wrong.")
    failed = [sample["input"] for sample in samples if not sample["passed"]]
    if failed:
        terminal.say(f"Beyond {tolerance:g} on {device}, for {'; '.join(failed)}.")
    else:
        but = ", for the inputs that could be used" if report["unusable"] else ""
        terminal.say(f"Within {tolerance:g} on {device}{but}.")
    if report["first_divergence"]:
        terminal.say(report["first_divergence"])
    if report["keep_fp32"]:
        words = [word for glob in report["keep_fp32"] for word in ("--keep-fp32", glob)]
        terminal.say(f"These options cure the overflow:\n{terminal.as_typed(words)}")
