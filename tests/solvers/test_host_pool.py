"""The third choice: a buffer waits in a second pool."""

import random
from dataclasses import replace

import pytest

from checkmate_py import BudgetError, InputError
from checkmate_py.solvers import HostPool, Operator, Problem, simulate, solve
from checkmate_py.solvers.bounds import least_peak
from checkmate_py.solvers.milp.cbc import CBC
from checkmate_py.solvers.milp.cpsat import CPSAT
from checkmate_py.solvers.milp.integer import solve_program
from checkmate_py.solvers.milp.offload import OffloadProgram
from checkmate_py.solvers.problem import FETCH, STORE, WAIT
from checkmate_py.solvers.search import Search
from tests.marks import slow_except
from tests.solvers.exhaustive_host import optimum
from tests.solvers.graphs import training_problem, with_markers


def small_problem(seed):
    """Four operators of forward and three of backward, which read forward's buffers."""
    rng = random.Random(seed)
    operators, sizes = [], []
    for index in range(7):
        if index < 4:
            inputs = {len(sizes) - 1} if sizes and rng.random() < 0.8 else set()
        else:
            inputs = {6 - index} if rng.random() < 0.8 else {rng.randrange(3), rng.randrange(3)}
        outputs = tuple(range(len(sizes), len(sizes) + (index < 3) + (rng.random() < 0.1)))
        sizes += [rng.randint(1, 9) for _ in outputs]
        operators.append(
            Operator(
                f"op{index}", rng.randint(0, 9), tuple(sorted(inputs)), outputs,
                workspace=rng.choice((0, 4, 9) if 2 < index < 6 else (0, 0, 3)),
                rerunnable=index < 3 and rng.random() < 0.8,
                overwrites=tuple(b for b in sorted(inputs) if rng.random() < 0.25),
            )
        )  # fmt: skip
    costs = tuple(rng.randint(0, 12) if rng.random() < 0.9 else None for _ in sizes)
    host = HostPool(rng.choice((6, 12, 99)), costs)
    start = rng.choice((0, 0, 4))
    return Problem(tuple(operators), tuple(sizes), frozenset(), 4, rerun_start=start, host=host)


def with_host(problem, capacity=2**30, bytes_per_unit=2):
    costs = tuple(size // bytes_per_unit + 20 for size in problem.sizes)
    return replace(problem, host=HostPool(capacity, costs))


@pytest.fixture(scope="module")
def cases():
    found = []
    for problem in map(small_problem, range(16)):
        plain = simulate(problem, problem.plain_schedule).peak
        for budget in range(plain - 1, max(least_peak(problem) - 2, 0), -3):
            found.append((problem, budget, optimum(problem, budget)))
    bare = [optimum(replace(p, host=replace(p.host, capacity=0)), b) for p, b, _ in found]
    gains = [old is None or new < old for (_, _, new), old in zip(found, bare, strict=True) if new]
    assert 15 < sum(gains) < len(gains) < len(found)
    return found


@pytest.mark.parametrize("backend", [CPSAT, CBC], ids=lambda backend: backend.name)
def test_the_exact_program_alone_finds_the_optimum(backend, cases):
    for problem, budget, best in cases[:: 1 if backend is CPSAT else 4]:
        search = Search(problem, budget)
        solve_program(search, backend, OffloadProgram(problem, budget), effort=10)
        assert search.fits == (best is not None) != search.impossible
        assert best is None or search.best.cost == search.lower_bound == best


def test_any_cuts_give_a_bound(cases):
    for number, (problem, budget, best) in enumerate(cases):
        cuts = [i for i in problem.plain_schedule if (37 * number + 1) >> i & 1]
        search = Search(problem, budget)
        solve_program(search, CPSAT, OffloadProgram(problem, budget, cuts), effort=10)
        assert best is None or (search.lower_bound <= best and not search.impossible)


@pytest.mark.parametrize("solver", slow_except(["cpsat", "anneal"], "cpsat"))
def test_plans_fit_both_pools_and_cpsat_matches_the_exhaustive_search(solver, cases):
    for problem, budget, best in cases:
        try:
            result = solve(problem, budget, solver)
        except BudgetError as error:
            assert best is None or (solver == "anneal" and not error.proved_impossible)
            continue
        found = simulate(problem, result.schedule)
        assert found.peak == result.peak <= budget and found.cost == result.cost
        assert found.host_peak == result.host_peak <= problem.host.capacity
        assert best is None or result.lower_bound <= best
        if solver == "cpsat":
            assert result.status == "optimal" and (best is None or result.cost <= best)


CHAIN = Problem(
    (
        Operator("a", 1, (), (0,), rerunnable=False),
        Operator("b", 1, (), (1,), rerunnable=False),
        Operator("long", 7, (), ()),
        Operator("turn", 0, (), (), workspace=8),
        Operator("b'", 3, (1,), ()),
        Operator("a'", 1, (0,), ()),
    ),
    (4, 4), backward_start=4, host=HostPool(8, (5, 5)),
)  # fmt: skip
(SA, FA, WA), (SB, FB, WB) = ([CHAIN.index_of(k, b) for k in (STORE, FETCH, WAIT)] for b in (0, 1))


def test_copies_queue_on_the_link_and_only_what_compute_does_not_hide_costs():
    found = simulate(CHAIN, (0, SA, 1, SB, 2, WA, WB, 3, FB, FA, WB, 4, WA, 5))
    assert found.stalls == ((6, 2), (10, 5), (12, 2))
    assert (found.cost, found.peak, found.host_peak) == (CHAIN.base_cost + 9, 8, 8)
    assert found.memory[5:10] == (8, 4, 8, 4, 8)


@pytest.mark.parametrize(
    "schedule",
    [
        (0, SA, 1, 2, 3, WA, 4, 5),
        (0, 1, 2, 3, FA, WA, 4, 5),
        (0, SA, WA, 1, FA, WA, 2, 3, 4, 5),
        (0, SA, WA, 1, 2, 3, FA, 4, 5, WA),
        (0, SA, WA, SA, WA, 1, 2, 3, 4, 5),
        (SA, WA, 0, 1, 2, 3, 4, 5),
        (0, WA, 1, 2, 3, 4, 5),
        (0, SA, WA, 1, 2, 3, 4, 5, FA),
        (0, 1, 2, 3, 4, 5, WB + 1),
    ],
)
def test_the_simulator_refuses_copies_out_of_place(schedule):
    with pytest.raises(InputError):
        simulate(CHAIN, schedule)


def test_a_pool_is_checked_and_only_some_solvers_take_one():
    for change in {"host": HostPool(8, (5,))}, {"host": HostPool(-1, (5, 5))}, {"reorder": True}:
        with pytest.raises(InputError, match="host pool"):
            replace(CHAIN, **change)
    with pytest.raises(InputError, match="cannot use a host pool"):
        solve(CHAIN, 8, "chen_sqrt")


@pytest.mark.parametrize("live", slow_except([False, True], False))
def test_a_pool_never_costs_time_and_reaches_lower_peaks(live):
    bare = with_markers(training_problem(8), 1) if live else training_problem(8)
    for share, capacity in (0.6, 2**30), (0.4, 30_000):
        without, result = (solve(p, share, "anneal") for p in (bare, with_host(bare, capacity)))
        assert result.cost < without.cost and 0 < result.host_peak <= capacity
    lowest = [solve(each, "min", "anneal").peak for each in (bare, with_host(bare))]
    assert lowest[1] <= lowest[0]


def test_a_slow_link_is_left_alone_and_a_fast_one_is_hidden():
    bare = training_problem(8)
    slow = replace(bare, host=HostPool(2**30, (10**6,) * len(bare.sizes)))
    assert solve(slow, 0.6, "anneal").host_peak == 0
    assert solve(with_host(bare, bytes_per_unit=64), 0.6).cost == bare.base_cost


def test_on_a_larger_graph_the_bound_is_near_and_no_plan_beats_it():
    problem = with_host(training_problem(6), capacity=20_000)
    results = [solve(problem, 0.5, solver) for solver in ("cpsat", "anneal")]
    assert problem.base_cost < results[0].lower_bound <= min(each.cost for each in results)
    assert results[0].gap < 0.02
