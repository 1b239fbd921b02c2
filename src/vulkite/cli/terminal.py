"""Printing. Names from users' files are plain text here, never markup or control codes."""

import json
import math
import shlex
import subprocess
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track
from rich.table import Table

_Item = TypeVar("_Item")
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelled with them.


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _plain(text: object) -> str:
    def is_text(c: str) -> bool:
        return c.isprintable() or unicodedata.category(c) == "Zs" or c in _JOINERS + "\n"

    return "".join(c if is_text(c) else ascii(c)[1:-1] for c in str(text))


def as_typed(words: Sequence[str]) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def say(text: object) -> None:
    _console().print(_plain(text))


def complain(problem: object) -> None:
    _console(stderr=True).print(f"error: {_plain(problem)}")


def say_each(lines: Iterable[str], stderr: bool = False) -> None:
    for line in lines:
        _console(stderr).print(_plain(line))


def say_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    _console().print(table, soft_wrap=False)


def working(doing: str, quiet: bool = False) -> AbstractContextManager[object]:
    console = _console(stderr=True)
    return console.status(doing) if console.is_terminal and not quiet else nullcontext()


def progress(items: Sequence[_Item], doing: str) -> Iterable[_Item]:
    console = _console(stderr=True)
    quiet = len(items) < 2 or not console.is_terminal
    return track(items, doing, console=console, transient=True, disable=quiet)
