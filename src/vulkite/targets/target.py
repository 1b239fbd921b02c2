"""A device's limits and features, with the rules that suit its family."""

from dataclasses import dataclass

from vulkite.hardware import (
    AMD,
    APPLE,
    ARM,
    BROADCOM,
    INTEL,
    NVIDIA,
    QUALCOMM,
    DeviceInfo,
    MatrixLayouts,
)
from vulkite.targets.chips import UNKNOWN, Chip
from vulkite.targets.costs import Costs, MicrobatchCosts, h100


@dataclass(frozen=True)
class Target:
    """The defaults are cautious. `families` fills in what is known."""

    device: DeviceInfo
    costs: Costs = h100.COSTS  # Of the only GPU that has been timed.
    chip: Chip | None = None  # With one, its counts decide, and those costs do not.
    cores: int = 4  # Units that each run workgroups of their own.
    registers: int = 64  # 32-bit registers that a thread can use without spilling.
    shared_on_chip: bool = True
    use_matrices: bool = False
    layouts: MatrixLayouts | None = None  # Of its fp16 matrices, where they are known.
    pairs_layers: bool = False  # Whether a dispatch costs enough to run two layers in one.
    winograd_from: tuple[int, int] | None = None  # A layer's channels and multiply-adds, in fp32.
    cache_bytes: int = 0  # How much of the weights stays cached between calls, where known.
    microbatching: MicrobatchCosts | None = None  # Where copying a batch takes long enough to hide.
    depthwise_tile: tuple[int, int] = (2, 1)  # Width and height, where the registers allow.
    depthwise_unroll: bool = False  # Otherwise a loop takes the kernel's rows in turn.
    thread_bytes: int = 8  # How much of a pixel's channels one thread takes, from four channels up.
    threads: int = 64  # In a workgroup whose threads do not cooperate.
    accumulates_in_fp32: bool = False  # Whether the user rules out partial sums in fp16.
    partial_terms: int = 32  # About how many such a sum takes.
    reads_texels: bool = False  # Where a driver caches those better than storage buffers.
    # What pays only with registers to spare.
    prefetches_epilogue: bool = False  # Whether a bias or a residual is loaded before the sums.
    unrolls_loops: bool = False  # Whether the loads of a loop's next iterations are in flight.
    uses_staged_core: bool = False  # Whether an FMA GEMM may pass through shared memory.
    # What suits a CPU, whose threads are SIMD lanes.
    counts_instructions: bool = False  # Whether those rank a GEMM's configurations, and not time.
    shares_columns: bool = False  # Whether a GEMM's threads may all load the same weights.
    sums_in_memory: bool = False  # If so, a GEMM visits each sum once for all its products.
    loads_pairs: bool = False  # Two words at a time, since the driver checks each one's address.

    @property
    def packs_halves(self) -> bool:
        """Whether it surely has an instruction for that. SwiftShader's makes infinity NaN."""
        return self.device.maker in (AMD, APPLE, ARM, BROADCOM, INTEL, NVIDIA, QUALCOMM)

    @property
    def multiplies_halves(self) -> bool:
        """Whether a kernel may use fp16 arithmetic."""
        return self.device.rounds_halves and not self.accumulates_in_fp32

    @property
    def counted(self) -> Chip:
        """The chip that ranks the kernels for small GPUs, which a large one may be tuned with."""
        return self.chip or UNKNOWN

    def allows(self, threads: int, shared_bytes: int) -> bool:
        return threads <= self.device.max_threads and shared_bytes <= self.device.max_shared_bytes
