"""From a user's model to a Graph. torch and onnx are imported only when a model needs them."""

import importlib
import os
import sys
import zipfile
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from vulkite.errors import ModelError, UsageError
from vulkite.importers.request import Imported, Request

__all__ = ["Imported", "Request", "framework_of_file", "import_model", "require_extra"]

_LFS_POINTER = b"version https://git-lfs"


def import_model(source: Any, request: Request) -> Imported:
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        framework = framework_of_file(source)
    elif _is_instance(source, "torch", "nn.Module", "export.ExportedProgram"):
        framework = "torch"
    elif isinstance(source, bytes) or _is_instance(source, "onnx", "ModelProto"):
        framework = "onnx"
    else:
        raise UsageError(
            f"Cannot compile a {type(source).__name__}. Give an nn.Module, an ExportedProgram, "
            "an onnx.ModelProto, or the path of a .pt2 or ONNX file."
        )
    require_extra(framework, framework)
    imported: Imported = importlib.import_module(f"{__name__}.{framework}").load(source, request)
    return imported


def require_extra(package: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f"This needs the {package} package: install Vulkite with its [{extra}] extra."
        ) from error


def _is_instance(source: Any, package: str, *classes: str) -> bool:
    loaded = sys.modules.get(package)
    return bool(loaded) and any(isinstance(source, attrgetter(name)(loaded)) for name in classes)


def framework_of_file(path: Path) -> str:
    """By content, since files get renamed."""
    if path.is_dir():
        raise ModelError(f"{path} is a folder. Give the .onnx or .pt2 file itself.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    mistakes = {
        "is empty": not start,
        "is a Git LFS pointer: run `git lfs pull` to fetch the model": start.startswith(
            _LFS_POINTER
        ),
        "is an ExecuTorch program: give the .pt2 file that it came from": start[4:6] == b"ET",
        "is a pickle: load it in PyTorch and compile the module": start.startswith(b"\x80"),
        "is a web page, perhaps saved in place of a download": start.lstrip().startswith(b"<"),
        "is a zip archive that has been cut short": start.startswith(b"PK")
        and not zipfile.is_zipfile(path),
    }
    for mistake, made in mistakes.items():
        if made:
            raise ModelError(f"{path} {mistake}.")
    return "torch" if start.startswith(b"PK") else "onnx"
