"""What `solve` promises for every solver."""

import random
from concurrent.futures import ThreadPoolExecutor

import networkx
import numpy as np
import pytest

from checkmate_py import BudgetError
from checkmate_py.errors import InputError
from checkmate_py.solvers import SOLVERS, Problem, simulate, solve
from tests.solvers.graphs import training_problem, with_markers

PROBLEM = training_problem(8)
PEAK = simulate(PROBLEM, PROBLEM.plain_schedule).peak
each_solver = pytest.mark.parametrize("solver", SOLVERS)


@each_solver
def test_a_budget_that_fits_needs_no_search(solver):
    result = solve(PROBLEM, PEAK, solver)
    assert result.schedule == PROBLEM.plain_schedule
    assert (result.solver, result.status, result.gap) == ("none", "optimal", 0)


@each_solver
def test_one_seed_gives_one_plan_on_any_thread(solver):
    states = random.getstate(), np.random.get_state()[1].tobytes()
    result = solve(PROBLEM, "65%", solver, seed=3)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(solve, PROBLEM, 0.65, solver, seed=3).result() == result
    assert (random.getstate(), np.random.get_state()[1].tobytes()) == states
    assert solver in result.solver.split("+")
    assert result.peak <= 0.65 * PEAK
    assert PROBLEM.base_cost <= result.lower_bound <= result.cost


@each_solver
def test_the_smallest_peak_found_is_a_budget_that_works(solver):
    problem = training_problem(2)
    with pytest.raises(BudgetError, match=r"proved impossible.*smallest peak found") as caught:
        solve(problem, "1%", solver)
    smallest = caught.value.smallest_found
    assert caught.value.proved_impossible
    assert solve(problem, "min", solver).peak == smallest
    assert solve(problem, smallest, solver).peak <= smallest


def test_a_heuristic_that_fails_claims_no_proof():
    with pytest.raises(BudgetError, match="not reached by chen_sqrt") as caught:
        solve(PROBLEM, solve(PROBLEM, "min", "anneal").peak, "chen_sqrt")
    assert not caught.value.proved_impossible


@pytest.mark.parametrize("solver", ["lp_rounding", "chen_sqrt", "chen_greedy"])
def test_published_methods_get_no_help(solver):
    best = solve(PROBLEM, "65%")
    result = solve(PROBLEM, "65%", solver, hint=best.schedule)
    assert result.solver == solver
    assert result == solve(PROBLEM, "65%", solver)
    assert result.cost >= best.cost


def test_a_hint_helps_whether_it_fits_or_not():
    loose, tight = solve(PROBLEM, "70%"), solve(PROBLEM, "45%")
    assert solve(PROBLEM, "45%", "anneal", hint=tight.schedule).cost <= tight.cost
    assert solve(PROBLEM, "45%", hint=loose.schedule).peak <= 0.45 * PEAK
    with pytest.raises(InputError, match="leaves out"):
        solve(PROBLEM, "45%", hint=(0, 1))


def test_a_deep_network_gets_a_small_gap():
    lines = []
    result = solve(training_problem(30), "50%", progress=lines.append, time_limit=120)
    assert result.gap < 0.01
    assert lines and all("\n" not in line for line in lines)


def test_an_empty_problem():
    assert solve(Problem((), ()), "min").schedule == ()


@pytest.mark.parametrize("solver", ["cpsat", "cbc", "anneal"])
def test_reordering_saves_reruns_and_proves_nothing(solver):
    graph = networkx.DiGraph([("a", "sum a"), ("b", "sum b"), ("sum a", "end"), ("sum b", "end")])
    graph.graph["order"] = ["a", "b", "sum a", "sum b", "end"]
    for name, node in graph.nodes.items():
        node.update(cost=2, size=10 if name in ("a", "b") else 1)
    assert solve(graph, 12, solver).cost > 10
    result = solve(graph, 12, solver, reorder=True)
    assert sorted(result.schedule) == sorted(graph)
    assert result.cost == result.lower_bound == 10
    assert solve(PROBLEM, "40%", solver, reorder=True).lower_bound == PROBLEM.base_cost


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "gurobi"}, "unknown solver 'gurobi'.*cpsat"),
        ({"budget": 0}, "above zero"),
        ({"budget": float("nan")}, "finite"),
        ({"budget": "6 GiBs"}, "unknown unit"),
        ({"time_limit": 0}, "time_limit"),
        ({"time_limit": float("nan")}, "time_limit"),
        ({"seed": 1.5}, "seed"),
        ({"hint": ["a"]}, "hint"),
        ({"problem": [1]}, "cannot schedule a list"),
        ({"problem": networkx.path_graph(2)}, "undirected"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        solve(**{"problem": PROBLEM, "budget": "50%"} | options)


@pytest.mark.parametrize("solver", ["anneal", "chen_sqrt", "chen_greedy"])
def test_markers_in_forward_cost_a_plan_little(solver):
    problem = training_problem(12)
    plain, marked = (solve(each, "50%", solver) for each in (problem, with_markers(problem)))
    assert marked.cost <= 1.01 * plain.cost


def test_a_hint_may_not_rerun_before_rerun_start():
    problem = with_markers(training_problem(2))
    with pytest.raises(InputError, match="before rerun_start"):
        solve(problem, "90%", "anneal", hint=(0, *problem.plain_schedule))
