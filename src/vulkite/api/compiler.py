"""`vulkite.compile`. The compiler's packages are imported only when they are needed."""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache as once
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from vulkite import cache
from vulkite.api.model import Model, load
from vulkite.errors import ModelError, UsageError
from vulkite.program import Program, file
from vulkite.runtime.device import Device, open_device
from vulkite.runtime.probe import probed
from vulkite.runtime.statistics import SpillCounter
from vulkite.tuning.tuning_cache import TuningCache


def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    device: int | str | None = None,
    target: str | os.PathLike[str] | None = None,
    tune: bool | float = False,
    normalize: tuple[Any, Any] | None = None,
    keep_fp32: Sequence[str] = (),
    accumulate: str | None = None,
) -> Model:
    """Compile a model for a Vulkan GPU.

    Args:
        source: An `nn.Module`, an `ExportedProgram`, an `onnx.ModelProto`, or the path of a .pt2
            or ONNX file. A saved program is loaded as it is.
        example_inputs: A tuple, or a dict by name. A module needs them, and they fix sizes.
        shapes: Sizes by input name. A number fixes a dimension, and `None` leaves it open.
        outputs: Names of values to return in place of the model's own outputs.
        precision: `None` keeps the model's types. "fp16" stores activations and weights in half
            precision, while inputs and outputs keep their types.
        device: An index or part of a name from `vulkite.devices()`.
        target: Plan for a named GPU, such as "mali-g610", or for one in a file from
            `vulkite devices --json`. No device is then needed until the model is called.
        tune: Time each step's candidates on this device, and remember the winners for later
            compiles. A number is the time allowed, in seconds.
        normalize: A mean and standard deviation. The model then takes images as uint8
            [batch, height, width, channels], and computes `(pixels / 255 - mean) / std` itself.
        keep_fp32: Globs of node names, such as "/decoder/*". Those nodes stay in fp32.
        accumulate: "fp32" rules out the short partial sums in fp16 that small GPUs otherwise use.
    """
    if not isinstance(shapes, Mapping | None):
        raise UsageError(
            f'shapes goes by input name, as in {{"x": (1, 3, 224, 224)}}, not {shapes!r}.'
        )
    options = Options(
        (example_inputs,) if hasattr(example_inputs, "shape") else example_inputs,
        {name: _checked_shape(name, shape) for name, shape in (shapes or {}).items()},
        [outputs] if isinstance(outputs, str) else outputs,
        precision,
        target,
        tune,
        normalize,
        _checked_globs(keep_fp32),
        accumulate,
    )
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        if file.is_saved_program(source):
            if options.example_inputs is not None or options != Options():
                raise UsageError(f"{source} is already compiled, so only `device` applies to it.")
            return load(source, device)
    if target is not None:
        built = build(source, options, None)
        return Model(built.program, device, built.arrange, now=device is not None)
    opened = open_device(device)
    entry = None if tune else _cache_entry(source, options, opened)
    if entry and (remembered := _recall(entry)):
        return Model(remembered, opened)
    built = build(source, options, opened)
    if entry and built.self_contained:
        cache.store(entry, partial(file.write, built.program))
    return Model(built.program, opened, built.arrange)


class Built(NamedTuple):
    program: Program
    arrange: Callable[[list[Any]], Any] | None
    self_contained: bool


@dataclass(frozen=True)
class Options:
    example_inputs: Any = None
    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    precision: str | None = None
    target: str | os.PathLike[str] | None = None
    tune: bool | float = False
    normalize: tuple[Any, Any] | None = None
    keep_fp32: Sequence[str] = ()
    accumulate: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, "fp32", "fp16"):
            raise UsageError(
                f'precision must be None or "fp16", not {self.precision!r}. '
                "A model that is already quantized runs in int8 with either."
            )
        if self.accumulate not in (None, "fp32"):
            raise UsageError(f'accumulate must be None or "fp32", not {self.accumulate!r}.')
        if not isinstance(self.target, str | os.PathLike | None):
            raise UsageError(f"target is a name or a path, not {self.target!r}. Is device= meant?")
        if self.normalize is not None and not (
            isinstance(self.normalize, Sequence) and len(self.normalize) == 2
        ):
            raise UsageError(f"normalize takes (mean, std), not {self.normalize!r}.")
        if self.tune and self.target is not None:
            raise UsageError("tune times the device that is present, so it cannot go with target.")


def build(source: Any, options: Options, device: Device | None) -> Built:
    """The program, for the named target or else for `device`."""
    from vulkite import importers, planner, targets
    from vulkite.graph.passes.pixels import take_pixels

    target = targets.for_device(device.info) if device else targets.named(options.target or "")
    if device and (target.use_matrices or target.chip):
        target = targets.for_device(probed(device))
    target = replace(target, accumulates_in_fp32=options.accumulate == "fp32")
    request = importers.Request(options.example_inputs, options.shapes, options.outputs)
    graph, arrange, self_contained = importers.import_model(source, request)
    if options.normalize is not None:
        graph = take_pixels(graph, *options.normalize)
    prepare = partial(
        planner.prepare, graph, target, options.precision == "fp16", options.keep_fp32
    )
    if device is None:
        return Built(prepare().plan(), arrange, self_contained)
    remembered = TuningCache(device.info)
    if options.tune:
        from vulkite.tuning import tuner

        seconds = tuner.BUDGET_SECONDS if options.tune is True else options.tune
        planned = tuner.tune(prepare, device, remembered, seconds)
    else:
        planned = prepare(remembered.recall)
    program = planned.plan(remembered.recall, SpillCounter(device))
    return Built(program, arrange, self_contained)


def _checked_shape(name: str, shape: Sequence[int | None]) -> list[int | None]:
    def is_size(size: object) -> bool:
        return size is None or (isinstance(size, Integral) and int(size) >= -1)

    if not isinstance(shape, Sequence) or not all(map(is_size, shape)):
        raise UsageError(f"The shape of {name!r} must be whole numbers or None, not {shape!r}.")
    return [None if size is None or size == -1 else int(size) for size in shape]


def _checked_globs(globs: Sequence[str] | None) -> tuple[str, ...]:
    globs = [globs] if isinstance(globs, str) else globs or ()
    if not isinstance(globs, Collection) or not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f'keep_fp32 takes globs of node names, as in ["/head/*"], not {globs!r}.')
    return tuple(globs)


def _cache_entry(source: Any, options: Options, device: Device) -> Path | None:
    """Where the program for a model file is kept, by everything that it depends on."""
    if not isinstance(source, Path) or options.example_inputs is not None or options.normalize:
        return None
    try:
        with source.open("rb") as content:
            if source.stat().st_size > cache.LIMIT_BYTES:
                return None
            digest = hashlib.file_digest(content, "sha256").digest()
    except OSError:
        return None
    return cache.path_of(
        "programs", digest, options, device.info, _own_code(), TuningCache(device.info).revision()
    )


@once
def _own_code() -> bytes:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _recall(entry: Path) -> Program | None:
    try:
        program = file.read(entry)
    except ModelError:
        return None
    cache.touch(entry)
    return program
