"""A checked mode for kernels: each reports whether any thread's access was out of range.

It covers shared memory and cooperative matrices too, and needs nothing of the driver.
"""

from dataclasses import replace
from types import SimpleNamespace

import vulkite
from vulkite import lang, sizes
from vulkite.graph.node import INT32, make
from vulkite.kernels.tensors import Stored
from vulkite.lang import ir
from vulkite.lang.values import emit
from vulkite.program import Port
from vulkite.runtime.device import open_device

MATRIX_BYTES = {"f16": 2, "s8": 1, "f32": 4, "s32": 4}
STRAYED = 0x5CA1AB1E  # Unlike anything that a call at another size leaves in the same memory.


def number(value):
    return emit("constant", ir.INT, detail=value)


def reach(access):
    """The words in a unit of the access's index, and how many words it spans."""
    if "matrix" not in access.op:
        type = access.type if access.op == "load" else access.args[1].type
        return (getattr(type, "length", 1),) * 2
    type = access.type if access.op == "matrix_load" else access.args[2].type
    by_columns = access.op == "matrix_load" and access.args[2].detail
    lines, length = (type.columns, type.rows) if by_columns else (type.rows, type.columns)
    stride = access.args[1].detail * access.detail.width
    return access.detail.width, (lines - 1) * stride + length * MATRIX_BYTES[type.element] // 4


def add_checks(block, words_of, strayed):
    body, block.body = block.body, []
    for item in body:
        if isinstance(item.detail, ir.Block):
            add_checks(item.detail, words_of, strayed)
        if isinstance(item.detail, ir.Memory):
            with ir.current.get().inside(block):
                unit, span = reach(item)
                room = emit("sub", ir.INT, words_of(item.detail), number(span - unit))
                places = emit("unsigned_div", ir.INT, room, number(unit))
                inside = emit("below", ir.BOOL, item.args[0], places)
                so_far = emit("get", ir.INT, strayed)
                emit("set", ir.VOID, strayed, emit("select", ir.INT, inside, so_far, number(1)))
        block.body.append(item)


def checked_step(draft, config):
    """The step, and the output that it writes only if it strays."""
    kernel, report = draft.kernel, make("report", (), [4], INT32)
    draft.storage._outputs.add(report)
    device = draft.target.device  # The report takes a binding that the plan did not count.
    draft.target = replace(
        draft.target, device=replace(device, max_bindings=device.max_bindings + 1)
    )

    def run(job, config):
        words = {  # An empty block is bound as 16 bytes.
            x.array.memory: lang.as_value(sizes.maximum(draft.storage.block(node).nbytes, 16) // 4)
            for node, x in draft.stored.items()
        }
        strayed = emit("variable", ir.INT)
        emit("set", ir.VOID, strayed, number(0))
        kernel.run(job, config)

        def words_of(memory):
            return (
                words[memory]
                if memory in words
                else number(memory.shared_words or len(draft.constants.packed()) // 4)
            )

        add_checks(ir.current.get().root, words_of, strayed)
        draft.stored[report] = Stored(lang.Memory("report"), (4,), INT32, 0)
        with lang.when(emit("get", ir.INT, strayed) > 0):
            draft.stored[report].array.write(0, [lang.as_value(STRAYED)])

    draft.kernel = SimpleNamespace(name=kernel.name, run=run)
    return draft.trace(config), Port("report", INT32, (1,), (draft.storage.block(report),))


def checked_model(plan, configs):
    """A function like `model.run`, given a configuration for each of the plan's groups."""
    pairs = [checked_step(plan.draft(group), c) for group, c in zip(plan.groups, configs)]
    program = plan.program([step for step, _ in pairs])
    count, reports = len(program.outputs), tuple(port for _, port in pairs)
    model = vulkite.Model(replace(program, outputs=program.outputs + reports), open_device())

    def run(*args, **named):
        results = model.run(*args, **named)
        strays = [step.op for step, y in zip(model.steps, results[count:]) if y[0] == STRAYED]
        assert not strays, f"an access was out of range in {strays}"
        return results[:count]

    return run
