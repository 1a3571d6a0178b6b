"""A model that is mostly weights, and a loop that holds its training against the plain run."""

import copy
import gc

import torch
from torch import nn

from tests.support import peak_bytes, rows, solve_auto

WIDTH, DEPTH = 128, 12


class Layer(nn.Module):
    def __init__(self, is_frozen, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.requires_grad_(not is_frozen)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    def __init__(self, is_frozen=False, width=WIDTH, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(is_frozen, width) for _ in range(DEPTH))
        self.checkpoints = checkpoints

    def forward(self, x):
        for layer in self.layers:
            if self.checkpoints:
                x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
            else:
                x = layer(x)
        return x.square().mean()


def weight_bytes(net):
    return sum(each.nbytes for each in net.parameters())


def adamw(weights):
    return torch.optim.AdamW(weights, 1e-2)


def hosted(net, optimizer, share, **options):
    """In `share` times the bytes of its weights."""
    options = {"offload": "256MiB", "optimizer": optimizer, "time_limit": 0.3} | options
    return solve_auto(net, f"{int(share * weight_bytes(net))} B total", **options)


def update(net, optimizer, count=32, steps=2):
    for step in range(steps):
        net(rows(count + step, WIDTH)).backward()
    norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def held_bytes():
    """In torch's own allocator, which the host's pool is not."""
    gc.collect()
    plain = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    storages = {each.untyped_storage() for each in plain if each.layout is torch.strided}
    return sum(each.nbytes() for each in storages if each.resizable() and each.device.type == "cpu")


def assert_trains_alike(share, make=adamw, job=update, updates=3, **options):
    """`job(net, optimizer)` is one update. Gives the planned module."""
    seen = []
    for is_planned in False, True:
        before, net = held_bytes(), Net(**options)
        optimizer = make([each for each in net.parameters() if each.requires_grad])
        used = hosted(net, optimizer, share) if is_planned else net
        schedule, found = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for _ in range(updates):
            peak = held_bytes() - before
            peak += peak_bytes(lambda: found.append(job(used, optimizer)))  # noqa: B023
            schedule.step()
            assert not is_planned or peak <= share * weight_bytes(net)
        seen.append(copy.deepcopy((found, net.state_dict(), optimizer.state_dict()["state"])))
        net = optimizer = schedule = None
        if not is_planned:
            used = None
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    return used
