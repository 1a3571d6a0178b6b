"""Steps that users have reported too large: edges, experts, and logits that are split."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Function, differences, solve, step_peak
from tests.tiles.helpers import assert_rounds_like_eager, loops, names_inside, seen


def assert_is_tiled(module, args, share, *names):
    budget = int(share * step_peak(module, *args))
    planned = []

    def plan(own):
        planned.append(solve(own, budget))
        return planned[0]

    true = seen(module, args, dtype=torch.float64)
    assert_rounds_like_eager(true, seen(module, args), seen(module, args, plan))
    assert set(names) <= {name for each in loops(planned[0].plan) for name in names_inside(each)}
    assert step_peak(planned[0], *args) <= budget


SUMS = {
    "index_add": lambda x, to, messages: torch.zeros_like(x).index_add_(0, to, messages),
    "scatter_add": lambda x, to, messages: x.scatter_add(0, to[:, None].expand(-1, 16), messages),
    "index_put": lambda x, to, messages: x.index_put((to,), messages, accumulate=True),
}


@pytest.mark.parametrize("add_up", SUMS.values(), ids=SUMS)
def test_the_messages_of_a_graph_network_never_exist(add_up):
    def forward(first, message, x, edges):
        x = first(x)
        for _ in range(2):
            ends = torch.cat([x[edges[0]], x.index_select(0, edges[1])], 1)
            x = add_up(x, edges[1], message(ends)).tanh()
        return x.square().mean()

    torch.manual_seed(0)
    message = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 16))
    args = torch.randn(200, 16), torch.randint(200, (2, 8000))
    assert_is_tiled(Function(forward, nn.Linear(16, 16), message), args, 0.1, "spread")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4, 16, 512) / 4)
        self.down = nn.Parameter(torch.randn(4, 512, 16) / 20)

    def forward(self, x, ends):
        inner = F.silu(torch._grouped_mm(x, self.up, ends))
        return torch._grouped_mm(inner, self.down, ends).square().mean()


@pytest.mark.parametrize("ends", [[100, 1000, 1003, 2048], [0, 7, 7, 2048]])
def test_the_inner_tensors_of_experts_never_exist(ends):
    torch.manual_seed(0)
    module, args = Experts(), (torch.randn(2048, 16), torch.tensor(ends, dtype=torch.int32))
    planned = solve(module, budget := step_peak(module, *args) // 5, *args)
    assert any("from_row" in names_inside(each) for each in loops(planned.plan))
    got = seen(module, args, lambda own: solve(own, budget))
    assert differences(seen(module, args), got, 1e-5) == []
    assert step_peak(planned, *args) <= budget


@pytest.mark.parametrize("split", [lambda z: z.chunk(2), lambda z: (z[:1], z[1:]), torch.unbind])
def test_logits_that_are_split_after_the_head(split):
    def forward(head, x, labels):
        parts = zip(split(head(x)), split(labels), strict=True)
        good, bad = (F.cross_entropy(z.flatten(0, -2), y.flatten()) for z, y in parts)
        return F.logsigmoid(good - 2 * bad)

    torch.manual_seed(0)
    args = torch.randn(2, 600, 8, requires_grad=True), torch.randint(512, (2, 600))
    assert_is_tiled(Function(forward, nn.Linear(8, 512)), args, 0.1, "_log_softmax")
