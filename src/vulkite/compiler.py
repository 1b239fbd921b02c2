"""`vulkite.compile`. The compiler's packages are imported when it is first called."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from vulkite.errors import UsageError
from vulkite.model import Model
from vulkite.runtime.device import open_device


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
) -> Model:
    """Compile a model for a Vulkan GPU.

    Args:
        source: An `nn.Module`, an `ExportedProgram`, an `onnx.ModelProto`, or the path of a .pt2
            or ONNX file.
        example_inputs: A tuple, or a dict by name. A module needs them, and they fix sizes.
        shapes: Sizes by input name. A number fixes a dimension, and `None` leaves it open.
        outputs: Names of values to return in place of the model's own outputs.
        precision: `None` keeps the model's types. "fp16" stores activations and weights in half
            precision, while inputs and outputs keep their types.
        device: An index or part of a name from `vulkite.devices()`.
        target: Plan for a named GPU, such as "mali-g610", or for one in a file from
            `vulkite devices --json`, instead of the one present.
        tune: Time each step's candidates on this device, and remember the winners for later
            compiles. A number is the time allowed, in seconds.
        normalize: A mean and standard deviation. The model then takes images as uint8
            [batch, height, width, channels], and computes `(pixels / 255 - mean) / std` itself.
    """
    from vulkite import importers, planner, targets
    from vulkite.graph.passes.pixels import take_pixels
    from vulkite.tuning import tuner
    from vulkite.tuning.memory import Memory

    if precision not in (None, "fp32", "fp16"):
        raise UsageError(
            f'precision must be None or "fp16", not {precision!r}. '
            "A model that is already quantized runs in int8 with either."
        )
    if tune and target is not None:
        raise UsageError("tune times the device that is present, so it cannot go with target.")
    request = importers.Request(
        (example_inputs,) if hasattr(example_inputs, "shape") else example_inputs,
        {name: _checked_shape(name, shape) for name, shape in (shapes or {}).items()},
        [outputs] if isinstance(outputs, str) else outputs,
    )
    named_target = None if target is None else targets.named(target)
    opened = open_device(device)
    graph, structure = importers.import_model(source, request)
    if normalize is not None:
        graph = take_pixels(graph, *normalize)
    planned = planner.Planner(
        graph, named_target or targets.for_device(opened.info), precision == "fp16"
    )
    if named_target:
        return Model(planned.plan(), opened, structure)
    memory = Memory(opened.info)
    if tune:
        tuner.tune(planned, opened, memory, tuner.BUDGET_SECONDS if tune is True else tune)
    return Model(planned.plan(memory.recall), opened, structure)


def _checked_shape(name: str, shape: Sequence[int | None]) -> list[int | None]:
    def is_size(size: object) -> bool:
        return size is None or (isinstance(size, Integral) and int(size) >= -1)

    if not isinstance(shape, Sequence) or not all(map(is_size, shape)):
        raise UsageError(f"The shape of {name!r} must be whole numbers or None, not {shape!r}.")
    return [None if size is None or size == -1 else int(size) for size in shape]
