"""A live step that has fitted before is still held to the budget when it changes."""

import contextlib
import random

import pytest
import torch

from tests.live.helpers import train_on
from tests.support import differences, rows, within

KINDS = "plain", "longer", "forks", "holds"


def step(net, x, limit, kind):
    """All kinds begin alike, so a step may be well under way by another kind's plan."""
    held = []
    with limit:
        for layer in net:
            x = layer[0](x)
            if kind == "holds" and layer in (net[5], net[6], net[7]):
                held.append(x)
            x = layer[1:](x)
        if kind == "longer":
            x = net(x)
        if kind == "forks":
            x = net[:4](x.sin())
        loss = x.square().mean()
        del x
    loss.backward()


def assert_each_step_fits(kinds, budget, step=step):
    x = rows()
    jobs = [lambda net, limit, kind=kind: step(net, x, limit, kind) for kind in kinds]
    want, _ = train_on(jobs, contextlib.nullcontext())
    got, peaks = train_on(jobs, within(budget, time_limit=0.2))
    assert differences(want, got) == []
    assert [(at, kinds[at], peak) for at, peak in enumerate(peaks) if peak > budget] == []


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kib", [900, 1100])
@pytest.mark.parametrize("other", KINDS[1:])
def test_a_step_fits_beside_steps_that_begin_alike(other, kib):
    kinds = ["plain"] * 3 + [other, other, "plain", other, "plain"]
    assert_each_step_fits(kinds, kib * 1024)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("seed", range(3))
def test_steps_of_several_kinds_in_any_order(seed):
    chance = random.Random(seed)
    assert_each_step_fits(chance.choices(KINDS, k=20), chance.randrange(850, 1200) * 1024)


WIDE = torch.ones(32, 512, dtype=torch.float64).t()
NARROW = torch.ones(512, 32)


def other_gradient(net, x, limit, is_changed):
    with limit:
        y = net(x)
    y.backward(WIDE if is_changed else NARROW)


def larger_loss_outside(net, x, limit, is_changed):
    with limit:
        y = net(x)
    y.expand(6 if is_changed else 1, -1, -1).mean().backward()


def gradients_retained_outside(net, x, limit, is_changed):
    hidden = [x]
    with limit:
        for part in net[:5], *net[5:]:
            hidden.append(part(hidden[-1]))
        loss = hidden[-1].sum()
    for each in hidden[1:] if is_changed else ():
        each.retain_grad()
    loss.backward()


def hook_on_a_node(net, x, limit, is_changed):
    with limit:
        y = net(x).neg()  # a layer's graph has other nodes than eager's
        loss = y.sum()
    if is_changed:
        y.grad_fn.register_hook(lambda given, _: (given[0].repeat(4, 1)[:512], *given[1:]))
    loss.backward()


@pytest.mark.slow_but_first
@pytest.mark.parametrize(
    "job", [other_gradient, larger_loss_outside, gradients_retained_outside, hook_on_a_node]
)
def test_a_backward_with_the_same_nodes_may_take_more_memory(job):
    assert_each_step_fits([False] * 4 + [True, False], 1000 * 1024, job)
