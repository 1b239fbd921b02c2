"""The kernel language. A kernel is a Python function, traced for one thread.

Python's own loops and branches run while tracing, so they unroll. `fold` and `when` run on the GPU.
Positions are `sizes` expressions; data are `Value`s.
"""

from vulkite.lang.control import (
    barrier,
    each_thread,
    fold,
    from_lane,
    from_neighbour,
    lane_number,
    launch,
    loop,
    subgroup_number,
    when,
)
from vulkite.lang.division import nearest_quotient
from vulkite.lang.floats import remainder, sine, sort_key
from vulkite.lang.half2 import as_half2, in_both_halves, widened
from vulkite.lang.ir import BOOL, FLOAT, INT, Habits, Memory
from vulkite.lang.matrix import Fragments
from vulkite.lang.memory import VECTOR_BYTES, Array, Shared
from vulkite.lang.packing import (
    DType,
    dot_product,
    masked,
    pack,
    per_word,
    register_type,
    splat,
    unpack,
    unpacked,
)
from vulkite.lang.pipeline import Trip, pipelined
from vulkite.lang.registers import RegisterTile
from vulkite.lang.shader import Shader, recording, trace
from vulkite.lang.state import flattened, shaped_like
from vulkite.lang.values import (
    Scalar,
    Truth,
    Value,
    all_of,
    apply,
    as_index,
    as_value,
    bitcast,
    clamp,
    clamped_index,
    constant,
    convert,
    local,
    multiply_add,
    nearest_integer,
    remembered,
    scaled,
    select,
    within,
)

__all__ = [
    "BOOL",
    "FLOAT",
    "INT",
    "VECTOR_BYTES",
    "Array",
    "DType",
    "Fragments",
    "Habits",
    "Memory",
    "RegisterTile",
    "Scalar",
    "Shader",
    "Shared",
    "Trip",
    "Truth",
    "Value",
    "all_of",
    "apply",
    "as_half2",
    "as_index",
    "as_value",
    "barrier",
    "bitcast",
    "clamp",
    "clamped_index",
    "constant",
    "convert",
    "dot_product",
    "each_thread",
    "flattened",
    "fold",
    "from_lane",
    "from_neighbour",
    "in_both_halves",
    "lane_number",
    "launch",
    "local",
    "loop",
    "masked",
    "multiply_add",
    "nearest_integer",
    "nearest_quotient",
    "pack",
    "per_word",
    "pipelined",
    "recording",
    "register_type",
    "remainder",
    "remembered",
    "scaled",
    "select",
    "shaped_like",
    "sine",
    "sort_key",
    "splat",
    "subgroup_number",
    "trace",
    "unpack",
    "unpacked",
    "when",
    "widened",
    "within",
]
