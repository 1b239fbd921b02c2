"""Switching the Khronos validation layer on, and reading what it reports."""

import os
from functools import cache
from pathlib import Path

from vulkite.runtime import vulkan as vk

LAYER = "VK_LAYER_KHRONOS_validation"
_read_so_far = 0


@cache
def installed():
    lib = vk.library()
    vk.ffi.cdef(
        "typedef struct { char name[256]; u32 versions[2]; char description[256]; } Layer;"
        "Result vkEnumerateInstanceLayerProperties(u32 *, Layer *);"
    )
    layers = vk.enumerate_all(lib.vkEnumerateInstanceLayerProperties, "Layer")
    return any(vk.text(layer.name) == LAYER for layer in layers)


def enable(log):
    if installed():
        os.environ.update(
            VK_INSTANCE_LAYERS=LAYER,
            VK_KHRONOS_VALIDATION_DEBUG_ACTION="VK_DBG_LAYER_ACTION_LOG_MSG",
            VK_KHRONOS_VALIDATION_LOG_FILENAME=str(log),
            VK_KHRONOS_VALIDATION_REPORT_FLAGS="error,warn",
            VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT="false",
            VK_KHRONOS_VALIDATION_VALIDATE_SYNC="true",
            VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC="true",
        )
    elif "CI" in os.environ:
        raise RuntimeError(f"CI needs {LAYER}")


def new_messages():
    global _read_so_far
    log = Path(os.environ.get("VK_KHRONOS_VALIDATION_LOG_FILENAME", ""))
    text = log.read_text() if log.is_file() else ""
    new, _read_so_far = text[_read_so_far:], len(text)
    return new


def without_layer():
    """An environment for a child process, which would otherwise overwrite this one's log."""
    return {k: v for k, v in os.environ.items() if k != "VK_INSTANCE_LAYERS"}
