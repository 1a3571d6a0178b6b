"""Force tiles on a step, and judge the result by a run in float64."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import checkmate_py
from checkmate_py.api.steps import prepare
from checkmate_py.passes import tiles
from checkmate_py.planning.search import Priced
from checkmate_py.planning.tiled import restated, with_tiles
from checkmate_py.runtime.plan import Plan
from tests.support import snapshot


def plain_plan(variant, sizes):
    priced = Priced.of(variant, sizes, "estimate")
    return Plan(priced.solution(priced.run(priced.problem.plain_schedule, "none"), "min"))


def tiled_plans(module, args, length):
    """A plan with no reruns for each level of tiles. `length()` gives the rows in a loop's tile."""
    whole, sizes = prepare(module, args, {})
    for tiling, step in tiles.tilings(restated(whole), sizes, 1):
        lengths = tuple(length() for _ in tiles.loops_of(step))
        yield plain_plan(with_tiles(whole, replace(tiling, lengths=lengths), step), sizes)


def following(plan, module):
    return checkmate_py.solve(module, plan.peak_bytes, plan=plan, mode="graph")


def loops(plan):
    return tiles.loops_of(plan.solution.prepared.step)


def names_inside(call):
    return {each.name for each in call.op.body.forward}


def seen(module, args, plan=lambda module: module, dtype=None, scale=0.7):
    """All that a user sees after one step on a copy. The loss is the first result."""
    module, args = copy.deepcopy((module, args))
    if dtype is not None:
        module.to(dtype)
        args = [_converted(each, dtype) for each in args]
    torch.manual_seed(1)
    result = plan(module)(*args)
    (scale * (result[0] if isinstance(result, tuple) else result)).backward()
    return snapshot(module, result, args)


def _converted(tensor, dtype):
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)


def assert_rounds_like_eager(true, eager, tiled):
    """Over all its tensors, `tiled` is at most twice as far from `true` as `eager` is.

    One small tensor of eager's may be right by luck, so each alone is only held to a wider bound.
    """
    assert eager.keys() == tiled.keys()
    scale = max(each.norm() for name, each in true.items() if ".grad" in name and each is not None)
    distances = []
    for name, plain in eager.items():
        want, got = true[name], tiled[name]
        if not (torch.is_tensor(plain) and plain.is_floating_point()):
            assert torch.equal(plain, got) if torch.is_tensor(plain) else plain == got, name
            continue
        assert (plain.shape, plain.dtype) == (got.shape, got.dtype), name
        assert not plain.squeeze().dim() or plain.squeeze().stride() == got.squeeze().stride(), name
        size = max(want.norm(), scale / 100)  # a gradient that should be zero is all rounding
        distances.append([(each - want).norm() / size for each in (plain, got)])
        luck = 1e-11 if plain.dtype is torch.float64 else 1e-5
        assert distances[-1][1] <= 20 * distances[-1][0] + luck, name
    own, with_tiles = torch.tensor(distances).norm(dim=0)
    assert with_tiles <= 2 * own + luck


class Result(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor


class Language(nn.Module):
    """Its logits are by far its largest tensor. `pack` makes the result from the loss and them."""

    def __init__(self, loss=None, pack=None, classes=512):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(classes, 8), nn.Linear(8, classes)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)) for _ in range(2)
        )
        self.loss, self.pack = loss or F.cross_entropy, pack

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(x)
        loss = self.loss(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        return self.pack(loss, logits) if self.pack else loss


def tokens(length=150, batch=2):
    generator = torch.Generator().manual_seed(length)
    drawn = torch.randint(512, (batch, length), generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())


LOGITS_BYTES = 2 * 150 * 512 * 4


def with_logits():
    return Language(pack=Result)
