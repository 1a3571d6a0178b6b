from itertools import pairwise

import pytest
import torch
from torch import nn

import checkmate_py
from checkmate_py.api import tradeoff
from checkmate_py.planning import job
from checkmate_py.runtime import graphs
from tests import support

QUICK = {"solver": "anneal", "costs": "estimate", "time_limit": 20}


@pytest.fixture(scope="module")
def plans():
    return checkmate_py.frontier(support.mlp(), support.rows(), points=5, **QUICK)


def assert_is_a_frontier(plans):
    assert all(a.peak_bytes < b.peak_bytes and a.overhead > b.overhead for a, b in pairwise(plans))
    assert plans[-1].overhead == 0 and not support.recomputed(plans[-1])


def test_more_memory_never_costs_more_time(plans):
    assert len(plans) == 5
    assert_is_a_frontier(plans)
    assert not any("hint" in plan.solver for plan in plans)


def test_it_starts_at_the_floor(plans):
    assert (
        plans[0].peak_bytes <= support.solve(support.mlp(), "min", support.rows()).plan.peak_bytes
    )


def test_each_point_runs_within_its_peak_with_eagers_results(plans):
    for plan in plans:
        planned = support.assert_like_eager(
            support.mlp(), (support.rows(),), budget=plan.peak_bytes, plan=plan
        )
        assert support.step_peak(planned, support.rows()) <= plan.peak_bytes


def test_it_captures_once_and_starts_each_search_from_a_neighbour(monkeypatch):
    model, calls, hints = support.mlp(), [], []
    capture, search = graphs.capture, job.search
    monkeypatch.setattr(graphs, "capture", lambda *args: calls.append(1) or capture(*args))
    monkeypatch.setattr(job, "search", lambda *args: hints.append(args[3]) or search(*args))
    state = torch.get_rng_state()
    checkmate_py.frontier(model, support.rows(), points=4, **QUICK)
    assert len(calls) == 1 and len(hints) >= 3 and all(hints[1:])
    assert torch.equal(state, torch.get_rng_state())
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("solver", ["cpsat", "chen_greedy", "chen_sqrt"])
def test_other_solvers_give_a_frontier_too(solver):
    options = QUICK | {"solver": solver, "time_limit": 4}
    assert_is_a_frontier(checkmate_py.frontier(support.mlp(4), support.rows(), 3, **options))


def test_a_step_with_nothing_to_save_has_one_point():
    (plan,) = checkmate_py.frontier(nn.Linear(32, 32), support.rows(), **QUICK)
    assert plan.overhead == 0


def test_the_searches_share_the_time_limit(monkeypatch):
    clock, search = [0.0], job.search

    def slow(priced, budget, options, *hint):
        clock[0] += options.time_limit
        return search(priced, budget, options, *hint)

    monkeypatch.setattr(tradeoff, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(job, "search", slow)
    checkmate_py.frontier(support.mlp(3), support.rows(), points=7, **QUICK)
    assert 0 < clock[0] <= QUICK["time_limit"]


def test_it_prints_and_plots(plans, tmp_path):
    header, *rows, _ = str(plans).splitlines()
    assert "Lower bound" in header and len(rows) == len(plans)
    found, bound, _ = plans.plot(tmp_path / "frontier.svg").axes[0].lines
    assert all(bound.get_ydata() <= found.get_ydata()) and (tmp_path / "frontier.svg").exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"points": 1}, "points"),
        ({"points": 2.5}, "points"),
        ({"solver": "marks"}, "one plan"),
        ({"time_limit": 0}, "time_limit"),
        ({"example_inputs": None}, "example_inputs"),
    ],
)
def test_bad_input_is_named(options, named):
    with pytest.raises(checkmate_py.CheckmateError, match=named):
        checkmate_py.frontier(support.mlp(), **{"example_inputs": support.rows()} | options)
