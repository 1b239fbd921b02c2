"""Opening a .pt2 file without running anything that it holds.

`torch.export.load` unpickles freely, evaluates text and loads compiled libraries. So it is given a
copy with only the entries that were checked, and with nothing in them but data and arithmetic.
"""

import ast
import contextlib
import importlib
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._export.serde.schema import SCHEMA_VERSION
from torch.export import ExportedProgram

from vulkite.errors import ModelError, UnsupportedError

_MOST_SWELLING = 100
_GRAPH = "models/model.json"
_CONFIGS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
_KEPT = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/(version|serialization_id)"
    r"|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_SIZE_FUNCTIONS = {
    "Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "PowByNatural", "FloorDiv",
    "CleanDiv", "CeilDiv", "Mod", "PythonMod", "Min", "Max", "ToFloat", "IntTrueDiv",
    "FloatTrueDiv", "TruncToInt", "FloorToInt", "CeilToInt", "And", "Or", "Not", "Equality",
    "Unequality", "LessThan", "GreaterThan", "StrictLessThan", "StrictGreaterThan",
}  # fmt: skip
_TARGET = re.compile(
    r"torch\.ops\.(\w+\.){2}\w+|_operator\.\w+|torch\.sym_\w+|math\.(trunc|floor|ceil)"
)
_SIZE_OPERATORS = re.compile(
    r"_operator\.(add|sub|mul|floordiv|truediv|mod|pow|neg|pos|[lg][te]|eq|ne|and_|or_|getitem)"
)


def read(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {name.partition("/")[2]: name for name in archive.namelist()}
            _check_kind(path, entries)
            if sum(e.file_size for e in archive.infolist()) > _MOST_SWELLING * path.stat().st_size:
                raise ModelError(f"{path} unpacks to over {_MOST_SWELLING} times its size.")
            checked = _checked_copy(archive, entries)
        # Importing these registers the quantization ops, which a file refers to by name.
        for module in ("torch.ao.quantization.fx._decomposed", "torchao.quantization"):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        return torch.export.load(checked)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{path} is not a valid .pt2 file: {error}") from error


def _check_kind(path: Path, entries: dict[str, str]) -> None:
    if any(name.startswith("data/aotinductor/") for name in entries):
        raise UnsupportedError(
            f"{path} holds compiled code. Save it with torch.export.save instead."
        )
    if _GRAPH not in entries:
        kind = "a zip archive"
        if "data.pkl" in entries:
            kind = (
                "a TorchScript file"
                if "constants.pkl" in entries
                else "a checkpoint from torch.save"
            )
        raise UnsupportedError(
            f"{path} is {kind}, not a model from torch.export.save of PyTorch 2.11 or later. "
            "Build the module in PyTorch and compile that, or export it."
        )


def _checked_copy(archive: zipfile.ZipFile, entries: dict[str, str]) -> io.BytesIO:
    graph = json.loads(archive.read(entries[_GRAPH]))
    if (major := graph["schema_version"]["major"]) != SCHEMA_VERSION[0]:
        raise UnsupportedError(
            f"{archive.filename} has schema version {major}; "
            f"PyTorch {torch.__version__} reads version {SCHEMA_VERSION[0]}."
        )
    graph["guards_code"] = []
    _check_text(graph)
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as out:
        out.writestr(f"model/{_GRAPH}", json.dumps(graph))
        out.writestr("model/data/sample_inputs/model.pt", b"")
        for name in _CONFIGS:
            config = json.loads(archive.read(entries[name]))
            _check_text(config)
            for key, entry in config["config"].items():
                if entry["use_pickle"] or not re.fullmatch(
                    r"(weight|tensor)_\d+", entry["path_name"]
                ):
                    raise UnsupportedError(
                        f"{archive.filename} keeps {key} as a pickle, which could run code. "
                        "Call run_decompositions({}) on the program before saving it."
                    )
            out.writestr(f"model/{name}", json.dumps(config))
        for name in filter(_KEPT.fullmatch, entries):
            out.writestr(f"model/{name}", archive.read(entries[name]))
    copy.seek(0)
    return copy


def _check_text(value: Any, key: str = "") -> None:
    """Refuse each string that torch would evaluate, or import by, unless it is harmless."""
    if isinstance(value, dict):
        for name, item in value.items():
            _check_text(item, name)
    elif isinstance(value, list):
        for item in value:
            _check_text(item, key)
    elif isinstance(value, str):
        if key == "expr_str":
            harmless = _is_arithmetic(ast.parse(value, mode="eval").body)
        elif key in ("in_spec", "out_spec"):
            harmless = _is_plain(json.loads(value)[1])
        elif key in ("target", "as_operator"):
            pattern = _SIZE_OPERATORS if value.startswith("_operator") else _TARGET
            harmless = bool(pattern.fullmatch(value)) and "__" not in value.replace(
                ".__and__", ""
            ).replace(".__or__", "")
        else:
            return
        if not harmless:
            raise UnsupportedError(
                f"The file holds {value[:200]!r}, which is not plain data or arithmetic."
            )


def _is_arithmetic(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_arithmetic(node.operand)
    if isinstance(node, ast.Name):
        return node.id in ("true", "false")
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Constant) and isinstance(node.value, int | float)
    name, args = getattr(node.func, "id", ""), node.args
    if name.startswith("Pow"):  # A tower of powers would take for ever to work out.
        base, exponent = map(ast.unparse, args)
        if "Pow" in base or not re.fullmatch(r"Integer\(-?\d\)", exponent):
            return False
    if name in ("Symbol", "Float") and args and isinstance(args[0], ast.Constant):
        # sympy evaluates a string that is given to anything else.
        if not re.fullmatch(r"[\w.+-]+", str(args[0].value)):
            return False
        args = args[1:]
    return name in _SIZE_FUNCTIONS and all(
        map(_is_arithmetic, [*args, *(k.value for k in node.keywords)])
    )


def _is_plain(spec: dict[str, Any]) -> bool:
    """A container whose description makes torch import nothing."""
    context = json.dumps(spec["context"])
    imports = spec["type"] == "collections.defaultdict" or "__enum__" in context
    return not imports and all(map(_is_plain, spec["children_spec"]))
