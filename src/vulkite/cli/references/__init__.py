"""A model's own framework on the CPU, as the reference for `verify`."""

from pathlib import Path

from vulkite.cli.references.interface import Answer, Arrays, Layer, Reference

__all__ = ["Answer", "Arrays", "Layer", "Reference", "reference_for"]


def reference_for(path: Path) -> Reference:
    from vulkite.importers import framework_of_file

    if framework_of_file(path) == "torch":
        from vulkite.cli.references.torch import Torch

        return Torch(path)
    from vulkite.cli.references.onnx import OnnxRuntime

    return OnnxRuntime(path)
