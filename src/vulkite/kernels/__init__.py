"""One module for each algorithm. Each has the members of `job.Kernel`."""

from vulkite.graph import ops
from vulkite.graph.node import Node, Op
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
from vulkite.kernels.fused import excite, inverted_residual, pointwise_depthwise, squeeze

# Each anchor's kernel. All other ops run inside a kernel's loads or stores.
KERNELS: dict[type[Op], Kernel] = {
    ops.Conv: gemm,
    ops.Matmul: gemm,
    ops.NormedMatmul: gemm,
    ops.Pool: pool,
    ops.Reduce: reduce,
    ops.PooledProduct: squeeze,
    ops.WinogradTransform: winograd_transform,
    ops.Scan: scan,
    ops.Normalize: normalize,
    ops.Attention: attention,
}


def pair_kernel_for(first: Node, second: Node) -> PairKernel | None:
    if any(isinstance(x.op, ops.Conv) and has_gaps(x) for x in (first, second)):
        return None
    kernels: list[PairKernel] = [pointwise_depthwise, excite, inverted_residual]
    return next((kernel for kernel in kernels if kernel.suits(first, second)), None)


def kernel_for(anchor: Node | None, producer: Node | None = None) -> Kernel:
    if anchor and producer and (pair := pair_kernel_for(producer, anchor)):
        return pair
    if anchor is None:
        return elementwise
    if isinstance(anchor.op, ops.Conv) and is_depthwise(anchor):
        return depthwise
    return KERNELS[type(anchor.op)]
