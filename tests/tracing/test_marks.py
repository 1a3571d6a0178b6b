"""Marks and region labels under `solve`."""

import pytest
import torch
from torch import nn

from checkmate_py import BudgetError, CheckmateError, mark_checkpoint
from tests.support import assert_like_eager, mlp, recomputed, rows, solve, step_peak


class Marked(nn.Module):
    def __init__(self, every=3, extra=lambda: ()):
        super().__init__()
        self.blocks, self.every = mlp(9, extra=extra), every

    def forward(self, x):
        for index, block in enumerate(self.blocks, start=1):
            x = block(x)
            if index % self.every == 0:
                (x,) = mark_checkpoint((x,))
        return x


def reruns(plan, name):
    return [node.meta["scope"] for node in recomputed(plan) if node.name.startswith(name)]


def test_it_is_the_identity_in_eager():
    x = rows()
    pair = x, x + 1
    assert mark_checkpoint(x) is x and mark_checkpoint(pair) is pair
    with pytest.raises(CheckmateError, match="not str"):
        mark_checkpoint("x")


@pytest.mark.parametrize("trace", [lambda net: net, torch.fx.symbolic_trace])
def test_backward_recomputes_all_but_the_marks(trace):
    module = trace(Marked())
    planned = assert_like_eager(module, (rows(),), budget="1GiB", solver="marks")
    assert len(reruns(planned.plan, "addmm")) == 9
    assert sorted(reruns(planned.plan, "gelu")) == [f"blocks.{i}.1" for i in (0, 1, 3, 4, 6, 7)]
    assert step_peak(planned, rows()) < 0.6 * step_peak(module, rows())


def test_marks_replay_dropout_and_move_statistics_once():
    module = Marked(extra=lambda: [nn.BatchNorm1d(32), nn.Dropout(0.2)])
    planned = assert_like_eager(module, (rows(),), budget="min", solver="marks", tolerance=0)
    assert len(reruns(planned.plan, "replay")) == 9


def test_an_optimizing_solver_keeps_what_is_marked():
    assert reruns(solve(Marked(every=10), "75%", rows()).plan, "gelu")
    plan = solve(Marked(every=1), "75%", rows()).plan
    assert reruns(plan, "addmm") and not reruns(plan, "gelu")


def test_a_region_is_recomputed_even_where_the_budget_fits():
    gm = torch.fx.symbolic_trace(mlp(4, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout(0.2)]))
    for node in gm.graph.nodes:
        if str(node.target).startswith("1."):
            node.meta["activation_checkpoint"] = 0
    plan = assert_like_eager(gm, (rows(),), budget="1GiB", tolerance=0).plan
    assert set(reruns(plan, "")) == {"1.0", "1.1", "1.2", "1.3"}
    assert plan.overhead > 0 and plan.gap == 0
    assert len(recomputed(assert_like_eager(gm, (rows(),), budget="min").plan)) > len(
        recomputed(plan)
    )


def test_no_mark_and_too_many_marks_are_errors():
    with pytest.raises(CheckmateError, match="no mark"):
        solve(mlp(), "50%", rows(), solver="marks")
    with pytest.raises(BudgetError, match="these marks"):
        solve(Marked(every=1), "40%", rows(), solver="marks")
