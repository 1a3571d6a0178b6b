"""Batches and losses at the edge of what tiles cover."""

import torch
import torch.nn.functional as F

from tests.support import Function, solve, step_peak
from tests.tiles.helpers import (
    LOGITS_BYTES,
    Language,
    assert_rounds_like_eager,
    loops,
    seen,
    tokens,
)

BUDGET = LOGITS_BYTES // 2


class Custom(Language):
    def __init__(self, loss_of):
        super().__init__()
        self.loss_of = loss_of

    def forward(self, given):
        return self.loss_of(self.head(self.embed(given)), given)


def entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def test_an_empty_batch_after_a_tiled_one():
    planned = solve(Custom(entropy), BUDGET, time_limit=0.5)
    for length, batch in (150, 2), (0, 2), (150, 0):
        loss = planned(tokens(length, batch))
        loss.backward()
        assert bool(loss) == bool(length * batch) != planned.plan.exact


def test_a_sum_has_few_terms():
    module, given = Custom(entropy), tokens(4000, 1) % 3
    planned = solve(module, "min", given, exact=False, time_limit=0.5)
    adding = [each for each in loops(planned.plan) if any(p.is_sum for p in each.op.products)]
    assert adding and all(each.op.extent(()) <= 256 * each.args[0] for each in adding)


def test_a_tail_of_fixed_length_is_tiled_at_each_length():
    planned = solve(Custom(lambda z, y: entropy(z[:, -80:], y[:, -80:])), BUDGET, time_limit=0.5)
    for length in 150, 120:
        assert step_peak(planned, tokens(length)) <= BUDGET and not planned.plan.exact


def test_shifted_logits_with_a_second_reader():
    module = Custom(lambda z, y: entropy(z[:, :-1], y[:, 1:]) + z.logsumexp(-1).square().sum())
    args = (tokens(),)
    tiled = seen(module, args, lambda each: solve(each, BUDGET, time_limit=0.5))
    assert_rounds_like_eager(seen(module, args, dtype=torch.float64), seen(module, args), tiled)


def test_a_step_whose_like_calls_make_different_results_has_a_floor():
    def forward(layers, x):
        for layer in layers:
            output, state = layer(x)
            x = x + output
        return x, state

    layers = torch.nn.ModuleList(torch.nn.LSTM(16, 16, batch_first=True) for _ in range(6))
    module, x = Function(forward, layers), torch.randn(256, 4, 16)
    budget = int(0.8 * step_peak(module, x))
    assert step_peak(solve(module, budget, x, time_limit=0.5), x) <= budget
