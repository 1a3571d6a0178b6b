"""Offload on the CPU, where the second pool lies outside the allocator that the tests watch."""

import copy
import json
import pickle

import pytest
import torch

import checkmate_py
from checkmate_py import BudgetError, CheckmateError, InputError
from checkmate_py.costs import available
from checkmate_py.offload import copies
from checkmate_py.offload import pool as pools
from tests.marks import seeds
from tests.offload.helpers import (
    WIDTH,
    assert_within_both_pools,
    planned_like_eager,
    pool_of,
    random_network,
    unrepeatable,
    wide,
)
from tests.support import (
    DEFAULTS,
    Function,
    assert_like_eager,
    peak_bytes,
    rows,
    same_bits,
    solve,
    step_peak,
    train_step,
    within,
)

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")
X = rows(1024, WIDTH)
UNIT = X.nbytes
MODES = pytest.mark.parametrize("mode", ["graph", "live"])


@pytest.mark.slow_but_first
@MODES
@pytest.mark.parametrize("seed", range(5))
def test_random_networks_give_eagers_bits_within_both_pools(seed, mode):
    size = (3 + 2 * seed) * UNIT
    budget = int(0.72 * step_peak(random_network(seed), X))
    planned = planned_like_eager(random_network(seed), X, budget, mode=mode, offload=size)
    assert 0 < planned.plan.host_peak_bytes <= size == pool_of(planned).limit_bytes
    assert_within_both_pools(planned, X)


@pytest.mark.parametrize("mode", [DEFAULTS["mode"], "live"])
@pytest.mark.parametrize("seed", seeds(5, quick=1))
def test_random_networks_under_the_defaults(seed, mode):
    size, options = (3 + 2 * seed) * UNIT, DEFAULTS | {"mode": mode}
    budget = int(0.72 * step_peak(random_network(seed), X))
    planned = planned_like_eager(random_network(seed), X, budget, offload=size, **options)
    assert_within_both_pools(planned, X)


@MODES
def test_what_cannot_be_rerun_fits_only_with_offload(mode):
    budget = 7 * UNIT
    with pytest.raises(BudgetError):
        train_step(solve(unrepeatable(), budget, mode=mode, exact=True), X)
    assert_within_both_pools(planned_like_eager(unrepeatable(), X, budget, mode=mode), X)


def test_within_holds_the_budget_at_each_step_and_length():
    net, limit = wide(), within(8 * UNIT, offload=True)

    def step(x):
        with limit:
            loss = net(x).square().mean()
        loss.backward()

    for length in 1024, 1024, 900, 1024, 1000:
        net.zero_grad()
        assert peak_bytes(lambda length=length: step(X[:length])) <= 8 * UNIT
    assert limit.plan.host_peak_bytes and "Offloaded" in str(limit.plan)


def twice_backward(module, x):
    loss = module(x).square().mean()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    return loss


def two_forwards(module, x):
    loss = (module(x) * module(x.flip(0))).mean()
    loss.backward()
    return loss


def some_gradients_and_a_lost_forward(module, x):
    module(x + 1)
    last = torch.autograd.grad(module(x).sum(), list(module.parameters())[-2])
    return last, train_step(module, x)


@pytest.mark.slow_but_first
@MODES
@pytest.mark.parametrize("use", [twice_backward, two_forwards, some_gradients_and_a_lost_forward])
def test_other_uses_of_autograd(use, mode):
    units = 10 if use is two_forwards else 9  # both outputs and their gradients count
    planned = planned_like_eager(wide(), X, units * UNIT, use, mode=mode)
    assert pool_of(planned).size_bytes and not pool_of(planned).held_bytes


@pytest.mark.slow
def test_a_backward_for_other_outputs_stays_within_the_size():
    def forward(trunk, first, second, x):
        x = torch.dropout(trunk(x), 0.1, True)
        return first(x).square().mean(), second(x).square().mean()

    def use(module, x):
        losses = module(x)
        for loss in losses[1], sum(losses), losses[0]:
            loss.backward(retain_graph=loss is not losses[0])
        return losses

    net = Function(forward, wide(4), wide(2), wide(2))
    planned = planned_like_eager(net, X, 10 * UNIT, use, offload=4 * UNIT)
    assert pool_of(planned).size_bytes == 4 * UNIT


def test_a_refusal_names_the_hosts_share():
    with pytest.raises(BudgetError, match=r"on the host of the 1\.5 MiB allowed"):
        solve(unrepeatable(), 6 * UNIT, X, offload=2 * UNIT, exact=True)


def test_a_kept_loss_holds_no_host_memory_and_a_second_forward_cannot_pass_the_size():
    planned = solve(wide(), "60%", X, offload=3 * UNIT)
    kept = [train_step(planned, X) for _ in range(2)]
    kept.append(planned(X))
    with pytest.raises(CheckmateError, match="may yet have a backward"):
        planned(X)
    kept.clear()
    assert_within_both_pools(planned, X)


@MODES
@pytest.mark.parametrize("nth", [2, 9])
def test_an_interrupt_in_a_copy_leaves_the_module_usable(mode, nth, monkeypatch):
    net = unrepeatable()
    train_step(net, X)
    want = net.parts[0][0].weight.grad.clone()
    planned = solve(net, 7 * UNIT, X, mode=mode, offload=8 * UNIT, exact=True)
    finish, calls = copies.Copy.finish, iter(range(99))

    def interrupted(copy):
        if next(calls) == nth:
            raise KeyboardInterrupt
        return finish(copy)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copies.Copy, "finish", interrupted)
        for _ in range(2):
            train_step(planned, X)
    net.zero_grad()
    train_step(planned, X)
    assert same_bits(net.parts[0][0].weight.grad, want)


def test_changing_lengths_stay_within_both_pools():
    planned = solve(wide(), 8 * UNIT, offload=4 * UNIT, exact=True)
    for length in 1024, 900, 1000, 1200, 200:
        train_step(planned, x := rows(length, WIDTH))
        assert bool(planned.plan.host_peak_bytes) == (length > 200)
        assert_within_both_pools(planned, x)


def test_tiles_and_offload_together():
    def forward(layers, head, x):
        return head(layers(x)).logsumexp(1).mean()

    net = Function(forward, wide(), torch.nn.Linear(WIDTH, 2048))
    planned = assert_like_eager(net, (X,), budget=9 * UNIT, offload=True, tolerance=1e-4)
    assert not planned.plan.exact and planned.plan.host_peak_bytes
    assert_within_both_pools(planned, X)


def test_copies_and_pickles_have_pools_of_their_own():
    planned = solve(wide(), "60%", X, offload="8MiB")
    want = train_step(planned, X)
    for twin in copy.deepcopy(planned), pickle.loads(pickle.dumps(planned)):
        assert same_bits(train_step(twin, X), want) and twin.plan.host_peak_bytes
        assert pool_of(twin) is not pool_of(planned) and pool_of(twin).limit_bytes == 2**23


def test_a_saved_plan_offloads_again_and_one_without_offload_names_no_link(tmp_path):
    path = tmp_path / "plan.json"
    first = solve(wide(), "60%", X, offload="8MiB").plan
    first.save(path)
    again = planned_like_eager(wide(), X, "60%", plan=path, offload=False)
    assert again.plan.solution.result == first.solution.result and str(again.plan) == str(first)
    with pytest.raises(InputError, match="more than the host may take"):
        solve(wide(), "60%", X, plan=path, offload=UNIT)
    solve(wide(), "60%", X).plan.save(path)
    assert "offload" not in json.loads(path.read_text())


def test_the_cache_tells_plans_with_and_without_offload_apart(tmp_path):
    options = (False, "8MiB", False, "8MiB")
    plans = [solve(wide(), "60%", X, offload=each, cache_dir=tmp_path).plan for each in options]
    assert [bool(each.host_peak_bytes) for each in plans] == [False, True] * 2
    assert len(list(tmp_path.iterdir())) == 2


def test_the_reports_show_what_is_moved():
    plan = solve(wide(), "min", X, offload=True, exact=True).plan
    moved = plan.explain().offloaded
    assert sum(each.stored_bytes for each in moved) == plan.host_peak_bytes
    base = plan.solution.result.cost / (1 + plan.overhead)
    assert sum(each.unhidden_ns for each in moved) == pytest.approx(plan.overhead * base) != 0
    assert "Not hidden (predicted)" in str(plan.explain()) and "(predicted)" in str(plan)
    labels = plan.plot().axes[0].get_legend_handles_labels()[1]
    assert any("on the host" in each for each in labels)
    assert any(node.name == "wait_for_fetch" for node in plan.graph_module.graph.nodes)


def test_the_link_is_measured_unless_costs_are_estimated():
    plans = [solve(wide(2), "min", X, offload=True, costs=c).plan for c in ("profile", "estimate")]
    assert ["GB/s, measured" in str(each) for each in plans] == [True, False]


@pytest.mark.parametrize("value", ["50%", "min", "auto", "lots", -1, 0, 0.5, [1]])
def test_offload_takes_only_a_flag_or_a_size(value):
    with pytest.raises(InputError, match="offload cannot be"):
        checkmate_py.within("1GiB", offload=value)


def test_a_baseline_solver_cannot_offload():
    with pytest.raises(InputError, match="cannot offload"):
        solve(wide(), "60%", solver="chen_sqrt", offload=True)


def test_too_little_host_memory_is_refused_before_the_step(monkeypatch):
    net = wide()
    planned = solve(net, "60%", offload="8MiB")
    with monkeypatch.context() as patch:
        patch.setattr(pools, "host_bytes", lambda: UNIT)
        with pytest.raises(CheckmateError, match="more of host memory"):
            solve(net, "60%", X, offload="8MiB")
        with pytest.raises(CheckmateError, match="more of host memory"):
            planned(X)
    assert pool_of(planned).size_bytes == 0
    train_step(planned, X)
    assert_within_both_pools(planned, X)


def test_a_lease_may_lie_in_pieces_and_across_chunks():
    pool, data = pools.Pool(torch.device("cpu"), 100), torch.arange(60, dtype=torch.uint8)
    for size in 35, 70, 100:
        pool.grow_to(size)
    leases = [pool.lease(20) for _ in range(5)]
    del leases[::2]
    stored = copies.wait_for_store(copies.store_bytes(data, pool))
    assert len(stored.lease.spans) == 3 and not pool.has_room(1)
    assert torch.equal(copies.wait_for_fetch(copies.fetch(stored)), data)
    with pytest.warns(UserWarning, match="more host memory"):
        pool.lease(1)


def test_on_a_cpu_auto_leaves_room_for_the_pool(monkeypatch):
    monkeypatch.setattr(available, "on", lambda device: available.Available(2**30))
    budgets = [solve(wide(2), "auto", X, offload=each).plan.budget_bytes for each in (False, 2**29)]
    assert budgets[1] < 2**29 < budgets[0]


@MODES
def test_verify_finds_no_difference(mode):
    planned = solve(wide(), 9 * UNIT, X, mode=mode, offload=True)
    found = checkmate_py.verify(planned, X)
    assert found.gradient_difference == 0 and found.peak_bytes < found.baseline_peak_bytes
    assert pool_of(planned).size_bytes
