"""Tracing each fused group into a step."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from vulkite import lang
from vulkite.graph.node import FLOAT16, FLOAT32, INT8, UINT8, DType, Graph, Node, in_order
from vulkite.graph.passes import optimize
from vulkite.kernels import kernel_for
from vulkite.kernels.computed import Computed
from vulkite.kernels.job import Job
from vulkite.kernels.output import Output, Result
from vulkite.kernels.tensors import Constant, Constants, Stored, Tensor
from vulkite.planner.fusion import Group, fuse
from vulkite.planner.layout import lay_out
from vulkite.program import Block, Needs, Port, Program, Step
from vulkite.targets import Target

Choice = Callable[[Job, Sequence[Any]], Any]
_LAYERS = ("conv", "matmul", "attention")
_TYPE_NAMES = {FLOAT32: "fp32", FLOAT16: "fp16", UINT8: "int8"}


def plan(graph: Graph, target: Target, half: bool = False, choose: Choice | None = None) -> Program:
    """`half` asks for fp16. `choose` picks among a step's candidates, in place of the rules."""
    return _Planner(graph, target, half).program(choose or (lambda job, configs: configs[0]))


class _Planner:
    def __init__(self, graph: Graph, target: Target, half: bool) -> None:
        self.source, self.target, self.half = graph, target, half
        graph = optimize(graph, UINT8 if target.device.fast_dot == "mixed" else INT8)
        self.graph, self.axes = lay_out(graph)
        # One binding is the result, and one the constants.
        self.groups = fuse(self.graph, self.axes, min(target.device.max_bindings, 16) - 2)
        self.outputs = {node for _, node in self.graph.outputs}
        layers = (node for node in self.graph.nodes() if node.op in _LAYERS)
        self.feeds_a_layer = set(in_order(x for layer in layers for x in layer.inputs))
        self.feeds_a_layer -= {g.root for g in self.groups if g.anchor and g.anchor.op == "reduce"}
        self.blocks = {node: self._block(node, "input") for node in graph.inputs}
        for group in self.groups:
            role = "output" if group.root in self.outputs else "activation"
            self.blocks[group.root] = self._block(group.root, role)

    def program(self, choose: Choice) -> Program:
        built = [self._step(group, choose) for group in self.groups if group.root.size != 0]
        steps, shaders = [step for step, _ in built], [shader for _, shader in built]
        outputs = zip(self.source.outputs, self.graph.outputs)
        return Program(
            inputs=tuple(Port(x.name, x.dtype, x.shape, self.blocks[x]) for x in self.graph.inputs),
            outputs=tuple(
                Port(name, y.dtype, y.shape, self.blocks[flat]) for (name, y), (_, flat) in outputs
            ),
            steps=tuple(steps),
            conditions=self.graph.conditions,
            needs=Needs(
                features=frozenset().union(*(shader.features for shader in shaders)),
                threads=max((shader.threads for shader in shaders), default=0),
                shared_bytes=max((shader.shared_bytes for shader in shaders), default=0),
                bindings=max((len(step.bindings) for step in steps), default=0),
                subgroup_size=max((step.subgroup_size for step in steps), default=0),
            ),
            metadata=self.graph.metadata,
        )

    def _block(self, node: Node, role: str) -> Block:
        return Block(node.name, role, self._stored(node).nbytes)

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
        if axis is None and node.op != "input":
            axis = node.rank - 1
        return Stored(lang.Memory(node.name), node.shape, self._storage_type(node), axis)

    def _step(self, group: Group, choose: Choice) -> tuple[Step, lang.Shader]:
        stored = {node: self._stored(node) for node in (*group.reads, group.root)}
        job, kernel = self._job(group, stored), kernel_for(group.anchor)
        config = choose(job, kernel.candidates(job))
        shader = lang.trace(lambda: kernel.run(job, config), self.target.device.features)
        blocks = {tensor.array.memory: self.blocks[node] for node, tensor in stored.items()}
        names = [node.name for node in group.members if not node.is_constant] or [group.root.name]
        if job.constants.memory in shader.buffers:
            data = job.constants.packed()
            blocks[job.constants.memory] = Block(
                f"{job.node.name}'s weights", "weights", len(data), data
            )
        step = Step(
            op=kernel.name(job),
            dtype=job.dtype,
            config=asdict(config),
            nodes=tuple(dict.fromkeys(names)),
            spirv=shader.spirv,
            bindings=tuple(blocks[memory] for memory in shader.buffers),
            writes=self.blocks[group.root],
            groups=shader.groups,
            parameters=shader.parameters,
            subgroup_size=self.target.device.subgroup_size if shader.uses_matrices else 0,
        )
        return step, shader

    def _job(self, group: Group, stored: dict[Node, Stored]) -> Job:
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
        axis = self.axes[node] if group.anchor else destination.axis
        assert axis is not None
        out = Output(result, axis, group.views, tensors[group.root], destination)
        inputs = [tensors[x] for x in (node.inputs if group.anchor else group.reads)]
        return Job(node, inputs, out, constants, self._step_type(node, stored), self.target)

    def _step_type(self, node: Node, stored: dict[Node, Stored]) -> str:
        if node.op in _LAYERS:
            if node.dtype.kind != "f":
                return "int8"
            return "fp16" if self.half or node.dtype == FLOAT16 else "fp32"
        narrowest = min((x.dtype for x in reversed(stored.values())), key=lambda t: t.itemsize)
        return _TYPE_NAMES.get(narrowest, narrowest.name)
