"""A lock that Ctrl-C cannot leave held."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")


class Lock:
    """A `with` block has unguarded instructions at its ends, so this takes a function instead.

    It is reentrant, since the collector may close a model at any moment.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def call(self, function: Callable[[*_Args], _Result], *args: *_Args) -> _Result:
        try:
            self._lock.acquire()
            result = function(*args)
            self._lock.release()
        except BaseException:
            with suppress(RuntimeError):  # This thread does not hold it.
                self._lock.release()
            raise
        return result
