"""The budget holds with `retain_graph=True`, or backward is refused before any gradient."""

import pytest
import torch
from torch import nn

from checkmate_py import BudgetError
from checkmate_py.runtime.chain import Execution
from tests.runtime.budgets import Remembers, noisy, peaks, scalar, size_of
from tests.support import Function, assert_like_eager, mlp, rows, solve

pytestmark = [
    pytest.mark.each_device,
    pytest.mark.usefixtures("brief_annealing"),
    pytest.mark.filterwarnings("error::checkmate_py.BudgetWarning"),
]


def two_losses():
    def forward(body, head, x):
        return (hidden := body(x)).square().mean(), head(hidden).mean()

    return Function(forward, noisy(), mlp(2))


def twice(module, x):
    loss = module(x)
    loss.backward(retain_graph=True)
    loss.backward()


def in_turn(module, x):
    first, second = module(x)
    first.sum().backward(retain_graph=True)
    second.sum().backward()


def assert_holds(module, use, budget):
    def steps(used, x):
        found = peaks(used, lambda: use(used, x))
        assert not hasattr(used, "plan") or max(found) <= used.plan.budget_bytes

    assert_like_eager(module, (rows(),), steps, budget, example_inputs=(rows(),))


def has_gradients(module):
    return any(each.grad is not None for each in module.parameters())


@pytest.mark.slow_but_first
@pytest.mark.parametrize("is_size", [True, False])
@pytest.mark.parametrize("share", ["60%", "125%"])
def test_a_backward_for_each_of_two_losses_keeps_to_the_budget(share, is_size):
    module = two_losses()
    assert_holds(module, in_turn, size_of(module, share, rows()) if is_size else share)


@pytest.mark.parametrize("share", ["70%", "100%", "115%"])
def test_a_later_backward_fits_beside_the_gradients_of_the_first(share):
    assert_holds(scalar(nn.Sequential(nn.Linear(32, 256), mlp(6, 256))), twice, share)


def test_tiles_are_made_shorter_to_fit_beside_those_gradients():
    def loss(body, head, x):
        return nn.functional.cross_entropy(head(body(x)), torch.arange(512))

    planned, x = solve(Function(loss, mlp(2), nn.Linear(32, 4096)), size := 4 * 2**20), rows()
    planned(x).backward()
    assert not planned.plan.exact
    assert max(peaks(planned, lambda: twice(planned, x))) <= size


def test_what_was_saved_stays_where_there_is_room(monkeypatch):
    monkeypatch.delattr(Execution, "give_up_saved")
    twice(solve(scalar(noisy()), "1GiB"), rows())
    in_turn(solve(two_losses(), "1GiB"), rows())


def test_a_size_that_cannot_hold_is_refused_and_names_one_that_can():
    x = rows()
    module = Function(lambda body, x: body(x).tanh(), mlp(2))  # backward reads the large output
    planned = solve(module, size_of(module, "min", x), x)
    result = planned(x)
    with pytest.raises(BudgetError, match="with retain_graph=True this step needs") as refusal:
        result.sum().backward(retain_graph=True)
    assert not has_gradients(module)
    result.sum().backward()
    result = solve(module, refusal.value.smallest_found, x)(x)
    for retains in True, False:
        result.sum().backward(retain_graph=retains)


def test_min_is_never_refused():
    assert_like_eager(Remembers(), (rows(),), twice, "min")


@pytest.mark.parametrize("share", ["60%", "65%", "75%"])
def test_a_forward_that_cannot_run_again_is_refused_once_and_then_planned_for_that(share):
    module, x = Remembers(), rows()
    planned = solve(module, share, x)
    with pytest.raises(BudgetError, match=r"edits a large tensor\. Run the step again"):
        twice(planned, x)
    assert not has_gradients(module)
    assert max(peaks(planned, lambda: twice(planned, x))) <= planned.plan.budget_bytes
