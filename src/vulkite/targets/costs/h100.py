"""From timings of an NVIDIA H100."""

from vulkite.targets import costs
from vulkite.targets.costs import h100_gemm

COSTS = costs.Costs(
    gemm=h100_gemm.WEIGHTS,
    occupancy=costs.Occupancy(
        registers=65536, shared_bytes=228 << 10, reserved_shared_bytes=1024, threads=2048, warp=32
    ),
    pointwise_pair=costs.PointwisePair(
        work_for_a_core=600_000, finishing_work=32, whole_image_penalty=5, tap_time=2.5
    ),
    squeeze_excite=costs.SqueezeExcite(
        dispatch_time=2600, gate_time=300, term_time=8, bytes_in_a_nanosecond=50
    ),
    attention=costs.Attention(
        latency=costs.AttentionTimes(iteration=133, load=0.44, fragment=53, result=25),
        work=costs.AttentionTimes(iteration=0, load=0.46, fragment=13, result=1.7),
        queries_for_a_core=32,
        queries_to_fill_a_core=16,
    ),
    depthwise=costs.Depthwise(
        threads_to_fill_a_core=256, fills_for_the_largest_tile=8, fills_without_splitting=4
    ),
    prefetch=costs.Prefetch(fewest_bytes=60_000, cache_share=0.25, line_bytes=64),
    microbatching=costs.MicrobatchCosts(
        fewest_bytes=2 << 20,
        values_for_a_core=6000,
        operations_for_a_byte=10,
        matrix_operations_for_a_byte=50,
    ),
    threads_to_hide_latency=512,
    cache_bytes_for_a_core=256 << 10,
    winograd_channels=128,
    winograd_work_for_a_core=2_000_000,
)
