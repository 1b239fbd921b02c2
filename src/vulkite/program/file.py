"""The saved program: a zip archive of JSON, SPIR-V and weights. See docs/file-format.md."""

import itertools
import json
import operator
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import IO, Any

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError
from vulkite.program import MAX_PARAMETERS, TYPES, Block, Check, Needs, Port, Program, Scores, Step
from vulkite.sizes import Condition, Size

VERSION = 2  # The newest.
_MANIFEST = "program.json"
_SPIRV_MAGIC = b"\x03\x02\x23\x07"
_ROLES = ("input", "output", "activation", "weights")
_MOST_TERMS = 4096  # In one size, once multiplied out.
_OPERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "+": operator.add,
    "*": operator.mul,
    **sizes.OPERATIONS,
}


def is_saved_program(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(30 + len(_MANIFEST))[30:] == _MANIFEST.encode()
    except OSError:
        return False


def write(program: Program, file: IO[bytes]) -> None:
    blocks = {
        block: n for n, block in enumerate(b for role in _ROLES for b in program.blocks(role))
    }
    shaders = {
        spirv: n
        for n, spirv in enumerate(dict.fromkeys(s.spirv for s in program.steps_and_variants()))
    }

    def port(port: Port) -> dict[str, Any]:
        first, *others = (blocks[block] for block in port.blocks)
        shape, bands = [*map(_encode, port.shape)], [port.axis, port.lengths, others]
        entry = {"name": port.name, "dtype": port.dtype.name, "shape": shape, "block": first}
        entry |= {"stages": port.microbatches} if port.microbatches else {}
        entry |= {"scores": port.scores} if port.scores else {}
        return entry | {"bands": bands} if others else entry

    def step(one: Step) -> dict[str, Any]:
        return {
            **{
                field: getattr(one, field)
                for field in ("op", "dtype", "config", "nodes", "written")
            },
            "shader": shaders[one.spirv],
            "bindings": [blocks[block] for block in one.bindings],
            "groups": _encode(one.groups),
            "parameters": [*map(_encode, one.parameters)],
            "operations": _encode(one.operations),
            "turns": _encode(one.trip_count),
            "needs": {**vars(one.needs), "features": sorted(one.needs.features)},
            "variants": [[least, step(variant)] for least, variant in one.variants],
            **({"texels": one.texels} if one.texels else {}),
        }

    has_texels = any(each.texels for each in program.steps_and_variants())
    manifest = {
        # A reader of version 1 would skip the checks, and bind texels as storage.
        "version": 2 if program.checks or has_texels else 1,
        "blocks": [{"name": b.name, "role": b.role, "bytes": _encode(b.nbytes)} for b in blocks],
        "inputs": [*map(port, program.inputs)],
        "outputs": [*map(port, program.outputs)],
        "conditions": [
            [_encode(c.left), c.relation, _encode(c.right), c.node] for c in program.conditions
        ],
        "steps": [*map(step, program.steps)],
        "metadata": program.metadata,
        "origin": program.origin,
        "structure": program.structure,
    }
    if program.checks:
        manifest["checks"] = [[port(check.port), _encode(check.size)] for check in program.checks]
    entries: dict[str, Any] = {_MANIFEST: json.dumps(manifest)}
    entries |= {f"shaders/{n}.spv": spirv for spirv, n in shaders.items()}
    entries |= {
        f"weights/{n}": block.data.data for block, n in blocks.items() if block.data is not None
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # With no date, so the bytes repeat.


def read(source: Path | IO[bytes]) -> Program:
    name = source if isinstance(source, Path) else "The data"
    try:
        with zipfile.ZipFile(source) as archive:
            if _MANIFEST not in archive.namelist():
                raise ModelError(f"{name} is not a saved Vulkite program. Use vulkite.compile.")
            return _Reader(archive).program()
    except ModelError:
        raise
    except zipfile.BadZipFile as error:
        raise ModelError(
            f"{name} is damaged, or is not a saved Vulkite program: {error}."
        ) from error
    except OSError as error:
        raise ModelError(f"Cannot read {name}: {error.strerror}.") from error
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ModelError(f"{name} is damaged: {error!r}.") from error


def _encode(size: Size) -> Any:
    def atom(one: sizes.Atom) -> list[Any]:
        if one.kind == "dimension":
            return ["dimension", one.source, one.typical]
        return [one.kind, *map(_encode, one.operands)]

    if isinstance(size, int):
        return size
    return ["+", *(["*", factor, *map(atom, term)] for term, factor in size.terms.items())]


def _expect(value: Any, kind: type, holds: bool = True) -> Any:
    if type(value) is not kind or not holds:
        raise ValueError(f"unexpected {str(value)[:40]}")
    return value


def _index(value: Any, count: int) -> int:
    return int(_expect(value, int, 0 <= value < count))


def _scores(kind: Any, never: Any, surely: Any) -> Scores:
    return Scores(_expect(kind, str), _expect(never, float), _expect(surely, float))


class _Reader:
    """Checks each type, index and size, so that none reaches Vulkan unchecked."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.manifest = json.loads(self._entry(_MANIFEST))
        if (version := _expect(self.manifest["version"], int)) not in range(1, VERSION + 1):
            raise UnsupportedError(
                f"{archive.filename} has format version {version}, and this release of Vulkite "
                f"reads up to version {VERSION}. Upgrade Vulkite."
            )
        self.dimensions: set[str] = set()
        with ThreadPoolExecutor(4) as threads:  # Reading and checksums both release the GIL.
            self.blocks = list(threads.map(self._block, itertools.count(), self.manifest["blocks"]))

    def program(self) -> Program:
        manifest = self.manifest
        program = Program(
            inputs=tuple(self._port(entry, "input") for entry in manifest["inputs"]),
            outputs=tuple(self._port(entry, "output") for entry in manifest["outputs"]),
            steps=tuple(map(self._step, manifest["steps"])),
            conditions=tuple(
                Condition(
                    self._size(left),
                    _expect(relation, str, relation in ("==", "<=")),
                    self._size(right),
                    str(node),
                )
                for left, relation, right, node in manifest["conditions"]
            ),
            metadata=_expect(manifest["metadata"], dict),
            origin=_expect(manifest["origin"], dict),
            structure=manifest["structure"],
            checks=tuple(itertools.starmap(self._check, manifest.get("checks", ()))),
        )
        given = (sizes.lone_atom(size) for port in program.inputs for size in port.shape)
        _expect(self.dimensions, set, self.dimensions <= {atom.source for atom in given if atom})
        program.arranged([None] * len(program.outputs))
        return program

    def _entry(self, name: str) -> bytes:
        entry = self.archive.getinfo(name)
        _expect(name, str, entry.compress_type == zipfile.ZIP_STORED)
        return self.archive.read(entry)

    def _size(self, entry: Any) -> Size:
        if not isinstance(entry, list):
            return int(_expect(entry, int, abs(entry) < 2**63))
        kind, *operands = entry
        if kind == "dimension":
            self.dimensions.add(_expect(operands[0], str))
            return sizes.dimension(operands[0], _index(operands[1], sizes.LARGEST))

        def combine(a: Size, b: Size) -> Size:
            _expect(kind, str, len(sizes.terms_of(a)) * len(sizes.terms_of(b)) <= _MOST_TERMS)
            return _OPERATORS[kind](a, b)

        return reduce(combine, map(self._size, operands))

    def _block(self, number: int, entry: dict[str, Any]) -> Block:
        role, nbytes = (
            _expect(entry["role"], str, entry["role"] in _ROLES),
            self._size(entry["bytes"]),
        )
        _expect(role, str, sizes.alignment(nbytes, 16) == 16 and sizes.bounds(nbytes)[1] >= 0)
        data = (
            np.frombuffer(self._entry(f"weights/{number}"), np.uint8) if role == "weights" else None
        )
        _expect(role, str, data is None or 0 < len(data) == nbytes)
        return Block(_expect(entry["name"], str), role, nbytes, data)

    def _port(self, entry: dict[str, Any], role: str) -> Port:
        axis, lengths, others = entry.get("bands", (0, [], []))
        shape, steps = tuple(map(self._size, entry["shape"])), len(self.manifest["steps"])
        port = Port(
            _expect(entry["name"], str),
            np.dtype(_expect(entry["dtype"], str, entry["dtype"] in TYPES)),
            shape,
            tuple(self.blocks[_index(n, len(self.blocks))] for n in [entry["block"], *others]),
            _index(axis, max(len(shape), 1)),
            tuple(_index(length, sizes.LARGEST) for length in lengths),
            tuple(
                (_index(step, steps), _expect(end, int)) for step, end in entry.get("stages", ())
            ),
            _scores(*entry["scores"]) if "scores" in entry else None,
        )
        if port.microbatches:
            split = [each for each in self.manifest["inputs"] if "stages" in each]
            alone = split == [entry] and role == "input" and not lengths
            rising = all(
                a < c and 0 < b < d for (a, b), (c, d) in itertools.pairwise(port.microbatches)
            )
            _expect(port.name, str, alone and rising and port.microbatches[-1][1] == shape[0])
        _expect(port.name, str, not lengths or sum(lengths) == shape[axis])
        for block, part in port.parts():
            spare = block.nbytes - sizes.product(part) * port.dtype.itemsize
            whole = all(sizes.bounds(size)[1] >= 0 for size in (*part, spare))
            _expect(port.name, str, block.role == role and whole)
        return port

    def _check(self, entry: dict[str, Any], size: Any) -> Check:
        port = self._port(entry, "output")
        _expect(port.name, str, port.dtype == np.int64 and all(n == 1 for n in port.shape))
        return Check(port, self._size(size))

    def _step(self, entry: dict[str, Any]) -> Step:
        spirv = self._entry(f"shaders/{entry['shader']}.spv")
        _expect(entry["shader"], int, spirv.startswith(_SPIRV_MAGIC) and len(spirv) % 4 == 0)
        bindings = tuple(self.blocks[_index(n, len(self.blocks))] for n in entry["bindings"])
        written, needs = _index(entry["written"], len(bindings)), entry["needs"]
        _expect(written, int, bindings[written].role in ("activation", "output"))
        _expect(needs["bindings"], int, needs["bindings"] == len(bindings))
        _index(len(entry["parameters"]), MAX_PARAMETERS + 1)
        limits = {
            key: _index(value, sizes.LARGEST) for key, value in needs.items() if key != "features"
        }
        step = Step(
            op=_expect(entry["op"], str),
            dtype=_expect(entry["dtype"], str),
            config=_with_tuples(_expect(entry["config"], dict)),
            nodes=tuple(_expect(name, str) for name in entry["nodes"]),
            spirv=spirv,
            bindings=bindings,
            written=written,
            groups=self._size(entry["groups"]),
            parameters=tuple(map(self._size, entry["parameters"])),
            needs=Needs(frozenset(_expect(name, str) for name in needs["features"]), **limits),
            operations=self._size(entry["operations"]),
            trip_count=self._size(entry.get("turns", 0)),
            texels=tuple(_expect(n, int, n in (0, 1, 2, 4)) for n in entry.get("texels", ())),
            variants=tuple(
                (_expect(least, int), self._step(variant)) for least, variant in entry["variants"]
            ),
        )
        _expect(
            step.op, str, len(step.texel_words) == len(bindings) and not step.texel_words[written]
        )
        for _, variant in step.variants:
            _expect(
                step.op, str, all(b in bindings or b.role == "weights" for b in variant.bindings)
            )
        for low, high in map(sizes.bounds, (step.groups, *step.parameters)):
            _expect(step.op, str, low <= sizes.LARGEST and high >= -sizes.LARGEST)
        return step


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value
