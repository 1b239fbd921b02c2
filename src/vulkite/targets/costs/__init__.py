"""What timings say about a GPU, as the numbers that rank configurations and decide fusions.

Each GPU that was timed has a module here with its `COSTS`. Times are in nanoseconds.
"""

from dataclasses import dataclass

# For each GEMM core, the time for one of each count in `gemm.cost`: as latency, and as work.
GemmWeights = dict[str, tuple[dict[str, float], dict[str, float]]]


@dataclass(frozen=True)
class Occupancy:
    """What the workgroups that run together on one core share."""

    registers: int
    shared_bytes: int
    reserved_shared_bytes: int  # Of those, for each workgroup.
    threads: int
    warp: int  # The threads that work is counted for.

    def workgroups(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many run at once, given the `registers` of each of their threads."""
        by_registers = self.registers // (registers * threads)
        by_shared_memory = self.shared_bytes // (shared_bytes + self.reserved_shared_bytes)
        return max(min(by_registers, by_shared_memory, self.threads // threads), 1)


@dataclass(frozen=True)
class PointwisePair:
    """A pointwise convolution, with the depthwise one or the global pool after it."""

    work_for_a_core: int  # The most multiply-adds at which one dispatch beats two.
    finishing_work: int  # For each value between the two, in multiply-adds.
    whole_image_penalty: int  # A pool has one patch, which leaves FMA cores too few workgroups.
    tap_time: float  # For one warp.


@dataclass(frozen=True)
class SqueezeExcite:
    """Working out the gate in each workgroup of the convolution that it scales."""

    dispatch_time: float  # Of the step that this saves.
    gate_time: float  # For each workgroup.
    term_time: float  # For each of a thread's multiply-adds.
    bytes_in_a_nanosecond: float  # Of the gate's weights, into one core.


@dataclass(frozen=True)
class AttentionTimes:
    """For one warp of the attention that keeps its scores in registers."""

    iteration: float
    load: float
    fragment: float  # Of scores.
    result: float


@dataclass(frozen=True)
class Attention:
    latency: AttentionTimes  # What each wave of warps waits for.
    work: AttentionTimes  # What each warp does.
    queries_for_a_core: int  # Beyond this, scores in registers beat sharing the keys.
    queries_to_fill_a_core: int  # From this, a workgroup that shares the keys takes a larger block.


@dataclass(frozen=True)
class Depthwise:
    threads_to_fill_a_core: int
    fills_for_the_largest_tile: int  # It is also the most code, which a step must first fetch.
    fills_without_splitting: int  # Below this, threads split the rows of a large kernel.


@dataclass(frozen=True)
class Prefetch:
    """Reading a step's weights into the cache beside the step before it."""

    fewest_bytes: int  # Of weights that are worth a dispatch.
    cache_share: float  # The most of the cache that the step's buffers may take.
    line_bytes: int  # That one load brings in.


@dataclass(frozen=True)
class MicrobatchCosts:
    """Running the first layers on one part of a batch while the next is being copied."""

    fewest_bytes: int  # Of input, in one part.
    values_for_a_core: int  # The fewest that one part of a layer should read or write.
    operations_for_a_byte: float  # That one core does in the time that copying it takes,
    matrix_operations_for_a_byte: float  # and the same with cooperative matrices.


@dataclass(frozen=True, eq=False, repr=False)  # Rankings are cached by target, so it must hash.
class Costs:
    gemm: GemmWeights
    occupancy: Occupancy
    pointwise_pair: PointwisePair
    squeeze_excite: SqueezeExcite
    attention: Attention
    depthwise: Depthwise
    prefetch: Prefetch
    microbatching: MicrobatchCosts
    threads_to_hide_latency: int  # On one core. A sum is split no further than to reach them.
    cache_bytes_for_a_core: int  # Of weights that stay cached between calls.
    winograd_channels: int  # The fewest with which Winograd's convolution pays,
    winograd_work_for_a_core: int  # and the fewest multiply-adds.
