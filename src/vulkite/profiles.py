"""The GPUs that `target=` can name. A `driver` is the oldest that has all of the features."""

from dataclasses import replace

from vulkite import hardware
from vulkite.hardware import AMD, APPLE, ARM, BROADCOM, INTEL, QUALCOMM, DeviceInfo

_BOTH = hardware.FP16, hardware.DOT_PRODUCT
_KEEPS_NAN = hardware.KEEPS_FP16_NAN, hardware.KEEPS_FP32_NAN
_32K = 32 << 10
_ADRENO_740 = DeviceInfo(
    "Adreno 740",
    vendor_id=QUALCOMM,
    max_threads=1024,
    max_shared_bytes=_32K,
    features=(hardware.PROBED_FP16, hardware.DOT_PRODUCT),
    fast_dot="mixed",
)
PROFILES = {
    "mali-g610": DeviceInfo(
        "Mali-G610",
        vendor_id=ARM,
        driver="Mesa 25.2 or later",
        max_threads=512,
        max_shared_bytes=_32K,
        features=(*_BOTH, hardware.SHUFFLES),
        fast_dot="signed",
    ),
    "mali-g52": DeviceInfo(
        "Mali-G52",
        vendor_id=ARM,
        max_threads=256,
        max_shared_bytes=_32K,
        cores=2,
    ),
    "adreno-740": _ADRENO_740,
    "adreno-android": replace(_ADRENO_740, driver_id=hardware.QUALCOMM_DRIVER, max_texels=1 << 27),
    "adreno-630": DeviceInfo(
        "Adreno 630",
        vendor_id=QUALCOMM,
        max_threads=1024,
        max_shared_bytes=_32K,
    ),
    "v3d": DeviceInfo(
        "V3D", vendor_id=BROADCOM, max_threads=256, cores=1, features=(hardware.SHUFFLES,)
    ),
    "intel-xe": DeviceInfo(
        "Intel Xe",
        vendor_id=INTEL,
        max_threads=1024,
        max_shared_bytes=_32K,
        cores=6,
        features=_BOTH + _KEEPS_NAN,
        fast_dot="signed",
    ),
    "amd-rdna2": DeviceInfo(
        "AMD RDNA2",
        vendor_id=AMD,
        max_threads=1024,
        max_shared_bytes=_32K,
        cores=12,
        features=_BOTH + _KEEPS_NAN,
        fast_dot="signed",
    ),
    "apple-m1": DeviceInfo(
        "Apple M1",
        vendor_id=APPLE,
        driver="MoltenVK 1.2 or later",
        max_threads=1024,
        max_shared_bytes=_32K,
        cores=8,
        features=(hardware.KEEPS_FP32_NAN,),  # MoltenVK has no rounding modes before 1.4.
    ),
    "baseline": DeviceInfo("Any Vulkan 1.1 device", max_bindings=4),
}
