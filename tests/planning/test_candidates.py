"""The list of candidates, the walk down it, and `plan` as a pure function."""

import logging
import warnings
from dataclasses import FrozenInstanceError, replace

import pytest

import checkmate_py
from checkmate_py import BudgetError, InputError, StoredPlanWarning, solvers
from checkmate_py.api.steps import prepare
from checkmate_py.budget import Budget, parse_budget
from checkmate_py.notices import Notice
from checkmate_py.planning import automatic, plans
from checkmate_py.planning.candidates import CANDIDATES, Candidate, walk
from checkmate_py.planning.job import Job
from checkmate_py.planning.plans import plan
from checkmate_py.planning.request import Request
from checkmate_py.planning.solution import Miss, Solution
from tests import support
from tests.tiles.helpers import LOGITS_BYTES, Language, tokens

pytestmark = pytest.mark.usefixtures("brief_annealing")

QUICK = {"solver": "anneal", "costs": "estimate", "time_limit": 1}
GIVEN, CACHE, IN_HAND = "the given plan", "the cache, before anything is timed", "no search"


def asking(budget, **fields):
    return Request(parse_budget(budget), **QUICK | fields)


@pytest.fixture(scope="module")
def step():
    return prepare(support.mlp(4), (support.rows(),), {})


@pytest.fixture(scope="module")
def wide_step():
    return prepare(Language(), (tokens(),), {})


@pytest.fixture(scope="module")
def fit(step):
    return plan(*step, asking("200%"))


@pytest.fixture
def tried(caplog):
    """Gives the names of the candidates that have been tried since it was last asked."""
    caplog.set_level(logging.DEBUG, "checkmate_py")
    names = {each.name for each in CANDIDATES}

    def since():
        found = [each.args[0] for each in caplog.records if each.args and each.args[0] in names]
        caplog.clear()
        return found

    return since


def giving(outcome, **flags):
    def attempt(job, best):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return Candidate("made up", lambda job, best: True, attempt, **flags)


NEVER = giving(AssertionError("the walk went on"))


def costing(fit, cost):
    return replace(fit, result=replace(fit.result, cost=cost))


def test_the_first_fit_ends_the_walk(step, fit):
    skipped = NEVER._replace(applies=lambda job, best: False)
    found = walk(Job(*step, asking("1GiB")), [skipped, giving(Miss("no", 9)), giving(fit), NEVER])
    assert found.result == fit.result and found.searches == 0


def test_the_nearest_miss_is_the_answer(step):
    misses = Miss("unknown"), Miss("far", 9), Miss("near", 5), Miss("as near", 5), Miss("unknown")
    assert walk(Job(*step, asking("1GiB")), list(map(giving, misses))) == Miss("near", 5)


def test_a_kernel_that_does_not_fit_the_device_is_a_miss(step, fit):
    job, too_large = Job(*step, asking("1GiB")), giving(BudgetError("too large", 7))
    assert walk(job, [too_large]) == Miss("too large", 7)
    assert isinstance(walk(job, [too_large, giving(fit)]), Solution)


def test_a_binding_miss_ends_the_walk_only_if_it_is_over_the_budget(step, fit):
    job = Job(*step, asking("1GiB"))
    assert walk(job, [giving(Miss("over", 9), is_binding=True), NEVER]) == Miss("over", 9)
    notice = Notice(StoredPlanWarning, "topic", "it is replaced")
    passed_over = giving(Miss("stale", notices=(notice,)), is_binding=True)
    assert walk(job, [passed_over, giving(fit)]).notices == (notice,)


@pytest.mark.parametrize(("exact", "cost"), [(None, 20), (False, 10)])
def test_candidates_compete_only_if_results_need_not_be_exact(step, fit, exact, cost):
    first, second, third = (giving(costing(fit, each), competes=True) for each in (20, 10, 15))
    found = walk(Job(*step, asking("1GiB", exact=exact)), [first, NEVER, second, third])
    assert found.result.cost == cost


def test_a_step_that_fits_takes_no_search(step, tried, monkeypatch):
    monkeypatch.delattr(solvers, "solve")
    assert plan(*step, asking("200%")).result.solver == "none" and tried() == [IN_HAND]


def test_a_schedule_is_searched_for_once_and_then_known(step, tried):
    first = plan(*step, request := asking("70%"))
    assert tried() == [IN_HAND, "exact"] and first.searches == 1
    again = plan(*step, request.after(step[0], first))
    assert tried() == [IN_HAND] and (again.result, again.searches) == (first.result, 0)


def test_stored_plans_come_first(step, tried, tmp_path):
    first = plan(*step, request := asking("70%", cache_dir=tmp_path))
    assert tried() == [CACHE, IN_HAND, "exact"]
    assert plan(*step, request).result == first.result and tried() == [CACHE]
    given = replace(request, given=first.stored())
    assert plan(*step, given).result == first.result and tried() == [GIVEN]


def test_a_given_plan_is_never_swapped_in_silence(step, wide_step, fit, tried):
    miss = plan(*step, asking("70%", given=fit.stored()))
    assert "is not met by the given plan" in miss.reason and tried() == [GIVEN]
    with pytest.raises(InputError, match="for another graph"):
        plan(*wide_step, asking("200%", given=fit.stored()))


def test_tiles_come_last_and_a_step_out_of_reach_is_not_searched_whole(wide_step, tried):
    found = plan(*wide_step, request := asking(LOGITS_BYTES))
    assert found.prepared.tiling and tried() == [IN_HAND, "tiled"]
    anew = replace(request.after(wide_step[0], found), budget=Budget(found.peak_bytes - 1))
    plan(*wide_step, anew)
    assert tried()[:2] == [IN_HAND, "the last plan's tiles"]
    miss = plan(*wide_step, replace(request, exact=True))
    assert miss.is_proved and miss.peak_bytes > LOGITS_BYTES and tried() == [IN_HAND, "exact"]


def test_the_lowest_peak_has_tiles_only_if_asked(wide_step, tried):
    exact = plan(*wide_step, asking("min"))
    assert exact.prepared.is_exact and tried() == [IN_HAND, "exact, for the lowest peak"]
    assert plan(*wide_step, asking("min", exact=False)).peak_bytes < exact.peak_bytes / 4
    assert tried() == [IN_HAND, "tiled"]


def test_planning_changes_no_argument_and_gives_warnings_as_values(step, tmp_path):
    request = asking("70%", cache_dir=tmp_path)
    first = plan(*step, request)
    next(tmp_path.iterdir()).write_text("damaged")
    with warnings.catch_warnings(action="error"):
        again = plan(*step, request)
    assert [each.kind for each in again.notices] == [StoredPlanWarning]
    assert again.result == first.result and request == asking("70%", cache_dir=tmp_path)
    later = request.after(step[0], first)
    assert (later.budget, later.wanted) == (request.budget, Budget(first.budget_bytes))
    for frozen, name in (request, "budget"), (step[0], "offload"), (first, "budget_bytes"):
        with pytest.raises(FrozenInstanceError):
            setattr(frozen, name, None)


def live_step():
    with checkmate_py.within("1GiB", **QUICK):
        loss = support.mlp(2)(support.rows()).sum()
    loss.backward()


@pytest.mark.parametrize(
    "ask",
    [
        lambda: support.solve(support.mlp(2), "1GiB", support.rows()),
        lambda: support.solve(support.mlp(2), "auto", support.rows()),
        live_step,
        lambda: checkmate_py.frontier(support.mlp(2), support.rows(), 2, **QUICK),
        lambda: checkmate_py.max_batch_size(support.mlp(2), support.rows, "64KiB", **QUICK),
    ],
    ids=["solve", "auto", "within", "frontier", "max_batch_size"],
)
def test_no_entry_point_has_a_plan_but_from_the_list(ask, monkeypatch):
    for home in plans, automatic:
        monkeypatch.setattr(home, "walk", lambda job: Miss("the list is empty", 2**40))
    with pytest.raises(BudgetError, match=r"the list is empty|no batch fits"):
        ask()
