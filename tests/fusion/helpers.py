import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from checkmate_py.fusion.choosing import calls_in
from checkmate_py.ir.groups import Group
from tests.support import solve, step_peak
from tests.tiles.helpers import assert_rounds_like_eager, seen

fused = partial(solve, fuse=True, time_limit=0.5)


def groups(plan):
    solution = plan.solution
    calls = (call for call, _ in calls_in(solution.prepared.step, solution.sizes))
    return [call.op for call in calls if isinstance(call.op, Group)]


def check(module, args, budget="min", **options):
    """A fused step rounds like eager's and keeps to its peak. Gives its plan."""
    made = []

    def plan(module):
        made.append(fused(module, budget, **options))
        return made[0]

    assert_rounds_like_eager(
        seen(module, args, dtype=torch.float64), seen(module, args), seen(module, args, plan)
    )
    (planned,), args = made, copy.deepcopy(args)
    assert step_peak(planned, *args) <= planned.plan.peak_bytes <= planned.plan.budget_bytes
    assert planned.plan.fused and not planned.plan.exact
    return planned.plan


class Gated(nn.Module):
    """A decoder's MLPs, with their norms, dropout and loss."""

    def __init__(self, depth=3, rate=0.1, width=16, classes=64):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(classes, width), nn.Linear(width, classes)
        self.ups = nn.ModuleList(nn.Linear(width, 4 * width, False) for _ in range(depth))
        self.downs = nn.ModuleList(nn.Linear(2 * width, width, False) for _ in range(depth))
        self.rate = rate

    def forward(self, tokens):
        x = self.embed(tokens)
        for up, down in zip(self.ups, self.downs, strict=True):
            gate, value = up(x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).chunk(2, -1)
            x = x + F.dropout(down(F.silu(gate) * value), self.rate)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def tokens(length=96, classes=64):
    generator = torch.Generator().manual_seed(length)
    drawn = torch.randint(classes, (4, length), generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())


class Residual(nn.Module):
    def __init__(self, depth=2, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))
            for _ in range(depth)
        )

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = (block(x) + x).relu_()
        return x.square().mean()


def images(batch=4, size=12):
    generator = torch.Generator().manual_seed(batch)
    drawn = torch.randn(batch, 3, size, size, generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())
