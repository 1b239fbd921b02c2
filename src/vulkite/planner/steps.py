"""Turning one fused group into a job for its kernel, and tracing that into a step."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from vulkite import lang, sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import ops
from vulkite.graph.node import FLOAT16, FLOAT32, UINT8, Node, make
from vulkite.graph.windows import has_gaps
from vulkite.graph.work import operations
from vulkite.hardware import DeviceInfo
from vulkite.kernels import kernel_for
from vulkite.kernels.access.computed import Computed
from vulkite.kernels.access.output import Output
from vulkite.kernels.access.tensors import Constant, Constants, Placeholder, Stored, Tensor
from vulkite.kernels.common.gaps import without_gaps
from vulkite.kernels.common.job import Job
from vulkite.planner.blocks import Blocks
from vulkite.planner.fusion import Group
from vulkite.planner.storage import Storage
from vulkite.program import MAX_PARAMETERS, Block, Needs, Step
from vulkite.targets import Target

_TYPE_NAMES = {FLOAT32: "fp32", FLOAT16: "fp16", UINT8: "int8"}


class Bindings:
    """A step's buffers. Tracing packs weights into them, so each trace has its own."""

    def __init__(self, storage: Storage, blocks: Blocks) -> None:
        self._storage = storage
        self._block_of = blocks
        self.stored: dict[Node, Stored] = {}
        self.blocks: dict[lang.Memory, Block] = {}
        self.constants = Constants()

    def tensor(self, node: Node) -> Stored:
        if node not in self.stored:
            self.stored[node] = self._storage.tensor(node)
            self.blocks[self.stored[node].array.memory] = self._block_of[node]
        return self.stored[node]

    def fits_texels(self, memory: lang.Memory, device: DeviceInfo) -> bool:
        """Whether a texel buffer holds all of it, at any size that runs."""
        is_weights = memory is self.constants.memory
        nbytes = self.constants.nbytes if is_weights else self.blocks[memory].nbytes
        largest = min(sizes.bounds(nbytes)[1], device.max_binding_bytes)
        return largest <= 4 * memory.width * device.max_texels


class Draft:
    """A step before its configuration is chosen. Tracing leaves it as it was."""

    def __init__(
        self,
        group: Group,
        storage: Storage,
        blocks: Blocks,
        target: Target,
        dimensions: Mapping[str, int],
    ) -> None:
        self.group = group
        self.storage = storage
        self.blocks = blocks
        self.target = target
        self.dimensions = dimensions
        bindings = Bindings(storage, blocks)
        self.job = self._job(group, bindings)  # For choosing a configuration. It is never traced.
        self.stored = bindings.stored
        self.kernel = kernel_for(group.anchor, group.producer.anchor if group.producer else None)

    def candidates(self) -> list[Any]:
        return list(self.kernel.candidates(self.job))

    def run(self, bindings: Bindings, config: Any) -> None:
        """What one thread of the step does."""
        self.kernel.run(self._job(self.group, bindings), config)

    def trace(self, config: Any, other_reads: bool = False) -> Step:
        """`other_reads` uses texel buffers where the target would not, and the other way round."""
        bindings = Bindings(self.storage, self.blocks)
        device = self.target.device
        kernel = partial(self.run, bindings, config)

        def as_texels(memory: lang.Memory) -> bool:
            return self.target.reads_texels != other_reads and bindings.fits_texels(memory, device)

        shader = lang.trace(kernel, device.features, _habits(self.target), as_texels)
        texels = tuple(memory.width * memory.as_texels for memory in shader.buffers)
        blocks = dict(bindings.blocks)
        if bindings.constants.memory in shader.buffers:
            data = bindings.constants.packed()
            name = f"{self.job.node.name}'s weights"
            blocks[bindings.constants.memory] = Block(name, "weights", len(data), data)
        members = [node for group in self.group.parts for node in group.members]
        names = [node.name for node in members if not node.is_constant]
        subgroup_size = device.subgroup_size if shader.uses_matrices else 0
        step = Step(
            op=self.kernel.name(self.job),
            dtype=self.job.dtype,
            config=asdict(config),
            nodes=tuple(dict.fromkeys(names)),
            spirv=shader.spirv,
            bindings=tuple(blocks[memory] for memory in shader.buffers),
            operations=sum(operations(part.anchor or part.root) for part in self.group.parts),
            written=next(i for i, memory in enumerate(shader.buffers) if memory.written),
            groups=shader.groups,
            trip_count=shader.trip_count,
            texels=texels if any(texels) else (),
            parameters=shader.parameters,
            needs=Needs(
                shader.features,
                shader.threads,
                shader.shared_bytes,
                len(shader.buffers),
                subgroup_size,
            ),
        )
        _check_limits(step, device)
        return step

    def _job(self, group: Group, bindings: Bindings) -> Job:
        producer = self._job(group.producer, bindings) if group.producer else None
        tensors: dict[Node, Tensor] = {read: bindings.tensor(read) for read in group.reads}
        destination = bindings.tensor(group.root)
        node = group.anchor or group.root
        result = Placeholder(node)
        handed = None
        if group.producer and producer:
            handed = Placeholder(group.producer.root, producer.out.stored.dtype)
            tensors[group.producer.root] = handed
        for member in group.members:
            if member is group.anchor:
                tensors[member] = result
            elif member.is_constant:
                tensors[member] = Constant(member, bindings.constants)
            else:
                tensors[member] = Computed(member, [tensors[x] for x in member.inputs])
        final = tensors[group.root]
        if not node.rank:  # A kernel writes along an axis, so it sees a scalar as a vector.
            node = make(ops.Reshape(), [node], [1], node.dtype)
            result = Placeholder(node)
            final = Computed(node, [final])
            destination = Stored(destination.array.memory, node.shape, destination.dtype, 0)
        axis = self.storage.axes[node] if group.anchor else destination.axis
        assert axis is not None
        inputs = [tensors[x] for x in (node.inputs if group.anchor else group.reads)]
        mend = (
            partial(without_gaps, node, inputs)
            if isinstance(node.op, ops.Conv) and has_gaps(node)
            else None
        )
        reads = len(group.epilogue_reads())
        out = Output(result, axis, group.views, final, destination, reads, mend)
        return Job(
            node,
            inputs,
            out,
            bindings.constants,
            self._type(node, bindings),
            self.target,
            self.dimensions,
            producer,
            handed,
        )

    def _type(self, node: Node, bindings: Bindings) -> str:
        if not isinstance(node.op, ops.Layer):
            types = (x.dtype for x in reversed(bindings.stored.values()))
            narrowest = min(types, key=lambda dtype: dtype.itemsize)
            return _TYPE_NAMES.get(narrowest, narrowest.name)
        if node.dtype.kind != "f":
            return "int8"
        return _TYPE_NAMES[self.storage.precision.of_layer(node)]


def _habits(target: Target) -> lang.Habits:
    return lang.Habits(
        keeps_loops=not target.unrolls_loops,
        loads_pairs=target.loads_pairs,
        packs_halves=target.packs_halves,
        multiplies_narrowly=bool(target.chip),
        clamps_in_pairs=bool(target.chip and target.chip.pairs_halves),
    )


def _check_limits(step: Step, device: DeviceInfo) -> None:
    """A driver does not check these, and gives garbage or crashes."""
    unmet = step.needs.unmet_by(device)
    if (count := len(step.parameters)) > MAX_PARAMETERS:
        unmet.append(f"{count} open sizes (it takes {MAX_PARAMETERS}; fix some with `shapes`)")
    if unmet:
        raise UnsupportedError(
            f"The {step.op} step of {', '.join(step.nodes)} needs more than {device.name} has: "
            f"{'; '.join(unmet)}."
        )
