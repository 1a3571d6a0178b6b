import copy

import pytest
import torch
from torch import nn

from checkmate_py import CheckmateError, checkpoint_sequential
from tests.regions.helpers import count_runs, seen_after
from tests.support import differences, mlp, rows, step_peak, train_step


class Chain(nn.Module):
    def __init__(self, layers, segments=None, wrap=lambda layers: layers):
        super().__init__()
        self.layers, self.segments, self.wrap = layers, segments, wrap

    def forward(self, x):
        if self.segments is not None:
            return checkpoint_sequential(self.wrap(self.layers), self.segments, x)
        for layer in self.layers:
            x = layer(x)
        return x


def assert_like_eager(layers, segments, x, use=train_step, **options):
    want = seen_after(Chain(copy.deepcopy(layers)), (x,), use)
    got = seen_after(Chain(copy.deepcopy(layers), segments, **options), (x,), use)
    assert differences(want, got, tolerance=0) == []


class Averaging(nn.Module):
    """Replaces its buffers, and draws from a generator of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(32))
        self.register_buffer("scale", torch.ones(32))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean(0)
        self.scale.data = 0.9 * self.scale
        return (x + self.mean + self.scale).sin() * torch.rand(x.shape, generator=self.generator)


def awkward():
    torch.manual_seed(0)
    shared = nn.BatchNorm1d(32)
    return nn.Sequential(
        nn.Linear(32, 32),
        shared,
        nn.LeakyReLU(0.5, inplace=True),
        nn.Dropout(),
        Averaging(),
        shared,
        nn.Identity(),
        nn.ELU(inplace=True),
    )


@pytest.mark.parametrize("segments", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("wrap", [lambda s: s, nn.ModuleList, lambda s: [m.forward for m in s]])
def test_it_gives_eagers_results_and_moves_statistics_once(segments, wrap):
    assert_like_eager(awkward(), segments, rows(8), wrap=wrap)


def test_modules_hidden_in_closures_move_their_statistics_once():
    layers = mlp(3, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout()])
    assert_like_eager(layers, 3, rows(8), wrap=lambda s: [lambda x, m=m: m(x) for m in s])


def test_the_last_segment_may_edit_what_an_earlier_one_keeps():
    class Peek(nn.Module):
        def forward(self, x):
            return x, (x + 1).sin()

    class Edit(nn.Module):
        def forward(self, pair):
            return pair[0].mul_(2) + pair[1]

    assert_like_eager(nn.Sequential(nn.Linear(32, 32), Peek(), Edit()), 3, rows(8))


def test_autograd_grad_and_create_graph():
    def use(module, x):
        (gradient,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(module.parameters()))

    assert_like_eager(awkward(), 4, rows(8, requires_grad=True), use)


def test_a_segment_may_take_a_gradient_itself():
    class Force(nn.Module):
        def forward(self, x):
            return torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)[0]

    assert_like_eager(nn.Sequential(nn.Linear(32, 32), Force(), nn.Tanh()), 3, rows(8))


def test_a_lazy_module_makes_its_weights_on_the_first_call():
    def use(module, x):
        return [train_step(module, x) for _ in range(2)]

    assert_like_eager(
        nn.Sequential(*mlp(1), nn.LazyLinear(8), nn.Dropout(), nn.Tanh()), 4, rows(8), use
    )


def test_the_segments_are_torchs_and_the_last_runs_once():
    model = mlp(8)
    runs = count_runs(model)
    checkpoint_sequential(model, 3, rows(4), use_reentrant=False).sum().backward()
    assert list(runs.values()) == [2, 2, 2, 2, 1, 1, 1, 1]


def test_it_lowers_the_peak():
    assert step_peak(Chain(mlp(16), 4), rows(2048)) < 0.45 * step_peak(mlp(16), rows(2048))


def test_without_preserve_rng_state_a_rerun_draws_anew():
    x = torch.ones(1000, requires_grad=True)
    result = checkpoint_sequential([nn.Dropout(), torch.clone], 2, x, preserve_rng_state=False)
    result.sum().backward()
    assert not torch.equal(x.grad, result)


@pytest.mark.parametrize("second", [lambda x: x.sin().sin(), lambda x: x[:2].sin(), torch.clone])
def test_a_rerun_that_takes_another_path_is_an_error(second):
    paths = iter([torch.sin, second])
    result = checkpoint_sequential([lambda x: next(paths)(x), torch.sum], 2, rows(4, 4, True))
    with pytest.raises(CheckmateError, match="same path"):
        result.backward()


@pytest.mark.parametrize(
    ("functions", "segments", "options", "named"),
    [
        (mlp(2), 3, {}, "segments"),
        (mlp(2), 0, {}, "segments"),
        (mlp(2), 1.5, {}, "segments"),
        ([], 1, {}, "segments"),
        (mlp(2), 2, {"use_reentrant": True}, "use_reentrant"),
        (nn.ReLU(), 1, {}, "functions"),
        ([nn.ReLU(), 3], 1, {}, r"functions\[1\]"),
    ],
)
def test_a_bad_argument_is_named(functions, segments, options, named):
    with pytest.raises(CheckmateError, match=named):
        checkpoint_sequential(functions, segments, rows(4), **options)
