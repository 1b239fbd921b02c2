"""The decisions that a module's own code takes on open sizes while it is traced.

torch takes every open size to be at least 2, so it keeps no record of one such as `len(x) > 1`.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import sympy
import torch

from vulkite.importers.torch.table import name_of

_TORCH = Path(torch.__file__).parent
_patching = threading.RLock()


class Branch(NamedTuple):
    holds: Any  # A sympy expression, which was true.
    place: str


def is_torchs_own(filename: str) -> bool:
    """Its questions about a size of 1 only choose strides."""
    return Path(filename).is_relative_to(_TORCH)


@contextmanager
def watching_branches(branches: list[Branch]) -> Iterator[None]:
    thread = threading.current_thread()

    def decide(condition: torch.SymBool) -> bool:
        taken, caller = bool(decided(condition)), sys._getframe(1)
        if caller.f_code is torch.SymInt.__bool__.__code__:
            caller = sys._getframe(2)
        filename, expr = caller.f_code.co_filename, condition.node.expr
        if threading.current_thread() is thread and not is_torchs_own(filename):
            place = f"the branch at {Path(filename).name}:{caller.f_lineno}"
            branches.append(Branch(expr if taken else sympy.Not(expr), place))
        return taken

    with _patching:
        decided = torch.SymBool.__bool__
        with patch.object(torch.SymBool, "__bool__", decide):
            yield


def unused_slices(graph: torch.fx.Graph) -> Iterator[Branch]:
    """torch takes `x[:2]` to hold two rows, and a module may use that size and nothing else."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        pairs = zip(node.all_input_nodes[0].meta["val"].shape, node.meta["val"].shape)
        for whole, part in pairs if not node.users else ():
            if isinstance(whole, torch.SymInt) and isinstance(part, int):
                yield Branch(sympy.Ge(whole.node.expr, part), node.name)


def open_squeezes(graph: torch.fx.Graph) -> Iterator[Branch]:
    """At 1 they would drop the axis, which matters unless a view then states the whole shape."""
    for node in graph.nodes:
        if name_of(node.target) in ("squeeze", "squeeze_") and not all(
            map(_states_shape, node.users)
        ):
            shape = node.all_input_nodes[0].meta["val"].shape
            axes = np.ravel(node.args[1]) if len(node.args) > 1 else range(len(shape))
            for size in (shape[axis] for axis in axes if shape):
                if isinstance(size, torch.SymInt):
                    yield Branch(sympy.Ne(size.node.expr, 1), node.name)


def _states_shape(node: torch.fx.Node) -> bool:
    return name_of(node.target) in ("view", "reshape") and len(node.all_input_nodes) == 1
