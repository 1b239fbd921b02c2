"""One module for each algorithm. Each has the members of `job.Kernel`."""

from vulkite.graph.node import Node
from vulkite.graph.passes.convolution import is_depthwise
from vulkite.graph.windows import has_gaps
from vulkite.kernels import (
    attention,
    depthwise,
    elementwise,
    gemm,
    normalize,
    pool,
    reduce,
    scan,
    winograd_transform,
)
from vulkite.kernels.common.job import Kernel, PairKernel
from vulkite.kernels.fused import excite, pointwise_depthwise, squeeze

# The ops that need a kernel of their own. All others run inside a kernel's loads or stores.
ANCHORS: dict[str, Kernel] = {
    "conv": gemm,
    "matmul": gemm,
    "pool": pool,
    "reduce": reduce,
    "squeeze": squeeze,
    "transform": winograd_transform,
    "scan": scan,
    "normalize": normalize,
    "attention": attention,
}


def pair_kernel_for(first: Node, second: Node) -> PairKernel | None:
    if any(x.op == "conv" and has_gaps(x) for x in (first, second)):
        return None
    kernels: list[PairKernel] = [pointwise_depthwise, excite]
    return next((kernel for kernel in kernels if kernel.suits(first, second)), None)


def kernel_for(anchor: Node | None, producer: Node | None = None) -> Kernel:
    if anchor and producer and (pair := pair_kernel_for(producer, anchor)):
        return pair
    if anchor is None:
        return elementwise
    return depthwise if anchor.op == "conv" and is_depthwise(anchor) else ANCHORS[anchor.op]
