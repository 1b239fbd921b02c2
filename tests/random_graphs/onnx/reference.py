"""What ONNX Runtime makes of a call, and whether that can be relied on."""

import copy

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tests.random_graphs.case import (
    FP16_TOLERANCE,
    FP32_TOLERANCE,
    HEADROOM,
    Call,
    Expect,
    difference,
)
from tests.random_graphs.values import nudged
from tests.support import node

REJECTIONS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
_MOVES = {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"}
_MOVES |= {"Reshape", "Shape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
# What its other kernels do with NaN and infinities depends on the processor's instructions.
_IEEE = _MOVES | {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Where", "IsNaN", "MatMul", "Gemm"}
_IEEE |= {"Conv", "ReduceMean", "ReduceSum"}
_TAKES_EMPTY = {"Concat", "Identity", "Add", "Mul", "Neg", "Shape", "ConstantOfShape", "Cast"}


def listing(proto):
    """With the values of small constants only."""
    brief = copy.deepcopy(proto)
    for x in brief.graph.initializer:
        if np.prod(x.dims) > 24:
            x.ClearField("raw_data")
    return onnx.printer.to_text(brief)


def _session(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


class Referee:
    def __init__(self, proto):
        self.proto, self.outputs = proto, [y.name for y in proto.graph.output]
        exposed = copy.deepcopy(proto)
        inner = [
            y for each in proto.graph.node for y in each.output if y not in ("", *self.outputs)
        ]
        exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, inner))
        self.session = _session(exposed)

    def values(self, inputs):
        """Every value in the graph, by name."""
        feeds = {x.name: value for x, value in zip(self.proto.graph.input, inputs, strict=True)}
        names = (y.name for y in self.session.get_outputs())
        constants = {x.name: onnx.numpy_helper.to_array(x) for x in self.proto.graph.initializer}
        return constants | feeds | dict(zip(names, self.session.run(None, feeds)))

    def is_sound(self, values):
        return not any(_makes_up_an_answer(each, values) for each in self.proto.graph.node)

    def call_of(self, inputs):
        try:
            values = self.values(inputs)
        except REJECTIONS as error:
            return Call(inputs, Expect.after(error))
        if not self.is_sound(values):
            return Call(inputs, Expect.NO_CRASH)
        if any(_may_lose_nan(each, values) for each in self.proto.graph.node):
            return Call(inputs, Expect.AS_WITHOUT_PASSES)
        return Call(inputs, [values[name] for name in self.outputs])

    def _stays(self, inputs, results, tolerance):
        values = self.values(inputs)
        return not difference(results, [values[y] for y in self.outputs], tolerance * HEADROOM)

    def survives_fp32(self, inputs):
        values = self.values(nudged(inputs))
        return self._stays(inputs, [values[y] for y in self.outputs], FP32_TOLERANCE)

    def survives_fp16(self, inputs):
        """Whether the results stay put when every op's operands are rounded to fp16."""
        values, rounded = self.values(inputs), copy.deepcopy(self.proto)
        del rounded.graph.node[:]
        for at, each in enumerate(map(copy.deepcopy, self.proto.graph.node)):
            for i, x in enumerate(each.input[:1] if each.op_type == "Resize" else each.input):
                if x and values[x].dtype == np.float32:
                    each.input[i] = name = f"rounded{at}_{i}"
                    rounded.graph.node.append(node("Cast", x, f"{name}h", to=10))
                    rounded.graph.node.append(node("Cast", f"{name}h", name, to=1))
            rounded.graph.node.append(each)
        results = Referee(rounded).call_of(inputs).expected
        return not isinstance(results, Expect) and self._stays(inputs, results, FP16_TOLERANCE)


def _tensors(values):
    """With each sequence replaced by its members."""
    return [x for each in values for x in (each if isinstance(each, list) else [each])]


def _makes_up_an_answer(op, values):
    """For a window that is larger than its image, or an operand with nothing in it."""
    operands = _tensors(values[x] for x in op.input[: 1 if op.op_type == "Resize" else None] if x)
    if op.op_type not in _TAKES_EMPTY and not all(np.size(x) for x in operands):
        return True
    window = next((a.ints for a in op.attribute if a.name == "kernel_shape"), ())
    return "Pool" in op.op_type and any(n > size for n, size in zip(window, operands[0].shape[2:]))


def _may_lose_nan(op, values):
    operands = _tensors(values[x] for x in op.input if x)
    if op.op_type == "Softmax":  # A mask is safe if it leaves something in each row.
        axis = next((a.i for a in op.attribute if a.name == "axis"), -1)
        return not np.isfinite(operands[0].max(axis)).all()
    return op.op_type not in _IEEE and not all(np.isfinite(x).all() for x in operands)
