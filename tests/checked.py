"""A checked mode for kernels: each reports whether any thread's access was out of range.

It covers shared memory and cooperative matrices too, and needs nothing of the driver.
"""

from dataclasses import replace

import vulkite
from vulkite import lang, sizes
from vulkite.graph.node import INT32
from vulkite.lang import ir
from vulkite.lang.values import emit
from vulkite.planner.steps import Draft
from vulkite.program import Block, Port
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


class CheckedDraft(Draft):
    """Its step has one more output, the `report`, which it writes only if it strays."""

    def __init__(self, draft):
        device = draft.target.device  # The report takes a binding that the plan did not count.
        target = replace(draft.target, device=replace(device, max_bindings=device.max_bindings + 1))
        super().__init__(draft.group, draft.storage, draft.blocks, target, draft.dimensions)
        self.report = Block("report", "output", 16)

    def run(self, bindings, config):
        strayed = emit("variable", ir.INT)
        emit("set", ir.VOID, strayed, number(0))
        words = {  # An empty block is bound as 16 bytes.
            node: lang.as_value(sizes.maximum(self.blocks[node].nbytes, 16) // 4)
            for node in self.stored
        }
        super().run(bindings, config)
        bound = {x.array.memory: words[node] for node, x in bindings.stored.items()}

        def words_of(memory):
            if memory in bound:
                return bound[memory]
            return number(memory.shared_words or len(bindings.constants.packed()) // 4)

        add_checks(ir.current.get().root, words_of, strayed)
        report = lang.Array(lang.Memory("report"), INT32, 4)
        bindings.blocks[report.memory] = self.report
        with lang.when(emit("get", ir.INT, strayed) > 0):
            report.write(0, [lang.as_value(STRAYED)])


def checked_step(draft, config):
    """The step, and the port of its report."""
    checked = CheckedDraft(draft)
    return checked.trace(config), Port("report", INT32, (1,), (checked.report,))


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
