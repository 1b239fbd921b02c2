"""Walking an exported program and building our graph."""

import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph.node import Node, constant, require
from vulkite.importers import pointwise
from vulkite.importers.request import Conversion, Imported, Request, check_names, open_dimension
from vulkite.importers.torch.branches import Branch, is_torchs_own
from vulkite.importers.torch.symbols import require_true, size_of
from vulkite.importers.torch.table import (
    ADVICE,
    FROM_DATA,
    Expected,
    dtype_of,
    lowering_of,
    name_of,
)
from vulkite.sizes import Size

_FAILED = object()
_signature = cache(inspect.signature)


def convert(program: ExportedProgram, request: Request, branches: Sequence[Branch]) -> Imported:
    walker = _Walker(program)
    inputs = walker.placeholders(request, branches)
    by_name = {node.name: node for node in program.graph.nodes}
    if request.outputs:
        # A layer's name stands for the last value that it computes.
        by_name |= {path: node for node in program.graph.nodes for path in module_paths(node)}
        check_names(request.outputs, list(by_name))
        wanted = {name: by_name[name] for name in request.outputs}
        return Imported(walker.finish(inputs, walker.compute(wanted)))
    specs = program.graph_signature.output_specs
    results = [*zip(specs, program.graph.output_node().args[0])]
    leaves = [value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.fx.Node)]
    names = ["output"] if len(tensors) == 1 else [f"output_{i}" for i in range(len(tensors))]
    graph = walker.finish(inputs, walker.compute(dict(zip(names, tensors))))
    baked = [_FAILED if isinstance(leaf, torch.fx.Node) else leaf for leaf in leaves]
    layout = program.call_spec.out_spec

    def structure(results: list[Any]) -> Any:
        computed = iter(results)
        return layout.unflatten([next(computed) if x is _FAILED else x for x in baked])

    return Imported(graph, None if layout.is_leaf() and tensors else structure)


def module_paths(node: torch.fx.Node) -> list[str]:
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]


class _Walker(Conversion):
    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program = program
        self.values: dict[torch.fx.Node, Any] = {}
        self.symbols: dict[Any, Size] = {}  # By torch's expression.
        for spec in program.graph_signature.output_specs:
            if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN):
                with self.of(str(spec.target), "a change to a buffer or an input"):
                    raise UnsupportedError(
                        "call eval() on the module, and clone() an input before changing it"
                    )

    def placeholders(self, request: Request, branches: Sequence[Branch]) -> list[Node]:
        weights = {**self.program.state_dict, **self.program.constants}
        nodes = self.program.graph.find_nodes(op="placeholder")
        given = {}
        for spec, node in zip(self.program.graph_signature.input_specs, nodes):
            self.values[node] = node.meta.get("val")
            if spec.kind == InputKind.TOKEN:  # It orders side effects, whose ops are refused.
                continue
            if spec.kind != InputKind.USER_INPUT:
                self.values[node] = _FAILED
                with self.of(str(spec.target), "a weight"):
                    self.values[node] = _weight(weights[spec.target])
            elif isinstance(node.meta.get("val"), torch.Tensor):
                given[node.name] = node
        for name, node in given.items():
            for axis, size in enumerate(node.meta["val"].shape):
                if isinstance(size, torch.SymInt):
                    self._name_symbol(size, f"{name}_{axis}", axis)
        inputs = request.input_nodes(
            {name: self._expected(node.meta["val"]) for name, node in given.items()}
        )
        chosen = {}
        for name, node in given.items():
            self.values[node] = self.synonyms.shortened(inputs[name])
            for old, new in zip(self._expected(node.meta["val"]).shape, inputs[name].shape):
                if atom := sizes.lone_atom(old):
                    chosen[atom.source] = new
        self.symbols = {
            key: sizes.with_dimensions(size, chosen) for key, size in self.symbols.items()
        }
        self._assumptions()
        if self.symbols:
            self._guards(next(iter(given.values())).meta["val"].fake_mode.shape_env, branches)
        return list(inputs.values())

    def _name_symbol(self, size: torch.SymInt, name: str, axis: int) -> None:
        """A size such as `32 * s` names the dimension itself, of which `s` is then a part."""
        expr = size.node.expr
        for symbol in expr.free_symbols - self.symbols.keys():
            offset, slope = expr.subs(symbol, 0), expr.coeff(symbol)
            if not (offset.is_Integer and slope.is_Integer and slope > 0):
                raise UnsupportedError(f"The input size {expr} is unsupported.")
            dimension = open_dimension(name, axis, int(size.node.hint or 0) if axis else None)
            self.symbols[symbol] = (dimension - int(offset)) // int(slope)
            self.symbols[expr] = dimension

    def _assumptions(self) -> None:
        with self.of("the exported program", "its dynamic shapes"):
            symbols = {key: size for key, size in self.symbols.items() if key.is_Symbol}
            for expr, dimension in self.symbols.items():
                require(size_of(expr, symbols), "==", dimension, f"a size is not {expr}")
            for symbol, limits in self.program.range_constraints.items():
                if symbol in self.symbols:
                    # torch reports 2 as the least of any size. Where 1 differs, others refuse it.
                    if limits.lower > 2:
                        require_true(sympy.Ge(symbol, limits.lower, evaluate=False), self.symbols)
                    if limits.upper < sizes.LARGEST:
                        require_true(sympy.Le(symbol, limits.upper, evaluate=False), self.symbols)

    def _guards(self, environment: Any, branches: Sequence[Branch]) -> None:
        for holds, place in dict.fromkeys(branches):
            with self.of(place, "its condition"):
                holds = environment.replace(holds)
                try:
                    require_true(holds, self.symbols, at_one=True)
                except UnsupportedError:  # Then it is known only where torch's own guards hold.
                    for symbol in holds.free_symbols & self.symbols.keys():
                        require(2, "<=", self.symbols[symbol], "it was traced for larger sizes")
        with self.of("the exported program", "its dynamic shapes"):
            for guard in environment.guards:
                filename = getattr(guard.sloc.framework_loc, "filename", torch.__file__)
                at_one = not is_torchs_own(filename)
                require_true(environment.replace(guard.expr), self.symbols, at_one)

    def compute(self, wanted: dict[str, torch.fx.Node]) -> list[tuple[str, Node | None]]:
        needed = set(wanted.values())
        for node in reversed(self.program.graph.nodes):
            if node in needed or (node.target is torch.ops.aten._assert_scalar.default):
                needed.update([node, *node.all_input_nodes])
        for node in self.program.graph.nodes:
            if node in needed and node not in self.values:
                self.values[node] = _FAILED
                examples = [x.meta.get("val") for x in node.all_input_nodes]
                types = {str(x.dtype)[6:]: 0 for x in examples if isinstance(x, torch.Tensor)}
                name = next(reversed(module_paths(node)), node.name)
                with self.of(name, f"{node.target} ({', '.join(types)})"):
                    self.values[node] = self._node(node)
        results: dict[str, Node | None] = dict.fromkeys(wanted)
        for name, node in wanted.items():
            if (value := self.values[node]) is not _FAILED:
                with self.of(name, "a result"):
                    _require_whole_sizes(value)
                    results[name] = value if isinstance(value, Node) else constant(value)
        return [*results.items()]

    def _expected(self, example: torch.Tensor) -> Expected:
        return Expected(
            dtype_of(example.dtype), tuple(size_of(size, self.symbols) for size in example.shape)
        )

    def _node(self, node: torch.fx.Node) -> Any:
        example = node.meta.get("val")
        failed = any(self.values[x] is _FAILED for x in node.all_input_nodes)
        asserts = node.target is torch.ops.aten._assert_scalar.default
        symbolic = isinstance(example, torch.SymBool | torch.SymFloat | torch.SymInt)
        if failed and (asserts or symbolic):
            return _FAILED
        if symbolic and node.target is torch.ops.aten._local_scalar_dense.default:
            raise UnsupportedError(FROM_DATA)
        if asserts:
            assert isinstance(node.args[0], torch.fx.Node)
            return require_true(self.values[node.args[0]], self.symbols)
        if isinstance(example, torch.SymBool):
            return example.node.expr
        if isinstance(example, torch.SymFloat):
            return example
        if isinstance(example, torch.SymInt | int) and node.target is not operator.getitem:
            return size_of(example, self.symbols)
        function = lowering_of(node.target)
        if function is None and node.target is not operator.getitem:
            raise UnsupportedError(ADVICE.get(name_of(node.target), "this op is unsupported"))
        if failed:
            return _FAILED
        args: Any = torch.fx.node.map_arg(node.args, self.values.__getitem__)
        kwargs: Any = torch.fx.node.map_arg(node.kwargs, self.values.__getitem__)
        if function is None:
            if args[1] >= len(args[0]):
                raise UnsupportedError(f"output {args[1]} of {node.args[0]} is unsupported")
            result = args[0][args[1]]
        else:
            result = self._call(node, function, list(args), dict(kwargs))
        return self._checked(result, example) if isinstance(example, torch.Tensor) else result

    def _call(
        self,
        node: torch.fx.Node,
        function: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        schema = node.target._schema  # type: ignore[union-attr]
        for argument in schema.arguments[len(args) :]:
            value = kwargs.pop(argument.name, argument.default_value)
            if not argument.kwarg_only:
                args.append(value)
            elif argument.name in _signature(function).parameters:
                kwargs[argument.name] = value
            elif value != argument.default_value and argument.name not in _PLACEMENT:
                raise UnsupportedError(f"its argument {argument.name} is unsupported")
        _require_whole_sizes([args, kwargs])
        if "like" in _signature(function).parameters:
            kwargs["like"] = self._expected(pytree.tree_leaves(node.meta["val"])[0])
        if function in pointwise.ATEN.values():
            args = _promoted(node, args)
        return function(*args, **kwargs)

    def _checked(self, result: Node, example: torch.Tensor) -> Node:
        fixed = (
            ours == theirs
            for ours, theirs in zip(result.shape, example.shape)
            if isinstance(theirs, int) and isinstance(ours, int)
        )
        if result.rank != example.ndim or not all(fixed):
            raise UnsupportedError(
                f"it gives {list(result.shape)} where torch gives {list(example.shape)}"
            )
        # torch simplifies sizes as if none were 1, and later nodes hold its results.
        for ours, theirs in zip(result.shape, example.shape):
            with suppress(UnsupportedError):
                require(ours, "==", size_of(theirs, self.symbols), "torch gives another size")
        return ew.cast(self.synonyms.shortened(result), dtype_of(example.dtype))


# Arguments that say where and how torch keeps a result. Its type is applied afterwards.
_PLACEMENT = (
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "implicit",
)


def _require_whole_sizes(values: Any) -> None:
    if any(isinstance(x, torch.SymFloat | sympy.Basic) for x in pytree.tree_leaves(values)):
        raise UnsupportedError(
            "a fraction or truth value that depends on an open dimension is unsupported"
        )


def _weight(tensor: Any) -> Node:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        raise ModelError("it holds no data")
    dtype = dtype_of(tensor.dtype)
    return constant(tensor.numpy(force=True), dtype)


def _promoted(node: torch.fx.Node, args: list[Any]) -> list[Any]:
    """Operands in the type that torch computes in: the result's, unless that is a truth value."""
    dtype = node.meta["val"].dtype
    if dtype == torch.bool:
        examples: list[Any] = [
            x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in node.args
        ]
        examples = [0 if isinstance(x, torch.SymInt) else x for x in examples]
        dtype = torch.result_type(examples[0], examples[-1])
    as_node = (constant(x) if isinstance(x, int | float | sizes.Expr) else x for x in args)
    return [ew.cast(x, dtype_of(dtype)) if isinstance(x, Node) else x for x in as_node]
