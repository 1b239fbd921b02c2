"""Every failure that a caller can expect."""


class VulkiteError(Exception):
    """The base of all of Vulkite's errors."""


class UsageError(VulkiteError, ValueError):
    """An argument or option is wrong, or an extra is not installed."""


class ModelError(VulkiteError, ValueError):
    """The model cannot be read, or contradicts itself."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that Vulkite does not run."""


class InputError(VulkiteError, ValueError):
    """An input has the wrong name, type or shape."""


class DeviceError(VulkiteError, RuntimeError):
    """Vulkan is missing, or the device failed or lacks something that the model needs."""
