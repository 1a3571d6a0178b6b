from dataclasses import replace

import pytest

from checkmate_py.errors import InputError
from checkmate_py.solvers import Operator, Problem, simulate
from checkmate_py.solvers.bounds import least_peak
from checkmate_py.solvers.reruns import complete
from tests.solvers.exhaustive import price
from tests.solvers.graphs import training_problem

PROBLEM = Problem(
    (
        Operator("make", 1, (), (0,), workspace=5),
        Operator("edit", 2, (0,), (1,), overwrites=(0,)),
        Operator("read both", 4, (0, 1), (2,), rerunnable=False),
    ),
    sizes=(10, 10, 1),
    results=frozenset({2}),
)


def test_an_input_is_overwritten_only_by_its_last_reader():
    assert simulate(PROBLEM, (0, 1, 2)).memory == (15, 20, 21)
    rerun = simulate(PROBLEM, (0, 1, 0, 2))
    assert (rerun.memory, rerun.cost) == ((15, 10, 25, 21), 8)
    assert rerun.frees == ((), (0,), (), (0, 1))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ((0, 1), "leaves out"),
        ((1, 0, 2), "ahead of its turn"),
        ((0, 1, 2, 2), "only once"),
        ((0, 1, 2, 3), "does not exist"),
    ],
)
def test_an_invalid_schedule_is_refused(schedule, message):
    with pytest.raises(InputError, match=message):
        simulate(PROBLEM, schedule)


@pytest.mark.parametrize(
    ("operator", "sizes", "message"),
    [
        (Operator("a", -1, (), (0,)), (1,), "negative cost"),
        (Operator("a", 1, (), (0,)), (-1,), "negative size"),
        (Operator("a", 1, (1,), (0,)), (1, 1), "no earlier operator"),
        (Operator("a", 1, (), (0,), overwrites=(0,)), (1,), "does not read"),
    ],
)
def test_an_invalid_problem_is_refused(operator, sizes, message):
    with pytest.raises(InputError, match=message):
        Problem((operator,), sizes)


def test_nothing_is_rerun_before_rerun_start():
    assert simulate(replace(PROBLEM, rerun_start=2), (0, 1, 0, 2)).cost == 8
    with pytest.raises(InputError, match="before rerun_start"):
        simulate(replace(PROBLEM, rerun_start=3), (0, 1, 0, 2))
    for options in ({"rerun_start": 4}, {"rerun_start": -1}, {"rerun_start": 1, "reorder": True}):
        with pytest.raises(InputError, match="rerun_start"):
            replace(PROBLEM, **options)


def test_the_least_peak_counts_what_is_read_before_rerun_start():
    first, second = Operator("first", 1, (), (0,)), Operator("second", 1, (), (1,))
    problem = Problem((first, second, Operator("marker", 0, (0,), (), 0, False)), (10, 7))
    assert [least_peak(replace(problem, rerun_start=start)) for start in (2, 3)] == [10, 17]


def test_completing_reruns_each_dropped_operator_once():
    problem = training_problem(4)
    assert complete(problem, range(len(problem.sizes))) == problem.plain_schedule
    schedule = complete(problem, ())
    assert max(map(schedule.count, schedule)) == 2
    simulation = simulate(problem, schedule)
    assert (simulation.peak, simulation.cost) == price(problem, schedule)
