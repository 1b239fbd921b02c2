"""From a Graph and a Target to a Program."""

from vulkite.planner.plan import plan

__all__ = ["plan"]
