"""What to plan for: a device's limits and features, and the rules that suit its family."""

from vulkite.profiles import PROFILES
from vulkite.targets.families import for_device
from vulkite.targets.names import named
from vulkite.targets.target import Target

__all__ = ["PROFILES", "Target", "for_device", "named"]
