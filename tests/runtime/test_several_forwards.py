"""A size covers all the forwards that come before one backward."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from checkmate_py import BudgetError, UnsupportedError
from checkmate_py.costs.memory import block_bytes
from checkmate_py.planning import ladder
from checkmate_py.runtime import graphs
from checkmate_py.runtime.chain import Execution
from tests.runtime.budgets import Remembers, noisy, peaks, scalar, size_of
from tests.support import (
    Function,
    assert_like_eager,
    differences,
    mlp,
    rows,
    snapshot,
    solve,
    solve_auto,
)

pytestmark = [
    pytest.mark.each_device,
    pytest.mark.usefixtures("brief_annealing"),
    pytest.mark.filterwarnings("error::checkmate_py.BudgetWarning"),
]


def together(module, batches):
    sum(module(x) for x in batches).backward()


def in_order(module, batches):
    for loss in [module(x) for x in batches]:
        loss.backward()


def one_in_one_out(module, batches):
    losses = [module(batches[0])]
    for x in batches[1:]:
        losses.append(module(x))
        losses.pop(0).backward()
    losses.pop().backward()


def retained(module, batches):
    loss = sum(module(x) for x in batches)
    loss.backward(retain_graph=True)
    loss.backward()


def views(count):
    return [rows() + number for number in range(count)]


@pytest.fixture
def second_forwards(monkeypatch):
    calls, plain = [], Execution._forward_again
    monkeypatch.setattr(Execution, "_forward_again", lambda *a: calls.append(1) or plain(*a))
    return calls


@pytest.mark.slow_but_first
@pytest.mark.parametrize("share", ["50%", "150%"])
@pytest.mark.parametrize(
    ("use", "count"),
    [
        (together, 2),
        (together, 5),
        (in_order, 3),
        (one_in_one_out, 4),
        (retained, 1),
        (retained, 2),
    ],
)
def test_every_step_keeps_to_a_size_with_eagers_bits(use, count, share):
    module, batches = scalar(noisy()), views(count)
    size = allowed = size_of(module, share, rows())
    if use in (one_in_one_out, retained):  # as in accumulation, on top of a backward's gradients
        allowed += sum(block_bytes(each.nbytes, each.device) for each in module.parameters())

    def steps(used, *batches):
        found = peaks(used, lambda: use(used, batches))
        assert not hasattr(used, "plan") or max(found) <= allowed

    assert_like_eager(module, batches, steps, size, example_inputs=(rows(),))


@pytest.mark.slow_but_first
@pytest.mark.parametrize("make", [solve, solve_auto])
def test_outputs_that_feed_the_next_call_are_counted(make):
    module, x, gradient = noisy(), rows(), rows()
    size = size_of(module, "80%", x)
    planned = make(module, size, x)
    assert max(peaks(planned, lambda: planned(planned(planned(x))).backward(gradient))) <= size


def test_the_gradients_of_heavy_weights_are_counted_once():
    module, x = scalar(mlp(16, 256)), rows(64, 256)
    size = size_of(module, "125%", x)
    planned = solve(module, size, x)
    assert size < 1.5 * sum(each.nbytes for each in module.parameters())
    assert max(peaks(planned, lambda: together(planned, [x, x, x]))) <= size


def test_other_outputs_than_planned_keep_to_the_size():
    def both(body, head, x):
        return (hidden := body(x)).square().mean(), head(hidden).mean()

    module = Function(both, noisy(), mlp(1))
    size = size_of(module, "60%", rows())

    def steps(used, *batches):
        found = peaks(used, lambda: sum(used(x)[0] for x in batches).backward())
        assert not hasattr(used, "plan") or max(found) <= size

    assert_like_eager(module, views(2), steps, size, example_inputs=(rows(),))


def test_batches_of_changing_lengths_keep_to_the_size():
    module = scalar(mlp(12))
    size = size_of(module, "60%", rows())
    planned = solve(module, size, rows())
    for lengths in (512, 400), (300, 512), (480, 500):
        batches = [rows(each) for each in lengths]
        for x in batches:
            planned(x).backward()
        assert max(peaks(planned, lambda: together(planned, batches))) <= size  # noqa: B023


def test_tiles_are_made_shorter_for_the_room():
    def loss(body, head, x, labels):
        return nn.functional.cross_entropy(head(body(x)), labels)

    module, x, labels = Function(loss, mlp(2), nn.Linear(32, 4096)), rows(), torch.arange(512)
    planned = solve(module, size := 4 * 2**20, x, labels)
    assert not planned.plan.exact
    assert max(peaks(planned, lambda: (planned(x, labels) + planned(x, labels)).backward())) <= size


def test_a_weight_that_forward_updates_and_a_hook_see_what_eager_shows_them(second_forwards):
    module = scalar(
        nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), mlp())
    )

    def use(used, *batches):
        seen = []
        for weight in used.parameters():
            weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        together(used, batches)
        return sorted(seen, key=lambda each: (each.shape, each.sum().item()))

    # Each graph sums its own two gradients of that weight. Eager adds all four in turn.
    assert_like_eager(module, views(2), use, size_of(module, "80%", rows()), tolerance=1e-5)
    assert second_forwards


def test_later_steps_take_equal_parts_where_that_is_quicker(second_forwards):
    module = scalar(mlp(12))
    planned = solve(module, size_of(module, "150%", rows()))
    for _ in range(3):
        together(planned, views(2))
        assert len(second_forwards) == 1


def test_a_size_with_room_for_all_changes_nothing(second_forwards, monkeypatch):
    monkeypatch.delattr(ladder, "search")
    planned = solve(scalar(noisy()), "1GiB")
    for use in together, retained, in_order:
        use(planned, views(3))
    assert not second_forwards


def test_one_forward_for_each_backward_works_nothing_out(monkeypatch):
    monkeypatch.delattr(graphs, "Ladder")
    module = scalar(noisy())
    planned = solve(module, size_of(module, "min", rows()))
    losses = []
    for x in views(3):
        losses.append(planned(x))
        losses[-1].backward()
        planned(x)


def test_a_share_is_for_each_forward(second_forwards):
    planned, batches = solve(scalar(noisy()), "50%", rows()), views(3)
    size = planned.plan.budget_bytes
    assert size < max(peaks(planned, lambda: together(planned, batches))) <= 3 * size
    assert not second_forwards


def test_min_keeps_only_the_last_forwards_tensors():
    module, batches = scalar(mlp(12)), views(4)
    planned = solve(module, "min", rows())
    assert max(peaks(planned, lambda: together(planned, batches))) < 1.5 * planned.plan.peak_bytes


def test_a_size_that_cannot_hold_is_refused_in_forward_and_names_one_that_can():
    module, x = noisy(), rows()
    planned = solve(module, size_of(module, "min", x), x)
    first = planned(x)
    before = snapshot(module, ())
    with pytest.raises(BudgetError, match="these 2 need") as refusal:
        planned(x)
    assert differences(before, snapshot(module, ())) == []
    first.sum().backward()
    planned = solve(module, refusal.value.smallest_found, x)
    (planned(x) + planned(x)).sum().backward()


def test_an_evaluation_that_keeps_its_graphs_is_never_refused():
    module, x = scalar(noisy()), rows()
    size = size_of(module, "min", x)
    planned, kept = solve(module, size, x), []
    for _ in range(2):
        planned.eval()
        kept += [planned(x) for _ in range(5)]
        planned.train()
        planned(x).backward()


def test_a_graph_from_before_the_step_may_still_have_its_backward():
    def use(module, x, y):
        early = module(x)
        module(y).backward()
        (early + module(y)).backward()

    module = scalar(noisy())
    assert_like_eager(module, views(2), use, size_of(module, "60%", rows()))


def test_forwards_inside_checkpoints_keep_their_plan():
    def use(module, *batches):
        for _ in range(2):
            sum(checkpoint(module, x, use_reentrant=False) for x in batches).backward()

    module = scalar(mlp())
    assert_like_eager(module, views(2), use, size_of(module, "80%", rows()))


def test_a_forward_that_cannot_run_again_is_refused_once_and_then_planned_for_its_part():
    module, batches = Remembers(), views(2)
    size = size_of(module, "100%", rows())
    planned = solve(module, size, rows())
    with pytest.raises(BudgetError, match="reads and edits a large tensor"):
        together(planned, batches)
    gc.collect()
    assert max(peaks(planned, lambda: together(planned, batches))) <= size


def test_each_thread_has_steps_of_its_own(second_forwards):
    module, x = scalar(mlp()), rows()
    planned = solve(module, size_of(module, "60%", x), x)
    loss = planned(x)
    warnings.filterwarnings("ignore", ".*for cuBLAS's workspace")  # which a new thread takes
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: planned(x).backward()).result()
    loss.backward()
    assert not second_forwards


def test_a_second_forward_that_draws_other_numbers_is_refused(monkeypatch):
    module = scalar(noisy())
    planned = solve(module, size_of(module, "60%", rows()))
    loss, plain = planned(rows()) + planned(rows()), graphs.Solution.executable.fget

    def disturbed(solution):
        torch.rand(1, device=solution.prepared.table.device)
        return plain(solution)

    monkeypatch.setattr(graphs.Solution, "executable", property(disturbed))
    with pytest.raises(UnsupportedError, match="another thread has drawn"):
        loss.backward()
    assert all(each.grad is None for each in module.parameters())
