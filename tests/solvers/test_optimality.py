"""Every solver against an exhaustive search, on small random graphs."""

from dataclasses import replace

import pytest

from checkmate_py import BudgetError
from checkmate_py.solvers import SOLVERS, simulate, solve
from checkmate_py.solvers.bounds import least_peak
from checkmate_py.solvers.milp.cbc import CBC
from checkmate_py.solvers.milp.cpsat import CPSAT
from checkmate_py.solvers.milp.integer import solve_integer, solve_program
from checkmate_py.solvers.milp.program import Program
from checkmate_py.solvers.search import Search
from tests.marks import slow_except
from tests.solvers.exhaustive import frontier, price
from tests.solvers.graphs import live_problem, random_problem

EXTREME = {"size_unit": 2**47, "cost_spread": 10**12}
BACKENDS = pytest.mark.parametrize("backend", [CPSAT, CBC], ids=lambda backend: backend.name)


def cases(problems):
    """Each budget at which the optimum changes, and the one just under it. None is impossible."""
    for problem in problems:
        points = frontier(problem)
        optima = [None] + [cost for _, cost in points]
        plain_peak = simulate(problem, problem.plain_schedule).peak
        for (peak, cost), below in zip(points, optima, strict=False):
            for budget, optimum in ((peak, cost), (peak - 1, below)):
                if 0 < budget < plain_peak:
                    yield problem, budget, optimum


def with_late_reruns(seed):
    if seed % 2:
        return live_problem(seed)
    return replace(random_problem(seed, 8), rerun_start=2 + seed // 2 % 7)


@pytest.fixture(scope="module")
def ordinary():
    found = list(cases(random_problem(seed, 7 + seed % 2) for seed in range(30)))
    assert sum(optimum is not None for _, _, optimum in found) > 30
    assert any(optimum is None and budget >= least_peak(p) for p, budget, optimum in found)
    late = list(cases(map(with_late_reruns, range(24))))
    assert sum(optimum is not None for _, _, optimum in late) > 20
    return found + late


@pytest.fixture(scope="module")
def extreme():
    seeds = [35, 38, 45, 56, 73, 80, 104, 133, 151, 192]
    return list(cases(random_problem(seed, 7 + seed % 2, **EXTREME) for seed in seeds))


@pytest.mark.slow_but_first
@pytest.mark.parametrize("solver", slow_except(SOLVERS, "cpsat", "chen_sqrt", "chen_greedy"))
def test_plans_fit_and_bounds_hold(solver, ordinary, extreme):
    for problem, budget, optimum in ordinary + extreme:
        try:
            result = solve(problem, budget, solver)
        except BudgetError as error:
            assert error.smallest_found > budget
            assert optimum is None or not error.proved_impossible
            if solver in ("cpsat", "cbc"):
                assert optimum is None and error.proved_impossible
            continue
        assert price(problem, result.schedule) == (result.peak, result.cost)
        assert result.peak <= budget
        assert optimum is None or result.lower_bound <= optimum
        if solver in ("cpsat", "cbc") and problem.base_cost < 10**6:
            assert result.status == "optimal"
            assert optimum is None or result.cost <= optimum


@pytest.mark.slow_but_first
@BACKENDS
@pytest.mark.parametrize("merged", [False, True], ids=["exact", "refined"])
def test_the_program_alone_finds_the_optimum(backend, merged, ordinary):
    for problem, budget, optimum in ordinary:
        search = Search(problem, budget)
        if merged:
            solve_integer(search, backend)
        else:
            solve_program(search, backend, Program(problem, budget), effort=10)
        assert search.fits == (optimum is not None) != search.impossible
        assert optimum is None or search.best.cost == search.lower_bound == optimum


@BACKENDS
def test_extreme_numbers_lose_only_the_last_digits_of_the_proof(backend, extreme):
    for problem, budget, optimum in extreme:
        search = Search(problem, budget)
        solve_program(search, backend, Program(problem, budget), effort=10)
        assert search.fits == (optimum is not None) != search.impossible
        assert optimum is None or (search.lower_bound <= optimum and search.gap < 1e-6)


def test_any_cuts_give_a_bound(ordinary):
    for number, (problem, budget, optimum) in enumerate(ordinary):
        cuts = [i for i in problem.plain_schedule if (37 * number + 1) >> i & 1] or [3]
        search = Search(problem, budget)
        solve_program(search, CPSAT, Program(problem, budget, cuts), effort=10)
        assert optimum is None or (search.lower_bound <= optimum and not search.impossible)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("solver", SOLVERS)
def test_min_is_the_cheapest_plan_at_the_lowest_peak(solver):
    for problem in [*map(random_problem, range(15)), *map(with_late_reruns, range(8))]:
        result = solve(problem, "min", solver)
        points = frontier(problem)
        assert least_peak(problem) <= min(result.peak, points[0][0])
        assert all(result.lower_bound <= cost for peak, cost in points if peak <= result.peak)
        if solver in ("cpsat", "cbc"):
            assert (result.peak, result.cost) <= points[0]
