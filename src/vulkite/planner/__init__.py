"""From a Graph and a Target to a Program."""

from vulkite.planner.pipeline import Planner, plan, prepare

__all__ = ["Planner", "plan", "prepare"]
