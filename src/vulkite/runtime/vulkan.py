"""Vulkan's C interface through cffi. The loader is opened on first use."""

import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any
from weakref import WeakKeyDictionary

import cffi

from vulkite.errors import DeviceError
from vulkite.runtime.loader import install_advice, loader_paths

ffi: Any = cffi.FFI()
NULL = ffi.NULL

VERSION_1_1, VERSION_1_3 = 1 << 22 | 1 << 12, 1 << 22 | 3 << 12
SUCCESS, NOT_READY, TIMEOUT, INCOMPLETE = 0, 1, 2, 5
OUT_OF_HOST_MEMORY, OUT_OF_DEVICE_MEMORY, DEVICE_LOST, INCOMPATIBLE_DRIVER = -1, -2, -4, -9
ENUMERATE_PORTABILITY, QUEUE_COMPUTE, SUBGROUP_SHUFFLE = 1, 2, 0x10
DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
ORDINARY_MEMORY = 0xF  # Other properties mark memory for special uses, which need features.
USAGE_TRANSFER_TEXELS_AND_STORAGE, WHOLE_SIZE = 0x27, 2**64 - 1
UNIFORM_TEXEL_BUFFER, STORAGE_BUFFER = 4, 7
TEXEL_FORMATS = {1: 98, 2: 101, 4: 107}  # Of that many unsigned words. Every device has these.
CAPTURE_STATISTICS, STATISTIC_INT64, STATISTIC_UINT64 = 0x40, 1, 2
COMPUTE_SHADER, BIND_COMPUTE, REQUIRE_FULL_SUBGROUPS, DISPATCH_BASE = 0x20, 1, 2, 0x10
STAGE_COMPUTE, STAGE_TRANSFER, STAGE_BOTTOM, STAGE_HOST = 0x800, 0x1000, 0x2000, 0x4000
SHADER_READ, SHADER_WRITE, TRANSFER_WRITE, HOST_READ = 0x20, 0x40, 0x1000, 0x2000
QUERY_TIMESTAMP, RESULT_64_BIT_AND_WAIT = 2, 3
FLOAT16, FLOAT32, SINT8, SINT32, SCOPE_SUBGROUP = 0, 1, 3, 5, 3

_FAILURES = {
    OUT_OF_HOST_MEMORY: "the host is out of memory",
    OUT_OF_DEVICE_MEMORY: "the GPU is out of memory",
    -3: "the driver could not initialise",
    INCOMPLETE: "the driver gave up (VK_INCOMPLETE)",
    DEVICE_LOST: "the device was lost, so compile or load the model again",
}
_structure_types: dict[str, int] = {}
_referenced: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


@cache
def _declare() -> None:
    source = files(__package__).joinpath("declarations.h").read_text(encoding="utf-8")
    ffi.cdef(source, override=True)
    for number, name in re.findall(r"// = (\d+)[^}]*} (\w+);", source):
        _structure_types[name] = int(number)


@cache
def library() -> Any:
    _declare()
    for path in (paths := loader_paths()):
        try:
            return ffi.dlopen(path)
        except OSError:
            continue
    raise DeviceError(f"No Vulkan loader was found (tried {', '.join(paths)}). {install_advice()}")


def check(result: int, action: str) -> None:
    if result != SUCCESS:
        raise DeviceError(f"Could not {action}: {_FAILURES.get(result, f'Vulkan error {result}')}.")


def struct(name: str, **fields: Any) -> Any:
    """A pointer to a new structure, which keeps alive whatever it points to.

    Lists become arrays and bytes become strings. A structure may stand for a pointer to it.
    """
    made = ffi.new(f"{name} *")
    types = dict(ffi.typeof(name).fields)
    _referenced[made] = kept = []
    if name in _structure_types:
        made.sType = _structure_types[name]
    for field, value in fields.items():
        if isinstance(value, list):
            kept.append(items := [_c_string(item) for item in value])
            value = ffi.new(f"{ffi.getctype(types[field].type.item)}[]", items)
        kept.append(value := _c_string(value))
        setattr(made, field, value[0] if types[field].type.kind == "struct" else value)
    return made


def _c_string(value: Any) -> Any:
    return ffi.new("char[]", value) if isinstance(value, bytes) else value


def enumerate_all(function: Callable[..., int | None], item: str, *args: Any) -> Any:
    """Vulkan's two calls: ask how many there are, then ask for them."""
    count = ffi.new("u32 *")
    check(function(*args, count, NULL) or SUCCESS, "query the driver")
    items = ffi.new(f"{item}[]", count[0])
    if item in _structure_types:
        for entry in items:
            entry.sType = _structure_types[item]
    if (result := function(*args, count, items) or SUCCESS) != INCOMPLETE:  # The list has grown.
        check(result, "query the driver")
    return items


def extension_names(function: Callable[..., int], *args: Any) -> set[str]:
    extensions = enumerate_all(function, "VkExtensionProperties", *args, NULL)
    return {text(extension.extensionName) for extension in extensions}


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))
