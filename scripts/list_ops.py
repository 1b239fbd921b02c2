"""Write the supported-ops page from the importers' tables: python -m scripts.list_ops"""

import textwrap
from pathlib import Path

import vulkite.importers.onnx
import vulkite.importers.torch
from vulkite.importers import pointwise
from vulkite.importers.onnx import table as onnx_table
from vulkite.importers.torch import table as torch_table

PAGE = Path(__file__).parent.parent / "docs/ops.md"
TEMPLATE = """\
# Supported ops

`python -m scripts.list_ops` writes this page from the importers' tables. Anything else is refused
when compiling, in one message that lists each op and node.

Tensors may be {types}, with [up to 32 axes](limits.md).
Convolution takes floats or 8-bit integers, and a transposed one is 1-D or 2-D. No shape or Python
number, such as that of `.item()`, may depend on the data of an input.

## ONNX

Opsets 7 and later. Ops that ONNX defines as functions of these, such as `Attention`, run too, as
does an `If` whose condition is known when compiling.

{onnx}

## PyTorch

Any op that `torch.export` decomposes into these runs too.

{torch}
"""


def listing(table):
    names = {name if name.startswith("com.") else name.partition(".")[0] for name in table}
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def page():
    return TEMPLATE.format(
        types=", ".join(vulkite.program.TYPES),
        onnx=listing(onnx_table.OPS),
        torch=listing(pointwise.ATEN | torch_table.OPS),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
