"""Random small networks at random budgets give eager's bits within the budget."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.marks import seeds
from tests.support import DEFAULTS, Function, assert_like_eager, rows, solve, step_peak, train_step


def edit_a_view(a, b):
    h = a * 1.5
    h.view(-1, 4, 8)[:, 1].mul_(0.5)
    h[:, :8] += b[:, 8:16]
    return h


def copy_then_edit(a, b):
    h = a + b
    kept = h.clone()
    return kept.sin() + h.mul_(kept.detach())


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: torch.add(a, b, alpha=0.5).relu_(),
    lambda a, b: F.relu6(a * 4, inplace=True),
    lambda a, b: F.gelu(a) - F.silu(b),
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: F.dropout(a + 1, 0.2, inplace=True),
    lambda a, b: a.view(-1, 8, 4).transpose(1, 2).reshape(a.shape).tanh(),
    lambda a, b: torch.cat([a.chunk(2, 1)[1], b.chunk(2, 1)[0]], 1),
    lambda a, b: a.t().softmax(0).t() * a,
    lambda a, b: F.max_pool2d(torch.stack([a, b], -1)[None], (1, 2))[0, :, :, 0],
    lambda a, b: (a - b.mean(0)).mul_(torch.rand(32)),
    edit_a_view,
    copy_then_edit,
]


class RandomNetwork(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        choose = random.Random(seed)
        kinds = [nn.BatchNorm1d, nn.LayerNorm, lambda width: nn.Linear(width, width)]
        self.layers = nn.ModuleList(kinds[min(index, 2)](32) for index in range(5))
        self.steps = [
            (choose.randrange(len(OPERATIONS) + 10), choose.randrange(count + 1))
            for count in range(choose.randrange(8, 20))
        ]
        self.second_output = choose.randrange(1, len(self.steps)) if seed % 3 == 0 else None

    def forward(self, x):
        values = [self.layers[4](x)]
        for kind, other in self.steps:
            if kind < len(OPERATIONS):
                values.append(OPERATIONS[kind](values[-1], values[other]))
            else:
                values.append(self.layers[kind % 5](values[-1]))
        return values[-1], self.second_output and values[self.second_output]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("mode", ["graph", "live"])
@pytest.mark.parametrize("seed", seeds(30, quick=8))
def test_a_random_network(seed, mode):
    check_a_random_network(seed, mode=mode)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("seed", seeds(18, quick=3))
def test_a_random_network_under_the_defaults(seed):
    check_a_random_network(seed, **DEFAULTS)


@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_a_random_network_live_with_the_default_solver_and_costs(seed):
    check_a_random_network(seed, **DEFAULTS | {"mode": "live"})


def check_a_random_network(seed, **settings):
    network, x = RandomNetwork(seed), rows(requires_grad=seed % 2 == 0)
    lowest = solve(network, "min", x, time_limit=0.3, **settings)
    mode = lowest.plan.mode
    if mode == "live":  # a trial is started by other gradients than a real step
        step_peak(lowest, x)
    lowest = lowest.plan
    budget = random.Random(seed).choice([0, 0.3, 0.6, 1])
    budget = int(lowest.peak_bytes + budget * (lowest.baseline_peak_bytes - lowest.peak_bytes))

    def use(module, x):
        return [train_step(module, x) for _ in range(2)]

    options = {"plan": lowest} if budget == lowest.peak_bytes and mode == "graph" else {}
    options |= settings | {"time_limit": 0.3 if mode == "live" else 2}
    planned = assert_like_eager(network, (x,), use, budget, **options)
    assert step_peak(planned, x) <= budget


def attend(h, rate):
    heads = h.view(4, -1, 4, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads * 2, heads.sin(), dropout_p=rate)
    return mixed.transpose(1, 2).reshape(h.shape)


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """It draws, and does not say so."""
    return torch.rand_like(x)


@torch.library.custom_op("tests::jitter_into", mutates_args=("out",))
def jitter_into(out: torch.Tensor) -> None:
    out.uniform_()


jitter.register_fake(torch.empty_like)


def times_noise_written_in_place(h):
    jitter_into(noise := torch.empty_like(h))
    return h * noise


BLOCKS = [
    lambda h: attend(h, 0.0),
    lambda h: attend(h, 0.25),
    lambda h: F.dropout(h, 0.3),
    lambda h: F.rrelu(h + 0, training=True, inplace=True),
    lambda h: h * jitter(h.detach()).mul_(2),
    times_noise_written_in_place,
    lambda h: h.t().reshape(h.shape).tanh(),
]


@pytest.mark.slow_but_first
@pytest.mark.each_device
@pytest.mark.filterwarnings("ignore:checkmate_py. backward brought")
@pytest.mark.parametrize(
    "settings", [{"mode": "graph"}, {"mode": "live"}, DEFAULTS], ids=["graph", "live", "defaults"]
)
@pytest.mark.parametrize("seed", seeds(12, quick=3))
def test_a_random_choice_of_outputs_at_each_step(seed, settings):
    choose = random.Random(seed)
    blocks = [choose.choice(BLOCKS) for _ in range(4)] + [BLOCKS[seed % len(BLOCKS)]]
    choices = [choose.sample(range(3), choose.randint(1, 3)) for _ in range(3)]

    def forward(layers, x):
        found = []
        for layer, block in zip(layers, blocks[::-1], strict=True):
            x = block(layer(x))
            found.append(x.cos())
        return found[-3:]

    def use(module, x):
        seen = []
        for chosen in choices:
            outputs = module(x)
            for retain in True, False:  # the first of the two may be for other outputs
                picked = [outputs[index] for index in (choices[0] if retain else chosen)]
                sum(each.square().sum() for each in picked).backward(retain_graph=retain)
            seen.append((outputs, torch.rand(2)))
        return seen

    torch.manual_seed(seed)
    network = Function(forward, nn.ModuleList(nn.Linear(32, 32) for _ in blocks))
    budget = choose.choice(["min", "1GiB"])
    assert_like_eager(network, (rows(128),), use, budget, time_limit=0.3, **settings)
