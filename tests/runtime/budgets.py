"""Networks and measures for the tests of steps with several forwards or several backwards."""

import copy

from torch import nn

from tests.support import Function, mlp, peak_bytes, rows, solve


def noisy(depth=8):
    return mlp(depth, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout(0.2)])


def scalar(body):
    return Function(lambda body, x: body(x).square().mean(), body)


def size_of(module, budget, *inputs):
    """What a share or "min" comes to."""
    return solve(copy.deepcopy(module), budget, *inputs).plan.budget_bytes


def peaks(planned, step, steps=3):
    found = []
    for _ in range(steps):
        planned.zero_grad()
        found.append(peak_bytes(step))
    return found


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(16)
        self.register_buffer("memory", rows())

    def forward(self, x):
        loss = self.body(x + self.memory).square().mean()
        self.memory.copy_(x)
        return loss
