"""A plan is used only for calls that it is valid for."""

import types
import warnings

import pytest
import torch
from torch import nn

from checkmate_py import BudgetError
from checkmate_py.runtime import graphs
from checkmate_py.runtime.planned import runner_of
from tests.support import (
    assert_like_eager,
    mlp,
    recomputed,
    rows,
    same_bits,
    solve,
    step_peak,
    train_step,
)

pytestmark = [pytest.mark.each_device, pytest.mark.usefixtures("brief_annealing")]


class Configurable(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.body = mlp(5, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout(0.1)])
        self.temperature, self.config = 2.0, types.SimpleNamespace(scales=[1.0], shift={"by": 0})
        self.table, self.activation = torch.ones(32), torch.tanh
        self.register_parameter("bias", None)

    def forward(self, x, other=None, *, mode="sum"):
        h = self.body(x) * self.table * self.gain / self.temperature
        h = self.activation(h * self.config.scales[0] + self.config.shift["by"])
        h = h if self.bias is None else h + self.bias
        h = h if other is None else h * other
        return h.sum(0) if mode == "sum" else h.mean(0)


def tie(net):
    net.body[1][0].weight = net.body[0][0].weight


CHANGES = {
    "attribute": lambda net: setattr(net, "temperature", 0.5),
    "class attribute shadowed": lambda net: setattr(net, "gain", 3.0),
    "list in a config": lambda net: net.config.scales.__setitem__(0, 2.0),
    "dict in a config": lambda net: net.config.shift.update(by=1),
    "function": lambda net: setattr(net, "activation", torch.sin),
    "plain tensor replaced": lambda net: setattr(net, "table", torch.arange(32.0)),
    "plain tensor reshaped": lambda net: setattr(net, "table", torch.full((1,), 2.0)),
    "one submodule's mode": lambda net: net.body[1][2].eval(),
    "dropout rate": lambda net: setattr(net.body[1][3], "p", 0.6),
    "parameter replaced": lambda net: setattr(
        net.body[0][0], "weight", nn.Parameter(torch.eye(32))
    ),
    "parameter added": lambda net: setattr(net, "bias", nn.Parameter(torch.ones(32))),
    "parameter's data swapped": lambda net: setattr(
        net.body[0][0].weight, "data", torch.eye(32).t()
    ),
    "parameters tied": tie,
    "parameters frozen": lambda net: net.body[:2].requires_grad_(False),
    "submodule replaced": lambda net: net.body[1].__setitem__(1, nn.Tanh()),
    "submodule appended": lambda net: net.body.append(nn.Softplus()),
    "submodule's forward replaced": lambda net: setattr(net.body[1][1], "forward", torch.cos),
    "parametrized": lambda net: nn.utils.parametrizations.weight_norm(net.body[1][0]),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_module_is_honoured(change):
    def use(module, x):
        before = train_step(module, x)
        CHANGES[change](module)
        return before, train_step(module, x)

    assert_like_eager(Configurable(), (rows(),), use)


CALLS = {
    "strides": lambda net, x: net(x.t().contiguous().t()),
    "offset": lambda net, x: net(torch.cat([x, x * 2])[len(x) :]),
    "requires_grad": lambda net, x: net(x.requires_grad_()),
    "dtype": lambda net, x: net.double()(x[:128].double()),
    "keyword": lambda net, x: net(x, mode="mean"),
    "number": lambda net, x: net(x, 2) + net(x, 2.5) + net(x, True),
    "aliased inputs": lambda net, x: net(x, x) + net(x, x + 1),
    "a weight as input": lambda net, x: net(x, net.body[0][0].bias) + net(x, x[0].requires_grad_()),
    "autocast": lambda net, x: torch.autocast(x.device.type, torch.bfloat16)(net)(x),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("call", CALLS)
def test_another_kind_of_call_is_honoured(call):
    def use(module, x):
        before, after = train_step(module, x), CALLS[call](module, x)
        after.float().square().sum().backward()
        return before, after

    # Two graphs before one backward each sum their own gradients of a weight, unlike eager.
    tolerance = 1e-5 if call == "a weight as input" else 0
    assert_like_eager(Configurable(), (rows(),), use, tolerance=tolerance)


def test_inputs_that_share_an_edited_storage_are_honoured():
    class Edits(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x, y):
            h = self.body(y.sin())
            x.add_(1)
            return h * y.cos()

    def use(module, x):
        return train_step(module, x.clone(), x.clone()), train_step(module, x, x[:])

    assert_like_eager(Edits(), (rows(),), use, "min")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_original_runs_without_grad(mode):
    module = mlp()
    planned = solve(module, "1 KiB")
    with mode():
        assert same_bits(planned(rows()), module(rows()))
    assert planned.plan is None


@pytest.mark.slow
def test_replanning_warns_once_and_the_cache_is_bounded():
    module = Configurable()
    planned = solve(module, "1GiB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(12):
            module.temperature = 1.0 + step
            train_step(planned, rows(8))
    assert ["Configurable.temperature" in str(each.message) for each in caught] == [True]
    assert len(runner_of(planned).graphs._entries) == graphs._MOST_CAPTURES


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, 32)
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, tokens):
        length = tokens.shape[1]
        h = self.layers(self.embed(tokens) + torch.arange(length)[:, None] / length)
        return (h * 2 if length > 40 else h).square().sum(-1).mean(), length


def tokens(batch, length):
    generator = torch.Generator().manual_seed(length)
    drawn = torch.randint(50, (batch, length), generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())


@pytest.mark.slow
def test_new_sizes_give_eagers_results():
    sizes = [(8, 32), (8, 30), (8, 17), (8, 41), (3, 20), (1, 9), (8, 1), (8, 32), (5, 50)]

    def use(module):
        return [train_step(module, tokens(*size)) for size in sizes]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "checkmate_py has planned")
        assert_like_eager(Sequence(), (), use, tolerance=0)


@pytest.mark.slow
def test_new_lengths_need_no_capture_and_keep_the_same_bytes(monkeypatch):
    planned = solve(Sequence(), "60%", tokens(8, 36))
    budget = planned.plan.budget_bytes
    train_step(planned, tokens(8, 35))
    monkeypatch.delattr(graphs, "capture")
    searches = runner_of(planned).planner.request.known.searches
    for length in (34, 32, 28, 8):
        assert step_peak(planned, tokens(8, length)) <= planned.plan.budget_bytes == budget
        assert bool(recomputed(planned.plan)) == (length > 8)
    assert runner_of(planned).planner.request.known.searches == searches
    assert step_peak(planned, tokens(8, 40)) <= budget
    assert runner_of(planned).planner.request.known.searches == searches + 1


def test_a_batch_too_large_for_the_budget_is_refused_and_the_module_lives_on():
    planned = solve(mlp(), "80%", rows())
    with pytest.raises(BudgetError):
        planned(rows(8192))
    assert step_peak(planned, rows()) <= planned.plan.budget_bytes


def test_a_branch_on_positions_is_asked_again_at_each_size():
    class Branches(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if torch.arange(x.shape[0]).sum() > 30 else 3)

    def use(module):
        return [train_step(module, rows(count)) for count in (12, 11, 10, 6, 5, 13)]

    assert_like_eager(Branches(32, 32), (), use, "1GiB")


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"scale_factor": (1.7, 0.6), "mode": "bilinear"},
        {"size": 5, "mode": "bicubic", "align_corners": True},
    ],
)
def test_resizing_leaves_sizes_free(options):
    def use(module):
        return [
            train_step(module, torch.randn(side - 4, 2, side, side)) for side in (14, 13, 12, 9)
        ]

    module = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Upsample(**options))
    planned = assert_like_eager(module, (), use, "1GiB", tolerance=0)
    assert len(runner_of(planned).graphs._entries) == 2
