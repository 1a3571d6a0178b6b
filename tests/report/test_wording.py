"""A summary, a warning or an error says nothing that would mislead."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import checkmate_py
from checkmate_py.budget import format_above
from tests.support import mlp, rows, solve, within


def test_the_summary_names_the_solver_that_was_asked_for():
    plan = checkmate_py.solve(mlp(8), "60%", example_inputs=rows(), costs="estimate").plan
    found = plan.solution.result
    heuristic = checkmate_py.Plan(replace(plan.solution, result=replace(found, solver="anneal")))
    assert "cpsat, whose best schedule came from anneal" in str(heuristic)
    assert "Solver       cpsat" in str(plan)


def test_a_figure_never_reads_the_same_as_one_that_it_is_above():
    assert format_above(5 * 2**20 + 2048, 5 * 2**20) == "5.0 MiB plus 2.0 KiB"
    assert format_above(6 * 2**20, 5 * 2**20) == "6.0 MiB"
    words = r"budget of 4\.0 MiB.*needs 4\.0 MiB plus 4 B"
    with pytest.raises(checkmate_py.BudgetError, match=words), within(4 * 2**20):
        torch.zeros(2**20 + 1)


class Regression(nn.Sequential):
    def forward(self, x):
        return nn.functional.mse_loss(super().forward(x), x)


def test_a_scalar_result_is_not_taken_for_logits():
    net = Regression(nn.Linear(32, 32))
    with pytest.raises(checkmate_py.BudgetError) as found:
        solve(net, "1KiB", rows(4096), exact=True)
    assert "logits" not in str(found.value) + str(solve(net, "1GiB", rows(4096)).plan)


def test_the_legend_lies_outside_the_plot():
    figure = solve(mlp(8), "60%", rows()).plan.plot()
    figure.draw_without_rendering()
    axes = figure.axes[0]
    assert not axes.get_legend().get_window_extent().overlaps(axes.get_window_extent())
