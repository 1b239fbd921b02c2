"""From a Graph and a Target to a Program."""

from vulkite.planner.plan import Planner, plan

__all__ = ["Planner", "plan"]
