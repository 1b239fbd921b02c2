"""Printing. Names from users' files are plain text here, never markup or control codes."""

import json
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track
from rich.table import Table

_Item = TypeVar("_Item")


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _plain(text: object) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(text: object) -> None:
    _console().print(_plain(text))


def complain(problem: object) -> None:
    _console(stderr=True).print(f"error: {_plain(problem)}")


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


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
