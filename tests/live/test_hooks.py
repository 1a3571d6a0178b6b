"""A forward and a backward that start from a hook are inside the limit."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkmate_py import BudgetError, UnsupportedError
from tests.live.helpers import network, train_on
from tests.live.test_leftovers import Failure, fail, torchs_state
from tests.live.test_within import assert_holds, stepping
from tests.support import differences, mlp, peak_bytes, recomputed, rows, snapshot, solve, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def cached(net, x, register="register_hook"):
    """As the cached losses of sentence-transformers. Autograd holds nothing when this returns."""
    with torch.no_grad():
        codes = torch.cat([net(part).mean(0, keepdim=True) for part in x.chunk(2)])
    loss = F.cross_entropy(codes.requires_grad_() @ codes.T, torch.arange(2, device=x.device))
    loss.backward()

    def second_pass(scale):
        with torch.enable_grad():
            for part, gradient in zip(x.chunk(2), codes.grad, strict=True):
                net(part).mean(0).backward(gradient * scale.detach())

    loss = loss.detach().requires_grad_()
    getattr(loss, register)(second_pass)
    return loss


def midway(net, x):
    """The backward that calls the hook has saved tensors both before and after it."""

    def second_pass(gradient):
        with torch.enable_grad():
            loss = (net(x) * gradient).sum()
        loss.backward()

    (hidden := net[:4](x)).register_hook(second_pass)
    return net[4:](hidden).square().mean()


def hands_on(net, x):
    """The hook only continues into a graph that forward has made."""
    loss = net(x).square().mean()
    (leaf := loss.detach().requires_grad_()).register_hook(loss.backward)
    return leaf


LOSSES = {
    "cached": cached,
    "after accumulation": lambda net, x: cached(net, x, "register_post_accumulate_grad_hook"),
    "scaled": lambda net, x: cached(net, x) / 4,
    "two": lambda net, x: cached(net, x) + cached(net, x.flip(0)),
    "beside another loss": lambda net, x: net(x).square().mean() + cached(net, x),
    "midway": midway,
    "hands on": hands_on,
}


def inside(loss_of):
    def job(net, limit):
        with limit:
            loss_of(net, torch.randn(512, 32)).backward()

    return job


@pytest.mark.slow_but_first
@pytest.mark.parametrize("job", [stepping, inside])
@pytest.mark.parametrize("name", LOSSES)
def test_the_budget_holds(name, job):
    assert_holds(job(LOSSES[name]), 0.65)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("budget", ["min", "auto"])
@pytest.mark.parametrize("name", ["cached", "midway"])
def test_a_budget_that_is_no_size(name, budget):
    jobs = [stepping(LOSSES[name])] * 4
    want, eager = train_on(jobs, contextlib.nullcontext())
    got, peaks = train_on(jobs, limit := within(budget))
    assert differences(want, got, tolerance=0) == [] and limit.plan is not None
    assert budget == "auto" or max(peaks) < 0.65 * max(eager)


def test_the_hooks_work_is_planned():
    assert recomputed(assert_holds(stepping(cached), 0.65, steps=4).plan)


def test_a_planned_module_governs_its_hook():
    class Cached(nn.Sequential):
        def forward(self, x):
            return cached(self[0], x)

    def step(module, net):
        torch.manual_seed(0)
        return peak_bytes(lambda: module(x).backward()), snapshot(net, ())

    x, net = rows(), Cached(network())
    eager, want = step(net, net)
    planned = solve(net, int(0.65 * eager), mode="live")
    for _ in range(3):
        net.zero_grad()
        peak, got = step(planned, net)
        assert differences(want, got, tolerance=0) == [] and peak <= 0.65 * eager


def test_a_second_backward_is_governed_too():
    x = rows()  # that backward is a step of its own, which counts nothing of the first

    def job(net, limit):
        with limit:
            loss = cached(net, x)
        loss.backward()
        net.zero_grad()
        loss.backward()

    assert_holds(job, 0.65)


def test_a_hook_that_cannot_fit_raises_before_any_gradient():
    net, x = network(), rows(8192)
    with within("100KiB"):
        loss = torch.zeros((), requires_grad=True)
        loss.register_hook(torch.enable_grad()(lambda _: net(x).sum().backward()))
    with pytest.raises(BudgetError):
        loss.backward()
    assert all(each.grad is None for each in net.parameters())


@pytest.mark.slow_but_first
@pytest.mark.parametrize("end", ["backward", "failure", "nothing"])
@pytest.mark.parametrize("loss_of", [cached, midway])
def test_nothing_stays_patched(loss_of, end):
    def state():
        return *torchs_state(), torch.Tensor.register_hook, torch.enable_grad.__enter__

    gc.collect()
    net, limit, before = mlp(), within("700KiB"), state()
    gc.disable()
    try:
        with limit:
            loss = loss_of(net, rows())
        if end == "backward":
            loss.backward()
            assert state() == before
        elif end == "failure":
            net[2].register_forward_hook(fail)
            with pytest.raises(Failure):
                loss.backward()
        del loss
        assert state() == before
    finally:
        gc.enable()


@pytest.mark.slow_but_first
@pytest.mark.cuda
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", ["cached", "midway", "hands on"])
def test_on_autograds_thread(name, is_inside):
    net, x = mlp(10, 256).cuda(), torch.randn(16384, 256, device="cuda")

    def step(limit):
        with limit:
            loss = LOSSES[name](net, x)
            if is_inside:
                return loss.backward()
        loss.backward()

    def peak(limit):
        net.zero_grad()
        return peak_bytes(lambda: step(limit), "cuda")

    budget = int(0.65 * min(peak(contextlib.nullcontext()) for _ in range(2)))
    limit = within(budget)
    assert max(peak(limit) for _ in range(3)) <= budget


def test_a_graph_that_awaits_its_backward_and_a_live_step_both_see_their_hooks():
    class Two(nn.Sequential):
        def forward(self, x):
            return (hidden := super().forward(x)), hidden.square().mean()

    def features_gradient(module):
        seen, (hidden, loss) = [], module(x)
        assert_holds(stepping(cached), 0.65)
        hidden.register_hook(seen.append)
        loss.backward()
        return seen

    x, net = rows(), Two(mlp())
    (want,), (got,) = map(features_gradient, (net, solve(net, "90%", mode="auto")))
    assert torch.equal(want, got)


@pytest.mark.parametrize("name", ["register_hook", "retain_grad"])
def test_a_capture_sees_a_hook_while_another_graph_awaits_its_backward(name):
    class Hooking(nn.Sequential):
        def forward(self, x):
            hidden = super().forward(x)
            hidden.retain_grad() if name == "retain_grad" else hidden.register_hook(torch.neg)
            return hidden.square().mean()

    class Two(nn.Sequential):
        def forward(self, x):
            return (hidden := super().forward(x)), hidden.square().mean()

    _, loss = solve(Two(mlp()), "1GiB", mode="auto")(rows())
    with pytest.raises(UnsupportedError, match=r"a hook on a tensor|retain_grad"):
        solve(Hooking(mlp()), "90%")(rows())
    loss.backward()
