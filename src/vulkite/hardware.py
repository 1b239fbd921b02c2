"""What a device reports about itself, as plain data."""

from dataclasses import dataclass

# Optional features. Cooperative-matrix shapes are features too: see `matrix_feature`.
FP16 = "fp16 arithmetic"
ROUNDS_TO_EVEN = "fp32 rounding to even"
DOT_PRODUCT = "int8 dot product"


def matrix_feature(dtype: str, shape: tuple[int, int, int]) -> str:
    """The name of a cooperative matrix of "fp16" or "int8" with 32-bit sums; `shape` is M, N, K."""
    return "{} cooperative matrix {}x{}x{}".format(dtype, *shape)


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU's identity, limits and features. The default limits are those of any Vulkan GPU."""

    name: str
    kind: str = "integrated"  # Or "discrete", "virtual", "other", "software".
    vendor_id: int = 0
    driver_id: int = 0
    driver: str = ""
    max_threads: int = 128  # In one workgroup.
    max_shared_bytes: int = 16 << 10
    max_binding_bytes: int = 128 << 20
    max_bindings: int = 8
    subgroup_size: int = 0
    cores: int = 0  # Zero where the driver does not say.
    features: tuple[str, ...] = ()
    fast_dot: str = ""  # The int8 dot product that runs in hardware: "signed" or "mixed".
