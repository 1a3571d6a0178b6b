import pytest
import torch
from torch import nn

import checkmate_py
from checkmate_py.api import batch
from checkmate_py.costs import measure
from tests import support

BUDGET = 300_000
QUICK = {"solver": "anneal", "costs": "estimate", "time_limit": 5}


def make_inputs(count):
    return torch.randn(count, 16, 32)


def largest(*args, module=None, make=make_inputs, **options):
    return checkmate_py.max_batch_size(module or support.mlp(), make, *args, **QUICK | options)


@pytest.fixture(scope="module")
def found():
    return largest(BUDGET)


@pytest.mark.slow
def test_a_real_step_fits_and_one_more_sample_does_not(found):
    planned = checkmate_py.solve(support.mlp(), BUDGET, plan=found.plan)
    assert support.step_peak(planned, make_inputs(found.batch_size)) <= BUDGET
    with pytest.raises(checkmate_py.BudgetError):
        support.solve(support.mlp(), BUDGET, make_inputs(found.batch_size + 1), exact=True)


@pytest.mark.slow
def test_the_baseline_is_eagers_largest(found):
    eager = found.baseline_batch_size
    fits, over = (support.step_peak(support.mlp(), make_inputs(n)) for n in (eager, eager + 1))
    output_gradient = make_inputs(eager + 1).nbytes  # the budget counts it, and step_peak does not
    assert fits <= BUDGET < over + output_gradient
    assert found.batch_size >= 2 * eager
    assert f"{found.batch_size}, " in str(found).splitlines()[0]


@pytest.mark.slow
@pytest.mark.slow
def test_a_limit_on_the_overhead_holds(found):
    limited = largest(BUDGET, 0.15)
    assert limited.plan.overhead <= 0.15
    assert found.baseline_batch_size < limited.batch_size < found.batch_size
    assert largest(BUDGET, 0).batch_size == found.baseline_batch_size


def test_nothing_over_the_budget_runs_and_nothing_changes(monkeypatch):
    seen, original = [], measure.measure
    monkeypatch.setattr(measure, "measure", lambda kernel: seen.append(kernel) or original(kernel))
    model = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32))
    state = torch.get_rng_state()
    largest(BUDGET, module=model)
    assert max(sum(layout.nbytes for layout in each.layouts) for each in seen) <= BUDGET
    assert torch.equal(state, torch.get_rng_state())
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.slow
def test_keywords_on_the_meta_device_with_the_default_solver():
    def make(count):
        return {"input": torch.empty(count, 2**16, 32, device="meta")}

    found = largest("1GiB", module=support.mlp(3).to("meta"), make=make, solver="cpsat")
    assert found.batch_size > found.baseline_batch_size > 0
    assert found.plan.peak_bytes <= 2**30


def test_eager_may_fit_nothing():
    found = largest(400_000, make=lambda count: torch.randn(count, 512, 32))
    assert (found.batch_size, found.baseline_batch_size) == (1, 0)
    assert "eager fits none" in str(found)


def test_no_batch_fits_even_where_one_sample_is_refused():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
    with pytest.raises(checkmate_py.BudgetError, match=r"no batch fits.*batch of 2") as caught:
        largest(1000, module=model, make=lambda count: torch.randn(count, 32))
    assert caught.value.smallest_found > 1000


@pytest.mark.parametrize("fixed", [0, 1000, 10**6])
@pytest.mark.parametrize("answer", [0, 1, 2, 3, 37, 64, 100_000])
def test_the_search_finds_the_edge_in_few_trials(fixed, answer):
    tried = []

    def trial(count):
        tried.append(count)
        return batch._Verdict(count <= answer, (fixed + count) / (fixed + answer + 0.5))

    assert batch._largest(trial, 2) == answer
    assert len(set(tried)) == len(tried) <= 2 * answer.bit_length() + 6


@pytest.mark.parametrize(
    ("args", "make", "named"),
    [
        (("50%",), make_inputs, "in bytes"),
        (("min",), make_inputs, "in bytes"),
        ((BUDGET, -0.1), make_inputs, "max_overhead"),
        ((BUDGET, "20%"), make_inputs, "max_overhead"),
        ((BUDGET, float("nan")), make_inputs, "max_overhead"),
        ((BUDGET,), (torch.ones(1),), "function"),
        ((BUDGET,), lambda count: None, "NoneType"),
        ((BUDGET,), lambda count: make_inputs(1), "same size"),
        ((BUDGET,), lambda count: torch.ones(count, 31), "rejects"),
    ],
)
def test_bad_input_is_named(args, make, named):
    with pytest.raises(checkmate_py.CheckmateError, match=named):
        largest(*args, make=make)
