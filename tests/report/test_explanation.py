from collections import OrderedDict

import pytest
import torch
from torch import nn

import checkmate_py
from tests import support


def convolutions():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)) for _ in range(5)]
    return nn.Sequential(*(nn.Sequential(*each) for each in blocks)), torch.randn(8, 4, 16, 16)


@pytest.mark.parametrize("budget", ["200%", "75%", "min"])
@pytest.mark.parametrize("case", [convolutions, lambda: (support.mlp(), support.rows())])
def test_the_rows_add_up_to_the_plan(case, budget):
    model, x = case()
    planned = support.solve(model, budget, x)
    plan = planned.plan
    told = plan.explain()
    assert (
        sum(row.at_peak_bytes for row in told.rows) + told.peak_workspace_bytes == plan.peak_bytes
    )
    assert sum(row.overhead for row in told.rows) == pytest.approx(plan.overhead)
    assert {row.module for row in told.rows} <= dict(model.named_modules()).keys()
    assert bool(told.total.reruns) == bool(support.recomputed(plan))


def test_kept_is_what_forward_really_leaves_behind():
    x = support.rows()
    planned, held = support.solve(support.mlp(), "60%", x), []
    planned(x)
    with torch.profiler.profile(profile_memory=True) as profiler:
        held.append(planned(x))
    events = profiler.profiler.kineto_results.events()
    left = sum(event.nbytes() for event in events if event.name() == "[memory]")
    assert planned.plan.explain().total.kept_bytes == left


def test_depth_sums_submodules():
    plan = support.solve(support.mlp(), "60%", support.rows()).plan
    assert [row.module for row in plan.explain(1).rows] == [*"012345", ""]
    assert plan.explain(1).total == plan.explain(2).total
    with pytest.raises(checkmate_py.CheckmateError, match="depth"):
        plan.explain(0)


def test_a_name_cannot_command_the_terminal():
    model = nn.Sequential(OrderedDict({"a\x1b[2J\nb": support.mlp(1)}))
    text = str(support.solve(model, "200%", support.rows()).plan.explain())
    assert r"a\x1b[2J\nb" in text and "\x1b" not in text
