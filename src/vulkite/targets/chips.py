"""What limits each family of small GPUs: instructions, occupancy and bytes.

Instructions and registers are as Mesa's compilers count them. The rest are round figures for a
typical member of the family. None comes from timing our kernels.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple


class Work(NamedTuple):
    """What one step asks of a GPU."""

    threads: int
    registers: int  # Of each thread, as are the next two.
    instructions: float
    loads: float  # And stores.
    cached_bytes: float  # That all the workgroups read from the second-level cache.
    activation_bytes: float  # That it reads and writes, some of which are still in that cache.
    weight_bytes: float = 0
    shared_bytes: float = 0  # For each thread, where that limits how many run.


@dataclass(frozen=True)
class Chip:
    """One core, with its share of the memory's bandwidth."""

    lanes: int  # The instructions that it starts in a cycle, counting each thread's.
    loads_in_a_cycle: int  # Of up to 16 bytes each.
    # Up to so many registers, it keeps so many threads. With more than the last, they spill.
    residency: tuple[tuple[int, int], ...]
    threads_to_fill: int  # With fewer, it waits for their loads.
    cache_bytes: int
    cached_bytes_in_a_cycle: float
    memory_bytes_in_a_cycle: float
    # The instructions for each of these.
    half_product: float  # A multiply-add in fp16.
    half_operand: float  # Taking an fp16 number from its word, for that.
    widening: float  # The same, for arithmetic in fp32.
    byte_widening: float
    load: float  # With its address.
    registers_for_a_word: float = 1  # That a loop loads.
    # How far below fp16's largest number activations must stay. Where subnormals are flushed to
    # zero, leaving room for the largest would cost small ones their digits.
    headroom: int = 1
    pairs_halves: bool = False  # Whether an instruction takes two fp16 numbers in a register.
    hoists: Literal["none", "some", "all"] = "some"  # Of the loads, ahead of their first use.
    most_threads: int = 128  # In a workgroup that needs many registers.
    shared_bytes: int = 16 << 10  # That a workgroup may take, which leaves room for four.
    dispatch_cycles: int = 10_000

    @property
    def registers(self) -> int:
        return self.residency[-1][0]

    def resident_threads(self, registers: int) -> int:
        """Zero if they would spill."""
        return next((threads for most, threads in self.residency if registers <= most), 0)

    def cycles(self, work: Work, cores: int) -> float:
        """Arithmetic, loads and memory overlap, though never perfectly."""
        threads = work.threads / cores
        by_shared_memory = 4 * self.shared_bytes / max(work.shared_bytes, 1)
        if not (running := min(threads, self.resident_threads(work.registers), by_shared_memory)):
            return math.inf
        busy = threads * math.hypot(
            work.instructions / self.lanes, work.loads / self.loads_in_a_cycle
        )
        waiting = busy * self.threads_to_fill / running
        fetching = work.cached_bytes / self.cached_bytes_in_a_cycle
        missed = work.activation_bytes / (work.activation_bytes + self.cache_bytes * cores)
        memory_bytes = missed * work.activation_bytes + work.weight_bytes
        fetching += memory_bytes / self.memory_bytes_in_a_cycle
        return self.dispatch_cycles + math.hypot(busy, waiting, fetching / cores)


MALI = Chip(  # The G610.
    lanes=64,
    loads_in_a_cycle=4,
    residency=((32, 2048), (61, 1024)),
    threads_to_fill=512,
    cache_bytes=256 << 10,
    cached_bytes_in_a_cycle=24,
    memory_bytes_in_a_cycle=5,
    half_product=0.5,
    half_operand=0,
    widening=1,
    byte_widening=1,
    load=2.5,
    pairs_halves=True,
    hoists="none",
)
OLD_MALI = replace(  # The G52. Its compiler takes up to eight more registers than are estimated.
    MALI, lanes=24, loads_in_a_cycle=2, residency=((24, 768), (56, 384)), threads_to_fill=192
)
ADRENO = Chip(  # The 740. More registers would leave under half of its waves.
    lanes=256,
    loads_in_a_cycle=8,
    residency=((48, 2048), (64, 1536), (96, 1024)),
    threads_to_fill=512,
    cache_bytes=128 << 10,
    cached_bytes_in_a_cycle=48,
    memory_bytes_in_a_cycle=14,
    half_product=0.5,
    half_operand=1,
    widening=1.5,
    byte_widening=2,
    load=2.5,
    headroom=4,
    most_threads=64,
    shared_bytes=8 << 10,
)
ADRENO_WITH_TEXELS = replace(ADRENO, registers_for_a_word=1.5)  # A fetch has coordinates too.
# The 630, which splits a wide load from a storage buffer into words.
OLD_ADRENO = replace(ADRENO, load=14, registers_for_a_word=2, hoists="all")
V3D = Chip(  # The Raspberry Pi 5's.
    lanes=48,
    loads_in_a_cycle=2,
    residency=((32, 768), (50, 384)),
    threads_to_fill=192,
    cache_bytes=128 << 10,
    cached_bytes_in_a_cycle=32,
    memory_bytes_in_a_cycle=8,
    half_product=1,
    half_operand=1,
    widening=0.5,
    byte_widening=3,
    load=6,
)
INTEL = Chip(  # A subslice of Xe, whose compiler narrows its subgroups to find registers.
    lanes=128,
    loads_in_a_cycle=4,
    residency=((56, 1792), (96, 896)),
    threads_to_fill=448,
    cache_bytes=512 << 10,
    cached_bytes_in_a_cycle=48,
    memory_bytes_in_a_cycle=8,
    half_product=1.25,  # With the moves between its layouts of registers.
    half_operand=1,
    widening=1,
    byte_widening=1,
    load=3,
)
AMD = Chip(  # A compute unit of an integrated RDNA2.
    lanes=64,
    loads_in_a_cycle=4,
    residency=((32, 2048), (64, 1024), (128, 512)),
    threads_to_fill=256,
    cache_bytes=160 << 10,
    cached_bytes_in_a_cycle=24,
    memory_bytes_in_a_cycle=3,
    half_product=0.5,
    half_operand=0,
    widening=0,
    byte_widening=1,
    load=3,
    pairs_halves=True,
)
APPLE = Chip(  # The M1's.
    lanes=128,
    loads_in_a_cycle=8,
    residency=((52, 3072), (80, 1920), (116, 1344)),
    threads_to_fill=512,
    cache_bytes=512 << 10,
    cached_bytes_in_a_cycle=32,
    memory_bytes_in_a_cycle=6,
    half_product=1,
    half_operand=0,
    widening=0,
    byte_widening=2,
    load=2,
)
UNKNOWN = replace(MALI, pairs_halves=False)  # It has the fewest registers of the common ones.
