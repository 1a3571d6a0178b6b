"""Networks in blocks, and a loop that holds them against eager."""

import contextlib
import copy
import ctypes

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import differences, rows, snapshot, within


class Doubled(torch.autograd.Function):
    """`2 * a * b`, by a kernel that no dispatch mode sees."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        product, result = a * b, torch.empty_like(a)
        pointers = result.data_ptr(), product.data_ptr(), a.data_ptr(), b.data_ptr()
        if a.is_cpu:
            ctypes.memmove(*pointers[:2], a.nbytes)
        return result.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return 2 * gradient * b, 2 * gradient * a


class Layer(nn.Module):
    def __init__(self, width=32, mix=torch.mul, norm=nn.LayerNorm, dropout=0.1):
        super().__init__()
        self.norm, self.mix, self.scale, self.dropout = norm(width), mix, 0.5, dropout
        self.up, self.gate = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x, memory):
        normed = self.norm(x)
        hidden = self.mix(F.gelu(self.up(normed)), self.gate(normed * memory))
        hidden = F.dropout(hidden, self.dropout, self.training)
        return x + self.scale * self.down(hidden) * memory.tanh()


class SelfCheckpointing(Layer):
    def forward(self, x, memory):
        return checkpoint(super().forward, x, memory, use_reentrant=False)


class PartlyCheckpointing(Layer):
    def forward(self, x, memory):
        return checkpoint(super().forward, x.sin(), memory, use_reentrant=False).tanh() + x


WAYS = {
    "plain": lambda layer, *args: layer(*args),
    "checkpoint": lambda layer, *args: checkpoint(layer, *args, use_reentrant=False),
    "closure": lambda layer, x, m: checkpoint(lambda h: layer(h, m).sin(), x, use_reentrant=False),
}


class Stack(nn.Module):
    """Each layer reads the same `memory`, as a decoder's do."""

    def __init__(self, way="plain", depth=8, width=32, kind=Layer, **options):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.first = way, nn.Linear(width, width)
        self.layers = nn.ModuleList(kind(width, **options) for _ in range(depth))

    def forward(self, x):
        x = self.first(x)
        memory = x.cos()
        for layer in self.layers:
            x = WAYS[self.way](layer, x, memory)
        return (x * memory).float().square().mean()


KINDS = {
    "layers": Stack,
    "checkpoints": lambda **options: Stack("checkpoint", **options),
    "closures": lambda **options: Stack("closure", **options),
    "own checkpoints": lambda **options: Stack(kind=SelfCheckpointing, **options),
    "checkpointed parts": lambda **options: Stack(kind=PartlyCheckpointing, **options),
}


def plainly(net, limit, x, step):
    with limit:
        loss = net(x)
    loss.backward()
    return loss


def assert_trains_like_eager(
    net, job=plainly, budget="5MiB", lengths=(256, 256, 256, 200), tolerance=0
):
    """`job(net, limit, x, step)` runs one step. Gives the limit."""
    seen = []
    for limit in contextlib.nullcontext(), within(budget):
        own, found = copy.deepcopy(net), {}
        torch.manual_seed(1)
        for step, length in enumerate(lengths):
            own.zero_grad()
            result = job(own, limit, rows(length), step)
            found |= {(step, name): each for name, each in snapshot(own, result).items()}
        seen.append(found)
    assert (wrong := differences(*seen, tolerance)) == [], wrong
    return limit
