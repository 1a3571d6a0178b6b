"""What forward does besides computing: each effect is repeated, or refused by name."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from checkmate_py import UnsupportedError
from tests.support import assert_like_eager, mlp, rows, solve, train_step

pytestmark = pytest.mark.usefixtures("brief_annealing")

CALLS = []


class Net(nn.Module):
    """An MLP, with `extra(self, hidden)` in its middle."""

    def __init__(self, extra, **attributes):
        super().__init__()
        self.first, self.second = mlp(4), mlp(4)
        self.extra = extra
        self.register_buffer("average", torch.ones(32))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.second(self.extra(self, self.first(x)))


def three_steps(module, x):
    return [train_step(module, x + step) for step in range(3)]


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.sign() * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight / (1 + x * x), (gradient * x).sum(0)


surrogate = Surrogate.apply


def read_then_update(self, h):
    result = torch.tanh(h - self.average)
    self.average.lerp_(h.detach().mean(0), 0.5)
    return result


def rebind_buffer(self, h):
    self.average = 0.5 * self.average + h.detach().mean(0)
    return h * self.average


def update_through_data(self, h):
    self.average.data.mul_(0.9)
    return (h + self.average).sin()


def fill_cache_once(self, h):
    if self.cache is None:
        self.cache = torch.arange(32.0)
    return h + self.cache


def edit_slices(self, h):
    h = h * 2
    h[:, :8].mul_(0.5)
    h[0] = 1.0
    return h.t().relu_().t()


def no_grad_part(self, h):
    with torch.no_grad():
        scale = h.abs().mean()
    return h / scale


def branch_on_positions(self, h):
    return h * 2 if (torch.arange(h.shape[0]).diff() == 1).all() else h


def own_gradient(self, h):
    (slope,) = torch.autograd.grad(h.tanh().sum(), h, create_graph=True)
    return h + slope


HONOURED = {
    "buffer read then updated": Net(read_then_update),
    "buffer rebound": Net(rebind_buffer),
    "buffer updated through .data": Net(update_through_data),
    "cache filled once": Net(fill_cache_once, cache=None),
    "slices edited": Net(edit_slices),
    "no_grad inside": Net(no_grad_part),
    "constant edited": Net(lambda self, h: h * torch.tensor([2.0] * 32).add_(1)),
    "branch on positions": Net(branch_on_positions),
    "autograd.grad inside": Net(own_gradient),
    "noise": Net(lambda self, h: h * torch.rand_like(h) + torch.randn(32)),
    "feature dropout": Net(lambda self, h: F.dropout1d(h[:, :, None], 0.3)[:, :, 0]),
    "dropout in place": Net(lambda self, h: F.dropout(h * 2, 0.3, inplace=True)),
    "alpha dropout": Net(lambda self, h: F.alpha_dropout(h, 0.3, training=True)),
    "rrelu": Net(lambda self, h: F.rrelu(h, training=True)),
    "custom function": Net(
        lambda self, h: Surrogate.apply(h, self.gain), gain=nn.Parameter(torch.rand(32))
    ),
    "bound custom function": Net(
        lambda self, h: surrogate(h, self.gain), gain=nn.Parameter(torch.rand(32))
    ),
    "checkpoint": Net(lambda self, h: checkpoint(self.first, h, use_reentrant=False)),
    "reentrant checkpoint": Net(
        lambda self, h: checkpoint(self.inner, h, use_reentrant=True), inner=mlp(2)
    ),
    "spectral norm": Net(
        lambda self, h: self.inner(h),
        inner=nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
    ),
    "hooked spectral norm": Net(
        lambda self, h: self.inner(h), inner=nn.utils.spectral_norm(nn.Linear(32, 32))
    ),
    "instance norm": Net(
        lambda self, h: self.inner(h.t()[None])[0].t(),
        inner=nn.InstanceNorm1d(32, track_running_stats=True),
    ),
    "lstm": Net(
        lambda self, h: self.inner(h.view(64, 8, 32))[0].flatten(0, 1), inner=nn.LSTM(32, 32)
    ),
    "gru": Net(
        lambda self, h: self.inner(h.view(4, 128, 32))[0].flatten(0, 1), inner=nn.GRU(32, 32)
    ),
    "attention": Net(
        lambda self, h: self.inner(h.view(16, 32, 32)).flatten(0, 1),
        inner=nn.TransformerEncoderLayer(32, 2, 64),
    ),
    "complex": Net(lambda self, h: torch.fft.irfft(torch.fft.rfft(h).conj() * 1j)),
    "sort and gather": Net(lambda self, h: h.sort(1).values + h.gather(1, h.argsort(1))),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("name", HONOURED)
def test_the_effect_is_repeated(name):
    assert_like_eager(HONOURED[name], (rows(),), three_steps, "min", time_limit=0.5)


def test_a_generator_of_the_modules_own_moves_as_in_eager():
    def noisy(self, h):
        return (h * torch.rand(h.shape, generator=self.generator)).sin()

    def use(module, x):
        return three_steps(module, x), module.generator.get_state()

    assert_like_eager(Net(noisy, generator=torch.Generator()), (rows(),), use, "min")


def test_an_attribute_that_forward_sets_can_join_the_loss():
    def keep(self, h):
        self.penalty = h.abs().mean()
        return h

    def use(module, x):
        for _ in range(2):
            (module(x).square().mean() + module.penalty).backward()
        return module.penalty

    assert_like_eager(Net(keep), (rows(),), use)


@pytest.mark.parametrize("tracked", [False, True])
def test_an_input_edited_in_place_is_edited(tracked):
    def use(module, x):
        edited = x * 2
        (module(edited).sum() + edited.square().sum()).backward()
        return edited

    assert_like_eager(
        nn.Sequential(nn.ELU(inplace=True), mlp()), (rows(requires_grad=tracked),), use
    )


def count(self, h):
    self.steps += 1
    return h


def reseed(self, h):
    torch.manual_seed(0)
    return h + torch.rand(32)


def fork(self, h):
    with torch.random.fork_rng(devices=[]):
        return h + torch.rand(32)


def swallow(self, h):
    try:
        return h * h.max().item()
    except Exception:
        return h


REFUSED = {
    "reads a tensor's value": [
        Net(lambda self, h: h if h.sum() > 0 else -h),
        Net(lambda self, h: h * self.average[0].item()),
        Net(lambda self, h: h * h.tolist()[0][0]),
        Net(lambda self, h: torch.from_numpy(h.detach().numpy())),
        Net(lambda self, h: h if torch.rand(()) < 0.5 else -h),
        Net(swallow),
    ],
    "depends on tensor values": [Net(lambda self, h: h[h[:, 0] > 0])],
    "Python's random": [Net(lambda self, h: h * random.random())],
    "NumPy": [Net(lambda self, h: h * np.random.rand())],
    "random numbers from": [
        Net(lambda self, h: h * self.rng.random(), rng=np.random.default_rng())
    ],
    "seeds or rewinds": [Net(reseed), Net(fork)],
    "neither an attribute": [Net(lambda self, h: h * torch.rand(32, generator=torch.Generator()))],
    "changes Net.steps": [Net(count, steps=0)],
    "changes Net.log": [Net(lambda self, h: self.log.append(h) or h, log=[])],
    "changes CALLS": [Net(lambda self, h: CALLS.append(1) or h)],
    "hook on a tensor": [Net(lambda self, h: h.register_hook(print) and h)],
    "into a buffer": [Net(lambda self, h: h + self.average.add_(h.mean(0)))],
    "lazy module": [Net(lambda self, h: F.linear(h, self.inner.weight), inner=nn.LazyLinear(32))],
}


@pytest.mark.parametrize(
    ("cause", "module"), [(cause, each) for cause, nets in REFUSED.items() for each in nets]
)
def test_the_effect_is_refused_and_undone(cause, module):
    before = dict(vars(module)), random.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(UnsupportedError, match=cause):
        solve(module, "80%", rows())
    assert before == (vars(module), random.getstate(), torch.get_rng_state().tolist())
    assert not CALLS and not getattr(module, "log", None)


def test_a_refusal_names_the_users_line_and_a_way_round():
    with pytest.raises(
        UnsupportedError, match=r"test_effects\.py, line \d+: .*h\.sum.*torch\.where"
    ):
        solve(REFUSED["reads a tensor's value"][0], "80%", rows())


def test_a_submodules_hook_is_refused_even_if_added_later():
    module = mlp()
    planned = solve(module, "80%", rows())
    handle = module[2].register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="'2' has a hook"):
        planned(rows())
    handle.remove()
    assert torch.equal(planned(rows()), module(rows()))


def test_hooks_on_the_planned_module_and_on_parameters_fire_once_a_step():
    def use(module, x):
        fired = []
        module.register_forward_pre_hook(lambda _, args: fired.append("pre") or (args[0] * 2,))
        module.register_forward_hook(lambda _, args, out: fired.append("post") or out + 1)
        module[0][0].weight.register_hook(lambda gradient: fired.append("grad") or gradient * 3)
        return three_steps(module, x), fired

    assert_like_eager(mlp(), (rows(),), use)


def test_an_argument_that_forward_changes_is_refused():
    class Appends(nn.Linear):
        def forward(self, x, history):
            history.append(x)
            return super().forward(x)

    with pytest.raises(UnsupportedError, match="that it was passed"):
        solve(Appends(32, 32), "100%", rows(), [])
