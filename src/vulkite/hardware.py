"""What a device reports about itself, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

# Optional features. Cooperative-matrix shapes are features too: see `matrix_feature`.
FP16 = "fp16 arithmetic"  # Which a shader may declare to round to nearest.
HALF_FLOATS = "16-bit floats"  # However they round.
PROBED_FP16 = "fp16 arithmetic that rounds to nearest by default"
SUBGROUP_SHUFFLE = "subgroup shuffles"
STATISTICS = "shader statistics"
SHUFFLING_THREADS = 8
SHUFFLES = f"shuffles among {SHUFFLING_THREADS} neighbouring threads"  # As probed.
ROUNDS_TO_EVEN = "fp32 rounding to even"
DOT_PRODUCT = "int8 dot product"
INT64 = "64-bit integers"
KEEPS_FP16_NAN = "fp16 NaN and infinity"
KEEPS_FP32_NAN = "fp32 NaN and infinity"
_FLOAT_CONTROLS = FP16, ROUNDS_TO_EVEN, KEEPS_FP16_NAN, KEEPS_FP32_NAN  # Each declares a mode.
_HELD = " held as "  # Between a matrix and its layouts.

ARM, QUALCOMM, BROADCOM, NVIDIA, AMD, INTEL = 0x13B5, 0x5143, 0x14E4, 0x10DE, 0x1002, 0x8086
APPLE = 0x106B
QUALCOMM_DRIVER = 8  # Its own, rather than Mesa's.
_ASAHI = 26  # This driver for Apple's GPUs gives Mesa's vendor id, as lavapipe does.


def matrix_feature(dtype: str, shape: tuple[int, int, int]) -> str:
    """The name of a cooperative matrix of "fp16" or "int8" with 32-bit sums; `shape` is M, N, K."""
    return "{} cooperative matrix {}x{}x{}".format(dtype, *shape)


@dataclass(frozen=True)
class FragmentLayout:
    """Which lane holds which element of a cooperative matrix.

    Number the elements by lane, and then in the lane's own order. Each bit of that number adds its
    stride to the element's position, along K first, or in a sum along the row first.
    """

    strides: tuple[int, ...]

    def positions(self) -> list[int]:
        found = [0]
        for stride in self.strides:
            found += [position + stride for position in found]
        return found

    def transposed(self, side: int) -> "FragmentLayout":
        """Of a square fragment."""
        return FragmentLayout(tuple(x % side * side + x // side for x in self.strides))

    def covers(self, size: int) -> bool:
        """Whether each of this many positions is held once."""
        return sorted(self.strides) == [1 << bit for bit in range(size.bit_length() - 1)]


class MatrixLayouts(NamedTuple):
    """How a driver holds the fragments of its largest fp16 matrix. `probe` finds that out."""

    left: FragmentLayout
    right: FragmentLayout
    sum: FragmentLayout

    def feature(self, shape: tuple[int, int, int]) -> str:
        """The name by which a program needs them."""
        held = " ".join(".".join(map(str, layout.strides)) for layout in self)
        return matrix_feature("fp16", shape) + _HELD + held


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
    max_texels: int = 1 << 16  # In a texel buffer.
    subgroup_size: int = 0
    cores: int = 0  # Zero where the driver does not say.
    features: tuple[str, ...] = ()
    fast_dot: str = ""  # The int8 dot product that runs in hardware: "signed" or "mixed".

    @property
    def maker(self) -> int:
        """The vendor id of the hardware."""
        return APPLE if self.driver_id == _ASAHI else self.vendor_id

    @property
    def trusted_features(self) -> tuple[str, ...]:
        """Those to make use of. Qualcomm's own driver is reported to mishandle float controls."""
        avoided = _FLOAT_CONTROLS if self.maker == QUALCOMM else ()
        return tuple(feature for feature in self.features if feature not in avoided)

    @property
    def rounds_halves(self) -> bool:
        """Whether it has fp16 arithmetic that rounds to nearest. Truncating would bias each sum."""
        return FP16 in self.features or PROBED_FP16 in self.features

    def matrix_shape(self, dtype: str) -> tuple[int, int, int] | None:
        """The largest cooperative matrix of this type, as M, N and K."""
        shapes = [(m, n, k) for m in (16, 8) for n in (16, 8) for k in (32, 16, 8)]
        return next((s for s in shapes if matrix_feature(dtype, s) in self.features), None)

    def matrix_layouts(self) -> MatrixLayouts | None:
        """Those that a feature names, read back from `MatrixLayouts.feature`."""
        if not (shape := self.matrix_shape("fp16")):
            return None
        prefix = matrix_feature("fp16", shape) + _HELD
        if not (name := next((x for x in self.features if x.startswith(prefix)), None)):
            return None
        held = name.removeprefix(prefix).split()
        layouts = [FragmentLayout(tuple(map(int, text.split(".")))) for text in held]
        m, n, k = shape
        if len(layouts) != 3 or not all(map(FragmentLayout.covers, layouts, (m * k, k * n, m * n))):
            raise ValueError(f"{name!r} does not give the layouts of three such matrices")
        return MatrixLayouts(*layouts)
