"""Made-up data is valid at the first try, as a card needs, and is no kinder than real data."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkmate_py.costs import data, store
from checkmate_py.costs.kernel import Kernel
from tests.support import Function, assert_like_eager, mlp, rows, solve, step_peak

aten = torch.ops.aten


def integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def bag(mode):
    offsets = torch.tensor([0, 3, 3, 40])
    return lambda h, ids: F.embedding_bag(ids, h, offsets, mode=mode), integers(64, 50)


def asserts(h, count):
    torch._assert_async(count)
    return h


CASES = {
    "repeat_interleave": (
        lambda h, n: h.repeat_interleave(n, 0, output_size=96),
        torch.tensor([1, 2] * 32),
    ),
    "masked_scatter": (lambda h, m: h.masked_scatter(m, h[:2] * 2), torch.eye(64, 32).bool()),
    "masked_scatter by rows": (
        lambda h, m: h.masked_scatter(m[:, None], h[:4] * 2),
        torch.arange(64) < 4,
    ),
    "integer division": (lambda h, n: h * (7 // n + 7 % n), integers(5, 32) + 1),
    "assertion": (asserts, torch.tensor(3)),
    "index_put": (lambda h, i: h.index_put((i,), h[:9].sin(), accumulate=True), integers(64, 9)),
    "gather": (lambda h, i: h.gather(1, i.expand(64, 5)), integers(32, 1, 5)),
    **{f"bag {mode}": bag(mode) for mode in ("sum", "mean", "max")},
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_try_is_valid(name, monkeypatch):
    made_up = data.arguments
    monkeypatch.setattr(data, "arguments", lambda kernel, integer: made_up(kernel, 0))
    store.entries.clear()
    function, extra = CASES[name]
    module = Function(lambda net, x, extra: function(net(x), extra), mlp(1))
    planned = assert_like_eager(module, (rows(64), extra), budget="1GiB", tolerance=0)
    assert step_peak(planned, rows(64), extra) <= planned.plan.peak_bytes


def test_indices_are_spread_out():
    args = torch.empty(1000, 4), [torch.empty(500, dtype=torch.long)], torch.empty(500, 4), True
    (_, (indices,), *_), _ = data.arguments(Kernel.of(aten.index_put.default, args, {}))
    assert len(set(indices.tolist())) == 500 and indices.min() >= 0 and indices.max() < 1000


def test_a_set_of_distinct_values_stays_within_the_budget():
    ids, x = integers(1000, 4096), torch.randperm(65536)
    module = Function(lambda net, x: net(torch.ones(32)).sum() * torch.isin(x, ids).sum(), mlp(1))
    planned = solve(module, "min", x)
    assert step_peak(planned, x) <= planned.plan.peak_bytes


def test_a_large_weight_that_a_kernel_writes_is_not_the_real_one():
    def forward(net, x):
        with torch.no_grad():
            net.weight.mul_(0.5)
        return net(x)

    module = Function(forward, nn.Linear(512, 1024))
    before = module.parts[0].weight.clone()
    solve(module, "1GiB", rows(8, 512), costs="profile")
    assert torch.equal(module.parts[0].weight, before)
