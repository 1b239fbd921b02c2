"""What a target asks of the graph passes, and what its bindings allow."""

import math

from vulkite.graph.node import INT8, UINT8
from vulkite.graph.passes import Tastes
from vulkite.graph.passes.tastes import Microbatching
from vulkite.planner.decisions import Decisions
from vulkite.planner.winograd import Winograd
from vulkite.program.placement import BUFFER_BYTES
from vulkite.targets import Target


def most_reads(target: Target) -> int:
    """Of a step's bindings, one is the result, and one the constants."""
    return min(target.device.max_bindings, 16) - 2


def binding_bytes(target: Target) -> int:
    return min(target.device.max_binding_bytes, BUFFER_BYTES)


def band_sizes(target: Target) -> tuple[float, ...]:
    """The bytes beyond which a tensor is cut into bands, in the order in which they are tried."""
    limit = binding_bytes(target)
    # Padding, which layouts decide, can make a tensor four times as large.
    return math.inf, 0.9 * limit, 0.225 * limit


def inlines_gates(target: Target, half: bool) -> bool:
    """A gate in a convolution's loads would keep that from multiplying in fp16."""
    return not (half and target.chip and target.multiplies_halves and not target.use_matrices)


def tastes_of(
    target: Target, half: bool, keeps_fp32: bool, uncut: bool, decisions: Decisions
) -> Tastes:
    winograd = Winograd(target, half, binding_bytes(target), decisions)
    widens_bytes = target.chip and not target.device.fast_dot  # Which is less work without a sign.
    return Tastes(
        activations=UINT8 if target.device.fast_dot == "mixed" or widens_bytes else INT8,
        group_width=32 if target.use_matrices and half else 4,
        fewest_steps=target.pairs_layers and uncut,
        half=half,
        winograd=winograd if uncut and (target.chip or target.winograd_from) else None,
        microbatching=_microbatching(target, half) if uncut else None,
        most_reads=most_reads(target),
        keeps_fp32=keeps_fp32,
    )


def _microbatching(target: Target, half: bool) -> Microbatching | None:
    """The target's figures for one core, as those for the whole GPU."""
    if not (costs := target.microbatching):
        return None
    matrices = half and target.use_matrices
    speed = costs.matrix_operations_for_a_byte if matrices else costs.operations_for_a_byte
    return Microbatching(
        costs.fewest_bytes, costs.values_for_a_core * target.cores, speed * target.cores
    )
