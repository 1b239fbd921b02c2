"""Tracing each fused group into a step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import numpy as np

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16, FLOAT32, INT8, UINT8, DType, Graph, Node, in_order, make
from vulkite.graph.passes import optimize
from vulkite.graph.views import replaced
from vulkite.kernels import kernel_for
from vulkite.kernels.computed import Computed
from vulkite.kernels.job import Job
from vulkite.kernels.output import Output
from vulkite.kernels.tensors import Constant, Constants, Result, Stored, Tensor
from vulkite.planner.fusion import Fusion, Group
from vulkite.planner.joins import join_in_place
from vulkite.planner.layout import lay_out
from vulkite.program import Block, Needs, Port, Program, Step
from vulkite.targets import Target

Choice = Callable[[Job, Sequence[Any]], Any]
_LAYERS = ("conv", "matmul", "attention")
_LARGEST_SECOND_COPY = 1 << 20
_TYPE_NAMES = {FLOAT32: "fp32", FLOAT16: "fp16", UINT8: "int8"}


def by_rules(job: Job, candidates: Sequence[Any]) -> Any:
    return candidates[0]


def plan(graph: Graph, target: Target, half: bool = False, choose: Choice = by_rules) -> Program:
    """`half` asks for fp16. `choose` picks among a step's candidates."""
    planner = Planner(graph, target, half)
    return planner.program([planner.step(group, choose) for group in planner.groups])


def _size_classes(graph: Graph) -> list[dict[str, int]]:
    """Values of the open dimensions for a typical, a large and a very large input."""
    found = [atom for x in graph.inputs for size in x.shape for atom in sizes.atoms(size)]
    typical = {atom.source: atom.typical for atom in found if atom.kind == "dimension"}
    growing = [name for name, size in typical.items() if size > 1] or list(typical)
    return [
        typical | {name: round(typical[name] * factor ** (1 / len(growing))) for name in growing}
        for factor in ((1, 6, 32) if typical else (1,))
    ]


def _sharing_weights(variant: Step, step: Step) -> tuple[Block, ...] | None:
    """The variant's bindings, unless it needs a large second copy of the weights."""
    own = [block for block in step.bindings if block.data is not None]
    bindings = []
    for block in variant.bindings:
        if block.data is not None:
            same = [
                each
                for each in own
                if each.data is not None and np.array_equal(each.data, block.data)
            ]
            if not same and len(block.data) > _LARGEST_SECOND_COPY:
                return None
            block = same[0] if same else block
        bindings.append(block)
    return tuple(bindings)


class Planner:
    def __init__(self, graph: Graph, target: Target, half: bool) -> None:
        self.source, self.target, self.half = graph, target, half
        activations = UINT8 if target.device.fast_dot == "mixed" else INT8
        graph = optimize(graph, activations, group_width=32 if target.use_matrices and half else 4)
        self.graph, self.axes = lay_out(graph)
        # One binding is the result, and one the constants.
        fusion = Fusion(self.graph, self.axes, min(target.device.max_bindings, 16) - 2)
        self.outputs = {node for _, node in self.graph.outputs}
        layers = (node for node in self.graph.nodes() if node.op in _LAYERS)
        self.feeds_a_layer = set(in_order(x for layer in layers for x in layer.inputs))
        self.feeds_a_layer -= {
            end for end, chain in fusion.epilogues.items() if chain[0].op == "reduce"
        }
        stored = [node for node in fusion.users if node in fusion.stored]
        self.homes, joined = join_in_place(stored, self.axes, self._can_move)
        self.groups = [group for group in fusion.groups(joined) if group.root.size != 0]
        self.size_classes = _size_classes(graph)
        self._blocks: dict[Node, Block] = {}

    def program(self, steps: Sequence[Step]) -> Program:
        outputs = zip(self.source.outputs, self.graph.outputs)
        return Program(
            inputs=tuple(Port(x.name, x.dtype, x.shape, self._block(x)) for x in self.graph.inputs),
            outputs=tuple(
                Port(name, y.dtype, y.shape, self._block(flat)) for (name, y), (_, flat) in outputs
            ),
            steps=tuple(steps),
            conditions=self.graph.conditions,
            metadata=self.graph.metadata,
            origin=self.graph.origin,
        )

    def _can_move(self, part: Node, whole: Node) -> bool:
        return self.axes[part] == self.axes[whole] and self._storage_type(
            part
        ) == self._storage_type(whole)

    def _block(self, node: Node) -> Block:
        node = self.homes[node].host if node in self.homes else node
        if node not in self._blocks:
            role = (
                "input"
                if node.op == "input"
                else "output"
                if node in self.outputs
                else "activation"
            )
            self._blocks[node] = Block(node.name, role, self._stored(node).nbytes)
        return self._blocks[node]

    def _storage_type(self, node: Node) -> DType:
        """Sums, and the boxes and scores that follow the last layer, are too wide for fp16."""
        if node.op == "input" or node in self.outputs:
            return node.dtype
        if node.dtype.kind == "f":
            narrow = (self.half or node.dtype == FLOAT16) and node in self.feeds_a_layer
            return FLOAT16 if narrow else FLOAT32
        return node.dtype

    def _stored(self, node: Node) -> Stored:
        axis = self.axes.get(node)
        if axis is None and node.op != "input" and node.rank:
            axis = node.rank - 1
        memory = lang.Memory(node.name)
        if node not in self.homes:
            return Stored(memory, node.shape, self._storage_type(node), axis)
        host, start = self.homes[node]
        origin = replaced([0] * host.rank, host["axis"], start)
        return Stored(memory, node.shape, self._storage_type(host), axis, host.shape, origin)

    def step(self, group: Group, choose: Choice) -> Step:
        """With open dimensions, also its variants for larger inputs."""
        step = latest = self._step(group, choose, self.size_classes[0])
        variants = []
        for smaller, larger in pairwise(self.size_classes):
            job, _ = self.job(group, larger)
            config = choose(job, kernel_for(group.anchor).candidates(job))
            if asdict(config) != latest.config:
                other = self._step(group, lambda *_, chosen=config: chosen, larger)
                if (bindings := _sharing_weights(other, step)) is not None:
                    latest = replace(other, bindings=bindings)
                    variants.append((math.isqrt(step.load(smaller) * step.load(larger)), latest))
        return replace(step, variants=tuple(variants))

    def _step(self, group: Group, choose: Choice, dimensions: Mapping[str, int]) -> Step:
        job, stored = self.job(group, dimensions)
        kernel = kernel_for(group.anchor)
        config = choose(job, kernel.candidates(job))
        shader = lang.trace(
            lambda: kernel.run(job, config),
            self.target.device.features,
            not self.target.spare_registers,
        )
        blocks = {tensor.array.memory: self._block(node) for node, tensor in stored.items()}
        names = [node.name for node in group.members if not node.is_constant] or [group.root.name]
        if job.constants.memory in shader.buffers:
            data = job.constants.packed()
            blocks[job.constants.memory] = Block(
                f"{job.node.name}'s weights", "weights", len(data), data
            )
        return Step(
            op=kernel.name(job),
            dtype=job.dtype,
            config=asdict(config),
            nodes=tuple(dict.fromkeys(names)),
            spirv=shader.spirv,
            bindings=tuple(blocks[memory] for memory in shader.buffers),
            writes=self._block(group.root),
            groups=shader.groups,
            parameters=shader.parameters,
            needs=Needs(
                shader.features,
                shader.threads,
                shader.shared_bytes,
                bindings=len(shader.buffers),
                subgroup_size=self.target.device.subgroup_size if shader.uses_matrices else 0,
            ),
        )

    def job(
        self, group: Group, dimensions: Mapping[str, int] | None = None
    ) -> tuple[Job, dict[Node, Stored]]:
        """A fresh job for the group's kernel, and the tensors that it reads and writes."""
        stored = {node: self._stored(node) for node in (*group.reads, group.root)}
        node, constants = group.anchor or group.root, Constants()
        result, destination = Result(node), stored[group.root]
        tensors: dict[Node, Tensor] = {read: stored[read] for read in group.reads}
        for member in group.members:
            if member is group.anchor:
                tensors[member] = result
            elif member.is_constant:
                tensors[member] = Constant(member, constants)
            else:
                tensors[member] = Computed(member, [tensors[x] for x in member.inputs])
        final = tensors[group.root]
        if not node.rank:  # A kernel writes along an axis, so it sees a scalar as a vector.
            node = make("reshape", [node], [1], node.dtype)
            result, final = Result(node), Computed(node, [final])
            destination = Stored(destination.array.memory, node.shape, destination.dtype, 0)
        axis = self.axes[node] if group.anchor else destination.axis
        assert axis is not None
        out = Output(result, axis, group.views, final, destination, self._epilogue_reads(group))
        inputs = [tensors[x] for x in (node.inputs if group.anchor else group.reads)]
        return Job(
            node,
            inputs,
            out,
            constants,
            self._step_type(node, stored),
            self.target,
            dimensions or self.size_classes[0],
        ), stored

    def _epilogue_reads(self, group: Group) -> int:
        fused = in_order(
            [group.root], lambda n: () if n is group.anchor or n in group.reads else n.inputs
        )
        return len(set(fused).intersection(group.reads))

    def _step_type(self, node: Node, stored: dict[Node, Stored]) -> str:
        if node.op in _LAYERS:
            if node.dtype.kind != "f":
                return "int8"
            return "fp16" if self.half or node.dtype == FLOAT16 else "fp32"
        narrowest = min((x.dtype for x in reversed(stored.values())), key=lambda t: t.itemsize)
        return _TYPE_NAMES.get(narrowest, narrowest.name)
