"""A language model whose logits do not fit, and a loop that holds a loss on them against eager."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import peak_bytes, snapshot, within
from tests.tiles.helpers import assert_rounds_like_eager

CLASSES, LENGTH = 1024, 400
LOGITS_BYTES = 2 * LENGTH * CLASSES * 4
BUDGET = LOGITS_BYTES // 2


class Net(nn.Module):
    def __init__(self, is_tied=False, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(CLASSES, width), nn.Linear(width, CLASSES)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width)) for _ in range(2)
        )
        if is_tied:
            self.head.weight = self.embed.weight

    def hidden(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return x

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def tokens(length=LENGTH):
    generator = torch.Generator().manual_seed(length)
    drawn = torch.randint(CLASSES, (2, length), generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def shifted(net, x):
    return entropy(net(x)[:, :-1], x[:, 1:])


def step(net, loss, limit, x):
    """`loss(net, x)` gives the loss, or a tuple that begins with it."""
    with limit:
        found = loss(net, x)
    (0.7 * (found[0] if isinstance(found, tuple) else found)).backward()
    return found


def seen(net, loss, limit, lengths):
    net, found = copy.deepcopy(net), []
    for length in lengths:
        net.zero_grad()
        found.append(snapshot(net, step(net, loss, limit, tokens(length))))
    return found


def assert_is_tiled(loss, net=None, budget=BUDGET, lengths=(LENGTH,)):
    """It rounds as eager does, and another limit's first step stays within the budget."""
    net, limit, plainly = net or Net(), within(budget), contextlib.nullcontext()
    runs = (copy.deepcopy(net).double(), plainly), (net, plainly), (net, limit)
    for found in zip(*(seen(own, loss, each, lengths) for own, each in runs), strict=True):
        assert_rounds_like_eager(*found)
    assert not limit.plan.exact
    # Its kernels have been measured by now, which the profiler would take for frees.
    assert peak_bytes(lambda: step(net, loss, within(budget), tokens(lengths[0]))) <= budget
    return limit
