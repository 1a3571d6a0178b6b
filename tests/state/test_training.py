"""With its state on the host, the user's own loop gives the plain run's bits within a total."""

import copy
import gc
import io
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim

import checkmate_py
from checkmate_py.state.tensor import OnHost
from tests.state.training import (
    WIDTH,
    Net,
    adamw,
    assert_trains_alike,
    hosted,
    update,
    weight_bytes,
)
from tests.support import rows, solve_auto, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

OPTIMIZERS = {
    "foreach": partial(optim.AdamW, foreach=True, amsgrad=True),
    "fused": partial(optim.AdamW, fused=True),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "RMSprop": partial(optim.RMSprop, centered=True),
    "Adagrad": optim.Adagrad,
    "Adafactor": optim.Adafactor,
}


@pytest.mark.slow
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_optimizer_gives_its_own_bits(make):
    if make is optim.Adagrad:  # it makes its state at once, which then moves before the first step
        assert_trains_alike(3.1, make, updates=2)
    else:
        assert assert_trains_alike(1.6, make).plan.solution.hosted.gradient_bytes


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [False, True])
def test_frozen_weights_come_layer_by_layer(checkpoints):
    planned = assert_trains_alike(0.6, is_frozen=True, checkpoints=checkpoints)
    assert 0 < planned.plan.solution.hosted.frozen_bytes < weight_bytes(planned)
    with torch.no_grad():
        want = Net(is_frozen=True).eval()
        want.load_state_dict(planned.state_dict())
        assert torch.equal(planned.eval()(rows(8, WIDTH)), want(rows(8, WIDTH)))


def with_a_scaler(net, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(net(rows(32, WIDTH))).backward()
    scaler.step(optimizer)
    gradient = net.layers[3].up.weight.grad[:2].clone()
    optimizer.zero_grad(set_to_none=False)
    return gradient


def with_edits(net, optimizer):
    net(rows(32, WIDTH)).backward()
    for layer in net.layers:
        layer.up.weight.grad[3] = 0
        layer.down.weight.grad.data.div_(3).view(-1)[5:].neg_()
    nn.utils.clip_grad_value_(net.parameters(), 0.01)
    return update(net, optimizer, steps=1)


def with_a_closure(net, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := net(rows(32, WIDTH))).backward()
        return loss.detach()

    return optimizer.step(closure)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "make"),
    [
        (with_a_scaler, adamw),
        (with_a_scaler, OPTIMIZERS["fused"]),
        (with_edits, adamw),
        (with_a_closure, adamw),
    ],
)
def test_the_loop_stays_as_it_is(job, make):
    assert_trains_alike(1.6, make, job)


@pytest.mark.slow
def test_only_what_must_move_does():
    roomy, some, tight = (assert_trains_alike(share, updates=2).plan for share in (8, 4.5, 1.6))
    assert roomy.mode == "graph" and not roomy.host_peak_bytes and "within a total" in str(roomy)
    assert 0 < some.host_peak_bytes < tight.host_peak_bytes / 2
    assert "of optimizer state" in str(tight) and "(predicted)" in str(tight)
    legend = tight.plot().axes[0].get_legend()
    assert any("an update of 2 steps" in each.get_text() for each in legend.get_texts())


@pytest.mark.slow
def test_a_longer_batch_sends_more_to_the_host():
    counts = iter([32, 32, 700] * 2)
    assert_trains_alike(3, job=lambda net, optimizer: update(net, optimizer, next(counts), 1))


def test_within_takes_a_total_too():
    seen = []
    for is_limited in False, True:
        optimizer = adamw((net := Net()).parameters())
        total = f"{2 * weight_bytes(net)} B total"
        if is_limited:
            net.forward = (limit := within(total, offload=True, optimizer=optimizer))(net.forward)
        seen.append([[update(net, optimizer) for _ in range(2)], net.state_dict()])
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert limit.plan.host_peak_bytes > weight_bytes(net)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("saved_with_us", [False, True])
def test_a_run_resumes_with_us_and_without(saved_with_us, is_frozen):
    def begin(with_us):
        optimizer = adamw((net := Net(is_frozen)).parameters())
        return hosted(net, optimizer, 0.6 if is_frozen else 1.6) if with_us else net, optimizer

    first, second, file = begin(saved_with_us), begin(not saved_with_us), io.BytesIO()
    update(*second, 16)  # so that it has state to be replaced
    update(*first)
    first[0].layers[5].up.weight.detach().mul_(2)
    torch.save([each.state_dict() for each in first], file)
    assert b"checkmate" not in file.getvalue()
    for each, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    for run in first, second:
        torch.manual_seed(3)
        update(*run)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def test_a_module_with_its_weights_on_the_host_can_be_copied_and_pickled():
    optimizer = adamw((net := Net(is_frozen=True)).parameters())
    update(planned := hosted(net, optimizer, 0.6), optimizer)
    torch.save(net, file := io.BytesIO())
    twins = copy.deepcopy(net), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    want = planned.eval()(x := rows(8, WIDTH))
    assert all(torch.equal(each.eval()(x), want) for each in twins)
    assert type(twins[1].layers[4].up.weight) is nn.Parameter


@pytest.mark.slow_but_first
@pytest.mark.parametrize("call", range(1, 12, 3))
def test_ctrl_c_in_an_update_loses_nothing(call, monkeypatch):
    """Each weight has had all of the update or none of it."""
    runs = []
    for is_planned in False, True:
        optimizer = adamw((net := Net()).parameters())
        update(used := hosted(net, optimizer, 1.6) if is_planned else net, optimizer)
        used(rows(32, WIDTH)).backward()
        runs.append((net, optimizer))
    (_, own), (net, optimizer) = runs
    gradients = [each.grad.clone() for each in net.parameters()]
    calls, module = iter(range(99)), sys.modules["torch.optim.adam"]
    adam = module.adam

    def interrupted(*args, **kwargs):
        if next(calls) == call:
            raise KeyboardInterrupt
        adam(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "adam", interrupted)
        optimizer.step()
    assert all(map(torch.equal, gradients, (each.grad for each in net.parameters())))
    for ours in net.parameters():
        ours.grad = None if optimizer.state[ours]["step"] == 2 else ours.grad
    own.step()
    optimizer.step()
    states = ((a.state_dict(), b.state_dict()["state"]) for a, b in runs)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_everything_goes_with_the_module():
    optimizer = adamw((net := Net()).parameters())
    update(hosted(net, optimizer, 1.6), optimizer)
    weight = weakref.ref(net.layers[0].up.weight)
    del net, optimizer
    gc.collect()
    assert weight() is None


class Together(optim.SGD):
    def step(self):
        return super().step()


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (adamw, {"offload": "1MiB"}, r"too little host memory.*at least \d+\.\d MiB"),
        (partial(Together, momentum=0.9), {}, "Together cannot.*each weight alone"),
        (adamw, {"optimizer": None}, "Give optimizer="),
        (adamw, {"offload": False}, r"offload=True.*about \d+\.\d MiB of host memory"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_first_step(make, options, words):
    net = Net()
    with pytest.raises(checkmate_py.BudgetError, match=words):
        hosted(net, **{"optimizer": make(net.parameters()), "share": 1.6} | options)(rows(8, WIDTH))
    assert all(each.grad is None for each in net.parameters())


@pytest.mark.parametrize(
    ("budget", "options"), [("50% total", {}), ("total", {}), ("1GiB", {"device": "tpu"})]
)
def test_bad_arguments(budget, options):
    with pytest.raises(checkmate_py.InputError):
        solve_auto(Net(), budget, **options)


def test_what_would_go_round_a_waiting_tensor_raises():
    optimizer = adamw((net := Net(is_frozen=True)).parameters())
    update(planned := hosted(net, optimizer, 0.6), optimizer)
    weight = net.layers[0].up.weight
    assert type(weight) is OnHost and isinstance(weight, nn.Parameter)
    for use in weight.data_ptr, weight.t_:
        with pytest.raises(checkmate_py.UnsupportedError, match="waits on the host"):
            use()
    (other := torch.empty(0)).data = weight
    with pytest.raises(RuntimeError, match="use a clone"):
        other.sum()
    weight.requires_grad_()
    with pytest.raises(checkmate_py.UnsupportedError, match="unfreeze it before solve"):
        planned(rows(8, WIDTH))
