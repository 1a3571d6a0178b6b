"""Layers run as graphs with default settings, and a plan keeps or drops a part of each."""

import copy
import random
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkmate_py.layers.calls import BoundLayer
from checkmate_py.live import adviser
from tests.live.blocks import KINDS, Stack, assert_trains_like_eager, plainly
from tests.support import differences, peak_bytes, rows, snapshot, solve, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


class Residual(nn.Module):
    """Like a ResNet's block, it saves its own result."""

    def __init__(self, width=32):
        super().__init__()
        self.up, self.first = nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width)
        self.down, self.second = nn.Linear(2 * width, width), nn.BatchNorm1d(width)

    def forward(self, x, memory):
        return self.second(self.down(self.first(self.up(x)).relu_())).add_(x).relu_()


NETS = KINDS | {
    "residual": partial(Stack, kind=Residual),
    "statistics": partial(Stack, norm=nn.BatchNorm1d),
}


def eager_bytes(net, length=1024):
    own, x = copy.deepcopy(net), rows(length)
    own.way = "plain"
    return peak_bytes(lambda: own(x).backward())


@pytest.mark.slow_but_first
@pytest.mark.parametrize("share", [0.35, 0.6, 0.85])
@pytest.mark.parametrize("kind", ["layers", "checkpoints", "residual", "statistics"])
def test_the_bits_and_the_budget_hold_as_layers_are_thinned(kind, share, counts):
    net, peaks = NETS[kind](), []
    budget = int(share * eager_bytes(net))

    def job(net, limit, x, step):
        found = []
        peaks.append(peak_bytes(lambda: found.append(plainly(net, limit, x, step))))
        return found[0]

    lengths = 1024, 1024, 1024, 900, 1000
    limit = assert_trains_like_eager(net, job, budget, lengths)
    assert max(peaks[len(lengths) :]) <= budget
    assert counts["off the tape"] >= 2 * 8 and counts["refills"] and limit.plan.exact


def test_a_plan_drops_the_cheap_tiers_before_it_reruns_a_layer():
    net = Stack(dropout=0.0)
    limit = within(int(0.75 * eager_bytes(net)))
    for step in range(3):
        plainly(net, limit, rows(1024), step)
    assert "8 of Layer (a graph), 0 rerun and" in str(limit.plan)


def test_the_trial_of_an_example_keeps_no_layer_from_its_graph():
    planned = solve(Stack(), "5MiB", rows(256), mode="live")
    for _ in range(2):
        planned(rows(256)).backward()
    assert "8 of Layer (a graph)" in str(planned.plan)


def test_a_second_backward_and_a_second_derivative_move_statistics_no_further(counts):
    def job(net, limit, x, step):
        with limit:
            loss = net(x)
        loss.backward(retain_graph=True)
        if step == 3:
            (gradient,) = torch.autograd.grad(loss, net.first.weight, create_graph=True)
            loss = gradient.square().sum()
        loss.backward()
        return loss

    assert_trains_like_eager(NETS["statistics"](), job, "64MiB", tolerance=1e-4)
    assert counts["graphs"]


def test_statistics_that_the_tape_has_read_are_rerun_as_they_were(counts):
    class Reader(Stack):
        def forward(self, x):
            mean = self.layers[0].norm.running_mean
            wide = (x.repeat(1, 8) - mean.repeat(8)).mul(self.first.bias.repeat(8)).sin().cos()
            return super().forward(x) + wide.sin().mean()

    assert_trains_like_eager(Reader(norm=nn.BatchNorm1d), budget="3MiB")
    assert counts["graphs"]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("budget", ["3MiB", "5MiB"])
def test_a_bias_that_forward_edits_afterwards_is_rerun_as_it_was(budget, counts):
    def job(net, limit, x, step):
        with limit:
            loss = net(x)
            with torch.no_grad():
                for layer in net.layers:
                    layer.up.bias.add_(1)
        loss.backward()
        return loss

    assert_trains_like_eager(Stack(), job, budget)
    assert counts["reruns"]


def test_a_rerun_leaves_the_cpus_generator_to_other_threads(monkeypatch, counts):
    net, limit, x, states = Stack(), within("3MiB"), rows(256), set()
    for step in range(2):
        plainly(net, limit, x, step)

    def noting(original):
        def noted(*args):
            found = original(*args)
            states.add(bytes(torch.get_rng_state()))
            return found

        return noted

    for name in "repeat", "refill":
        monkeypatch.setattr(BoundLayer, name, noting(getattr(BoundLayer, name)))
    with limit:
        loss = net(x)
    thread = threading.Thread(target=torch.rand, args=(5,))
    thread.start()
    thread.join()
    drawn = bytes(torch.get_rng_state())
    loss.backward()
    assert states == {drawn}


def test_a_batch_that_numpy_begins_to_refill_is_left_to_the_tape(counts):
    def job(net, limit, x, step):
        array = x.numpy().copy()
        x = torch.from_numpy(array) if step >= 2 else x
        with limit:
            hidden = x
            for layer in net.layers:
                hidden = layer(hidden, None)
            loss = hidden.square().mean()
        array[:] = 0
        loss.backward()
        return loss

    class Shifted(Residual):
        def forward(self, x, memory):
            return super().forward(x + 1, memory)

    assert_trains_like_eager(Stack(kind=Shifted), job, "900KiB")
    assert counts["graphs"]


PARTS = [
    lambda width: nn.Linear(width, width),
    lambda width: nn.Sequential(nn.Linear(width, 3 * width), nn.GLU(), nn.Linear(48, width)),
    nn.BatchNorm1d,
    nn.LayerNorm,
    lambda width: nn.Dropout(0.2),
    lambda width: nn.Sequential(nn.Linear(width, width), nn.ReLU6(inplace=True)),
    lambda width: nn.Softmax(-1),
    lambda width: nn.SiLU(),
]


class RandomResidual(nn.Module):
    def __init__(self, width, seed):
        super().__init__()
        choose = random.Random(seed)
        parts = [each(width) for each in choose.choices(PARTS, k=choose.randrange(3, 8))]
        self.parts = nn.Sequential(nn.Linear(width, width), *parts, nn.Linear(width, width))
        self.last = choose.choice([F.relu, torch.tanh, torch.clone])

    def forward(self, x, memory):
        return self.last(x + self.parts(x * memory))


@pytest.mark.slow_but_first
@pytest.mark.parametrize("seed", range(8))
def test_random_layers_at_random_budgets(seed, counts):
    net = Stack(kind=RandomResidual, seed=seed)
    budget, found = int(random.Random(seed).uniform(0.35, 0.9) * eager_bytes(net)), []
    for limit in torch.enable_grad(), within(budget):
        own, seen = copy.deepcopy(net), {}
        torch.manual_seed(seed)
        for step, x in enumerate(map(rows, (1024, 1024, 1024, 1000))):
            peak = peak_bytes(partial(plainly, own, limit, x, step))
            seen |= {(step, name): each for name, each in snapshot(own, ()).items()}
            own.zero_grad()
            assert not found or peak <= budget
        found.append(seen)
    assert differences(*found) == [] and counts["reruns"]


@pytest.mark.parametrize(("watching_ns", "stays"), [(0, False), (10**9, True)])
def test_layers_go_back_on_the_tape_if_its_plan_is_faster(watching_ns, stays, counts, monkeypatch):
    monkeypatch.setattr(adviser, "_WATCHING_NS", watching_ns)
    net = NETS["layers"]()
    limit = assert_trains_like_eager(net, plainly, int(0.35 * eager_bytes(net)), [1024] * 4)
    assert counts["off the tape"] and ("Blocks" in str(limit.plan)) == stays
