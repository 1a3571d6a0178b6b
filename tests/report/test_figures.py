import sys

import numpy as np
import pytest

import checkmate_py
from checkmate_py.planning.history import History
from checkmate_py.report import figures
from tests import support


@pytest.fixture(scope="module")
def plan():
    return support.solve(support.mlp(), "60%", support.rows()).plan


def test_the_curves_reach_the_two_peaks(plan, tmp_path):
    memory = plan.plot(tmp_path / "plan.png").axes[0]
    tops = {patch.get_data().values.max() * 1024 for patch in memory.patches}
    assert tops == {plan.peak_bytes, plan.baseline_peak_bytes}
    assert memory.lines[0].get_ydata()[0] * 1024 == plan.budget_bytes
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_matrices_obey_checkmates_constraints(plan):
    (first, again), keep = figures.matrices(History(plan.solution))
    runs, kept = first + again > 0, keep.sum(axis=0) > 0
    assert np.array_equal(first, np.eye(len(first)))
    assert again.sum() == len(support.recomputed(plan)) and not np.triu(again).any()
    assert (kept[1:] <= (kept | runs)[:-1]).all()
    problem = plan.solution.prepared.table.problem(plan.solution.prices)
    for stage, index in np.argwhere(runs):
        makers = [problem.producers[each] for each in problem.operators[index].inputs]
        assert (kept | runs)[stage, makers].all()


def test_a_long_step_shares_cells(plan, monkeypatch):
    monkeypatch.setattr(figures, "_MOST_CELLS", 7)
    assert [each.shape for each in figures.matrices(History(plan.solution))] == [(2, 7, 7)] * 2


@pytest.mark.parametrize("name", ["missing/plan.png", "plan.doc"])
def test_a_bad_path_is_named(plan, tmp_path, name):
    with pytest.raises(checkmate_py.CheckmateError, match="cannot write the plot"):
        plan.plot(tmp_path / name)


def test_without_matplotlib_the_remedy_is_named(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(checkmate_py.CheckmateError, match="pip install matplotlib"):
        plan.plot()
