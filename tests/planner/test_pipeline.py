"""Trying finer bands repeats only the stages that they change."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import vulkite
from tests.support import assert_matches, graph_of, target_with_bindings_of
from vulkite import planner
from vulkite.planner import pipeline


@pytest.mark.parametrize(("pairs_layers", "runs"), [(False, 1), (True, 2)])
def test_the_passes_run_once_for_each_distinct_input(pairs_layers, runs, monkeypatch):
    module = nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3)).requires_grad_(False)
    x = torch.randn(1, 1, 80, 80)  # It fits a binding only until its one channel is padded.
    target = replace(target_with_bindings_of(30_000), pairs_layers=pairs_layers, chip=None)
    for stage in "optimize", "cut_into_bands":
        monkeypatch.setattr(pipeline, stage, Mock(wraps=getattr(pipeline, stage)))
    program = planner.plan(graph_of(module, x), target)
    assert pipeline.cut_into_bands.call_count == 3
    assert pipeline.optimize.call_count == runs
    assert_matches(vulkite.Model(program)(x), module(x))
