"""Random networks, tiled at every level with tiles of random lengths, against float64."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.marks import seeds
from tests.support import DEFAULTS, Function, solve, step_peak
from tests.tiles.helpers import assert_rounds_like_eager, following, seen, tiled_plans

WIDTH, HIDDEN, CLASSES = 8, 24, 50


def linear(rng, inputs=WIDTH, outputs=WIDTH):
    """Trained or frozen, and with or without a bias or a low-rank adapter."""
    base = nn.Linear(inputs, outputs, rng.random() < 0.5).requires_grad_(rng.random() < 0.7)
    if rng.random() < 0.7:
        return base
    adapter = nn.Linear(inputs, 2, False), nn.Linear(2, outputs, False)
    return Function(lambda base, a, b, x: base(x) + b(a(x)) * 2, base, *adapter)


def gated(rng):
    parts = linear(rng, WIDTH, HIDDEN), linear(rng, WIDTH, HIDDEN), linear(rng, HIDDEN)
    return Function(lambda gate, up, down, x: down(F.silu(gate(x)) * up(x)), *parts)


def packed(rng):
    def forward(up, down, x):
        gate, value = up(x).chunk(2, -1)
        return down(F.gelu(gate) * value)

    return Function(forward, linear(rng, WIDTH, 2 * HIDDEN), linear(rng, HIDDEN))


def plain(rng):
    middle = rng.choice([nn.SiLU(True), nn.Dropout(0.2), nn.LayerNorm(HIDDEN), nn.Softmax(1)])
    return nn.Sequential(linear(rng, WIDTH, HIDDEN), middle, nn.Tanh(), linear(rng, HIDDEN))


def centred(rng):
    """Every row needs the mean of all, so it takes two loops."""
    centre = Function(lambda x: (x - x.mean((0, 1))).sin())
    return nn.Sequential(linear(rng, WIDTH, HIDDEN), centre, linear(rng, HIDDEN))


def attention(rng):
    options = {"is_causal": rng.random() < 0.5, "dropout_p": rng.choice([0, 0.2])}

    def forward(project, out, x):
        q, k, v = project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        angles = torch.arange(x.shape[1], dtype=x.dtype)[:, None] / 4
        q, k = (
            t * angles.cos() + torch.cat([-t[..., 2:], t[..., :2]], -1) * angles.sin()
            for t in (q, k)
        )
        mixed = F.scaled_dot_product_attention(q.to(v.dtype), k.to(v.dtype), v, **options)
        return out(mixed.transpose(1, 2).flatten(2))

    return Function(forward, linear(rng, WIDTH, 3 * WIDTH), linear(rng))


def inverted_residual(rng):
    layers = nn.Sequential(
        nn.Conv1d(WIDTH, HIDDEN, 1, bias=False),
        nn.BatchNorm1d(HIDDEN) if rng.random() < 0.7 else nn.GroupNorm(2, HIDDEN),
        nn.SiLU(),
        nn.Conv1d(HIDDEN, HIDDEN, 3, padding=1, groups=HIDDEN),
        nn.Tanh(),
        nn.Conv1d(HIDDEN, WIDTH, 1, bias=rng.random() < 0.3),
    )
    return Function(lambda layers, x: layers(x.mT).mT, layers)


def rms_norm(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def cross_entropy(z, y, **options):
    weight = torch.linspace(0.5, 2, CLASSES, dtype=z.dtype)
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), weight, ignore_index=3, **options)


def scores(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])[..., 0]


LOSSES = [
    cross_entropy,
    partial(cross_entropy, label_smoothing=0.1),
    lambda z, y: cross_entropy((z / 3).tanh() * 3, y, reduction="sum") / (y != 3).sum(),
    lambda z, y: cross_entropy(z[:, :-1].contiguous(), y[:, 1:]),
    lambda z, y: F.cross_entropy(z.mT, y),
    lambda z, y: -F.logsigmoid(scores(z[:, 4:], y[:, 4:]).mean(1).cumsum(0)).sum(),
    lambda z, y: (scores(z, y).exp().clamp(max=0.9) * (y > 9)).sum() / (y > 9).sum(),
    lambda z, y: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean() + z.logsumexp(-1).std(),
    lambda z, y: F.kl_div(z.log_softmax(-1), (z.detach() * 2).softmax(-1), reduction="batchmean"),
    lambda z, y: F.mse_loss(z, z.detach().cos()),
    lambda z, y: z.flatten(0, 1).log_softmax(1)[torch.arange(y.numel()), y.flatten()].mean(),
]  # fmt: skip
BLOCKS = [gated, packed, plain, centred, attention, inverted_residual]


class Network(nn.Module):
    def __init__(self, rng, loss, autocast):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), linear(rng, WIDTH, CLASSES)
        if isinstance(self.head, nn.Linear) and rng.random() < 0.4:
            self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(rng.choice(BLOCKS)(rng) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH) if rng.random() < 0.5 else Function(rms_norm)
        self.loss, self.autocast, self.extra = loss, autocast, rng.choice([0, 0, 1, 2])

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        with torch.autocast("cpu", torch.bfloat16, self.autocast):
            for block in self.blocks:
                x = x + block(self.norm(x))
            logits = self.head(x)
        loss = self.loss(logits.to(x.dtype), labels)
        return [loss, (loss, logits.detach()), (loss, x.detach())][self.extra]


def case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    module = Network(rng, LOSSES[seed % len(LOSSES)], autocast=seed % 4 == 3)
    module.to(torch.float32 if seed % 2 else torch.float64)
    shape = rng.choice([1, 2, 5]), rng.randrange(9, 30)
    return rng, module, (torch.randint(CLASSES, shape), torch.randint(CLASSES, shape))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(len(LOSSES), quick=2))
def test_tiles_differ_from_eager_by_rounding_and_keep_to_their_peak(seed):
    rng, module, args = case(seed)
    true, eager = seen(module, args, dtype=torch.float64), seen(module, args)
    plans = list(tiled_plans(module, args, lambda: rng.choice([1, 2, 3, 4, 7])))
    for plan in {plans[0], rng.choice(plans), plans[-1]}:
        assert_rounds_like_eager(true, eager, seen(module, args, partial(following, plan)))
        assert step_peak(following(plan, copy.deepcopy(module)), *args) <= plan.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(len(LOSSES), quick=1))
def test_the_lowest_plan_under_the_defaults(seed):
    _, module, _ = case(seed)
    args, made = tuple(torch.randint(CLASSES, (2, 2, 61))), []

    def plan(module):
        made.append(solve(module, "min", exact=False, time_limit=0.5, **DEFAULTS))
        return made[0]

    true, eager = seen(module, args, dtype=torch.float64), seen(module, args)
    assert_rounds_like_eager(true, eager, seen(module, args, plan))
    (planned,) = made
    assert step_peak(planned, *args) <= planned.plan.budget_bytes
    assert planned.plan.mode == "graph"
