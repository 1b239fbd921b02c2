"""`declarations.h` against Khronos's header, as a C compiler lays both out for each kind of CPU."""

import os
import platform
import re
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest

OURS = files("vulkite.runtime").joinpath("declarations.h").read_text(encoding="utf-8")
# Flags, the size of a pointer, and the alignment of a 64-bit member. Nothing is linked or run, so
# an x86 compiler can take 32-bit ARM's rules, which are also those of 32-bit Windows.
ABIS = {
    "64-bit": ([], 8, 8),
    "32-bit ARM": (["-m32", "-malign-double"], 4, 8),
    "32-bit x86": (["-m32"], 4, 4),
}


def unavailable(reason):
    (pytest.fail if "CI" in os.environ else pytest.skip)(reason)


@pytest.fixture(scope="module")
def header():
    path = Path(os.environ.get("VULKITE_TEST_HEADERS", "/usr/include"), "vulkan/vulkan_core.h")
    if not (path.is_file() and "VkCooperativeMatrixPropertiesKHR" in path.read_text("utf-8")):
        unavailable("needs Vulkan's headers from 1.3.255 on, which scripts/checked.sh installs")
    if not shutil.which("cc"):
        unavailable("needs a C compiler")
    return path


def renamed(text):
    return re.sub(r"\b(?=[Vv]k[A-Z])", "our_", text)


def structure_claims(theirs):
    types = re.findall(r"VK_STRUCTURE_TYPE_(\w+) = \d", theirs)
    types = {name.replace("_", ""): f"VK_STRUCTURE_TYPE_{name}" for name in types}
    structures = re.findall(r"typedef struct {([^}]*)} (\w+);", OURS)
    assert len(structures) == OURS.count("struct {")
    for body, name in structures:
        ours = renamed(name)
        yield f"sizeof({name}) == sizeof({ours}) && _Alignof({name}) == _Alignof({ours})"
        for member in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            if not member.startswith("unused"):
                yield f"offsetof({name}, {member}) == offsetof({ours}, {member})"
                yield f"sizeof((({name} *)0)->{member}) == sizeof((({ours} *)0)->{member})"
        if "sType" in body:
            yield f"{types[name[2:].upper()]} == {re.search(r'// = ([0-9]+)', body)[1]}"


def function_claims(theirs):
    functions = re.findall(r"\b(vk\w+)\((.*)\);", OURS)
    assert len(functions) > 50
    for name, ours in functions:
        parameters = re.search(rf"VKAPI_CALL {name}\(([^)]*)\);", theirs)[1].split(",")
        for their, our in zip(parameters, ours.split(","), strict=True):
            yield f"sizeof({their.rsplit(maxsplit=1)[0].strip()}) == sizeof({renamed(our)})"


@pytest.mark.parametrize("abi", ABIS)
def test_layouts_are_those_of_khronos(abi, header):
    flags, pointer_bytes, alignment = ABIS[abi]
    if flags and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 compiler")
    theirs = header.read_text("utf-8")
    claims = [
        f"sizeof(void *) == {pointer_bytes}",
        f"offsetof(struct {{ char first; uint64_t second; }}, second) == {alignment}",
        *structure_claims(theirs),
        *function_claims(theirs),
    ]
    source = [f'#include "{header}"', renamed(OURS)]
    source += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command = [
        "cc",
        *flags,
        f"-I{header.parents[1]}",
        "-ffreestanding",
        "-fsyntax-only",
        "-xc",
        "-",
    ]
    result = subprocess.run(command, input="\n".join(source), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
