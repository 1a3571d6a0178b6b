import pytest

from checkmate_py import solvers
from checkmate_py.solvers import Operator, Problem, simulate
from checkmate_py.solvers.bounds import least_peak
from checkmate_py.solvers.eviction import evicting


def chain(layers, parts=4):
    """Each layer is some operators, and its backward reads its input."""
    count = layers * parts
    forward = [Operator(f"f{i}", 1, (i - 1,) if i else (), (i,)) for i in range(count)]
    backward = [
        Operator(f"b{i}", 1, (count - 1 + i, count - 1 - (i + 1) * parts), (count + i,), 0, False)
        for i in range(layers - 1)
    ]
    sizes = (10,) * (count + layers - 1)
    return Problem((*forward, *backward), sizes, backward_start=count, rerun_start=count)


@pytest.mark.parametrize("buffers", [7, 9, 14])
def test_a_chain_fits_in_less_than_one_level_of_checkpoints_needs(buffers):
    problem = chain(64)
    found = simulate(problem, evicting(problem, 10 * buffers, lambda: True))
    assert found.peak <= 10 * buffers and found.cost < 8 * problem.base_cost


def test_it_gives_up_when_the_time_is_out():
    assert evicting(chain(8), least_peak(chain(8)), lambda: False) is None


def test_the_annealer_starts_from_it_where_its_own_descent_stalls():
    assert solvers.solve(chain(64), 70, "anneal", time_limit=2).peak <= 70
