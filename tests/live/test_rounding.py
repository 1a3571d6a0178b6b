"""A layer in a live step gets tiles where nothing exact fits, and is fused on request."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import checkmate_py
from checkmate_py import BudgetError
from checkmate_py.costs import measure
from checkmate_py.live import rounding
from tests.live.blocks import Layer, Stack, assert_trains_like_eager, plainly
from tests.support import peak_bytes, rows, solve, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

MiB = 2**20


class Wide(Layer):
    """At 2,048 rows each of its inner tensors takes 8 MiB."""

    def __init__(self, width, **options):
        super().__init__(width, **{"dropout": 0.0} | options)
        self.up, self.gate = nn.Linear(width, 1024), nn.Linear(width, 1024)
        self.down = nn.Linear(1024, width)


wide = partial(Stack, depth=4, kind=Wide)
like_eager = partial(assert_trains_like_eager, tolerance=1e-4, lengths=(2048, 2048, 1800))


def peaks(net, limit, lengths, device="cpu"):
    found = []
    for step, length in enumerate(lengths):
        net.zero_grad()
        x = rows(length).to(device)
        found.append(peak_bytes(partial(plainly, net, limit, x, step), device))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"norm": nn.BatchNorm1d}, {"way": "checkpoint"}])
def test_tiles_meet_a_budget_that_nothing_exact_does(options):
    limit = like_eager(wide(**options), budget=12 * MiB)
    assert not limit.plan.exact and "4 of Wide (a graph with tiles)" in str(limit.plan)
    assert limit.plan.baseline_peak_bytes > 4 * 3 * 8 * MiB
    # Its kernels have been measured by now, which the profiler would take for frees.
    assert max(peaks(wide(**options), within(12 * MiB), [2048] * 3)) <= 12 * MiB


def test_dropout_draws_eagers_masks_beside_tiles():
    assert not like_eager(wide(dropout=0.1), budget=24 * MiB).plan.exact


@pytest.mark.cuda
@pytest.mark.parametrize("budget", [110 * MiB, 160 * MiB])
def test_tiles_hold_the_budget_on_a_card(budget):
    lengths, limit = (16384, 16384, 15000, 300, 14000, 16384), within(budget)
    assert max(peaks(wide().cuda(), limit, lengths, "cuda")) <= budget
    assert not limit.plan.exact


@pytest.mark.slow
def test_the_lowest_exact_peak_is_met_with_eagers_bits():
    lowest = within("min")
    peaks(wide(), lowest, [2048] * 2)
    limit = like_eager(wide(), budget=int(1.02 * lowest.plan.budget_bytes), tolerance=0)
    assert lowest.plan.exact and limit.plan.exact


def lowest_exact_bytes():
    peaks(wide(), lowest := within("min"), [2048] * 2)
    return lowest.plan.budget_bytes


def test_a_budget_just_below_the_lowest_exact_peak_has_tiles_from_the_first_step():
    limit = within(budget := int(0.98 * lowest_exact_bytes()))
    assert max(peaks(wide(), limit, [2048] * 2)) <= budget and not limit.plan.exact


def test_layers_that_no_running_model_lists_have_them_from_the_second_step():
    net, limit = wide(), within(budget := int(0.98 * lowest_exact_bytes()))
    with pytest.warns(checkmate_py.BudgetWarning):
        plainly(net.forward, limit, rows(2048), 0)
    assert max(peaks(net, limit, [2048] * 3)) <= budget and not limit.plan.exact


@pytest.mark.slow_but_first
@pytest.mark.parametrize("way", ["plain", "checkpoint"])
def test_a_first_step_leaves_room_for_the_gradients_of_later_layers(way):
    """A layer needs under 11 MiB, but the first one's backward comes on top of nearly 7."""
    net, limit = wide(way, depth=10, width=64), within(budget := 14 * MiB)
    for _ in range(2):
        net.zero_grad()
        assert peak_bytes(partial(plainly, net, limit, rows(512, 64), 0)) <= budget
    assert not limit.plan.exact


def test_weights_that_get_no_new_gradient_cost_no_tiles():
    net, limit = wide(depth=10, width=64), within(14 * MiB)
    net.layers[1:].requires_grad_(False)
    net.unused = nn.Linear(64, 28000)
    plainly(net, limit, rows(512, 64), 0)
    assert limit.plan.exact


@pytest.mark.slow_but_first
@pytest.mark.parametrize("first", [1024, 3000])
def test_a_later_length_that_just_fails_to_fit_has_tiles_at_once(first):
    budget = int(0.98 * lowest_exact_bytes())
    assert max(peaks(wide(), within(budget), [first, first, 2048, 2048])) <= budget


@pytest.mark.slow
def test_tiles_hold_the_budget_with_backward_under_autocast():
    net, limit, x = wide(), within(8 * MiB), rows(2048)
    for _ in range(3):
        net.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            assert peak_bytes(partial(plainly, net, limit, x, 0)) <= 8 * MiB
    assert not limit.plan.exact


def test_a_short_batch_between_long_ones_is_exact():
    net, limit = wide(), within(12 * MiB)
    eager = copy.deepcopy(net)
    peaks(net, limit, [2048, 100])
    eager(rows(100)).backward()
    assert torch.equal(net.first.weight.grad, eager.first.weight.grad)


def test_exact_forbids_tiles_and_inexact_asks_for_them():
    with pytest.raises(checkmate_py.BudgetError):
        peaks(wide(), within(12 * MiB, exact=True), [2048])
    exact, tiled = within("min"), within("min", exact=False)
    assert 3 * peaks(wide(), tiled, [2048] * 2)[1] < peaks(wide(), exact, [2048] * 2)[1]
    with pytest.raises(checkmate_py.InputError, match="leave exact=True out"):
        within("1GiB", exact=True, fuse=True)


def test_a_share_that_only_tiles_meet_is_met_from_the_second_step():
    net, limit = wide(), within("8%")
    with pytest.warns(checkmate_py.BudgetWarning, match="Later steps try tiles"):
        peaks(net, limit, [2048])
    assert max(peaks(net, limit, [2048] * 3)) <= limit.plan.budget_bytes and not limit.plan.exact


def test_a_saved_plan_has_its_tiles_from_the_first_step(tmp_path):
    net, limit = wide(), within("8%")
    with pytest.warns(checkmate_py.BudgetWarning):
        peaks(net, limit, [2048] * 2)
    limit.plan.save(tmp_path / "plan.json")
    again = within("8%", plan=tmp_path / "plan.json")
    assert max(peaks(net, again, [2048] * 2)) <= limit.plan.budget_bytes


def test_solve_gives_a_live_module_tiles_where_its_example_shows_the_need():
    planned = solve(wide(), 12 * MiB, rows(2048), mode="live")
    planned(rows(2048)).backward()
    assert not planned.plan.exact and checkmate_py.verify(planned, rows(2048))


def test_a_length_a_little_below_a_known_one_measures_nothing(monkeypatch):
    net, limit = wide(), within(12 * MiB)
    peaks(net, limit, [2048, 2000])
    monkeypatch.delattr(measure, "measure")
    assert max(peaks(net, limit, [1990, 1800])) <= 12 * MiB


def test_a_second_derivative_through_tiles(monkeypatch):
    monkeypatch.setattr(rounding, "wants_tiles", lambda *_: True)

    def job(net, limit, x, step):
        with limit:
            loss = net(x)
        (gradient,) = torch.autograd.grad(loss, net.first.weight, create_graph=True)
        gradient.square().sum().backward()

    assert not like_eager(wide(), job, 400 * MiB, lengths=(2048,)).plan.exact


@pytest.mark.parametrize(
    "edit", [lambda bias: bias.data.add_(1), lambda bias: bias.detach().add_(1)]
)
def test_an_edit_of_a_bias_that_tiles_read_again_raises(edit):
    net, limit = wide(), within(12 * MiB)
    with limit:
        loss = net(rows(2048))
    edit(net.layers[-1].up.bias)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"norm": nn.BatchNorm1d, "way": "checkpoint"}])
def test_layers_are_fused_from_the_first_step(options):
    net, made = Stack(depth=4, **options), []
    for limit in torch.enable_grad(), within(12 * MiB, fuse=True), within(12 * MiB, fuse=True):
        torch.manual_seed(0)
        made.append(own := copy.deepcopy(net))
        own.way = net.way if made[1:] else "plain"  # torch's checkpoint moves statistics twice
        found = peaks(own, limit, [2048] * 3)
    assert max(found) <= 12 * MiB and limit.plan.fused and "a fused graph" in str(limit.plan)
    torch.testing.assert_close(made[0].state_dict(), own.state_dict())
    gradients = ([each.grad for each in net.parameters()] for net in (made[0], own))
    torch.testing.assert_close(*gradients)


def test_a_step_with_no_layer_to_fuse_says_so():
    with pytest.warns(checkmate_py.SpeedWarning, match="none of its layers has a graph"):
        plainly(lambda x: nn.Linear(32, 1)(x).sum(), within("1GiB", fuse=True), rows(8), 0)


def test_a_fused_step_that_no_plan_fits_is_refused_for_its_budget():
    layer, x = nn.Linear(512, 512), rows(4, 512)
    loss_of = within("200KiB", fuse=True)(lambda: layer(x).sum())
    with pytest.warns(UserWarning, match="over the budget"):
        loss_of().backward()
    with pytest.raises(BudgetError):
        loss_of().backward()


@pytest.mark.slow
def test_once_a_step_has_missed_a_fused_layer_takes_tiles_though_it_would_fit_alone():
    limit = within(64 * MiB, fuse=True)
    planner = limit.control.planner
    planner.request = planner.request.with_tiles()
    peaks(wide(), limit, [2048] * 2)
    assert "4 of Wide (a fused graph with tiles)" in str(limit.plan)
