"""A backward runs unwatched only from the very state in which it has been seen to fit."""

import contextlib
import random
import warnings

import pytest
from torch import nn

from checkmate_py import _torch
from tests.support import differences, mlp, peak_bytes, rows, snapshot, within

KINDS = "plain", "longer", "forks", "holds"


def network():
    return mlp(8, extra=lambda: (nn.Dropout(0.1),))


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


def train(limit, kinds):
    """What each step gave, and the peaks of those that gave no warning."""
    net, x, seen, peaks = network(), rows(), {}, {}
    for index, kind in enumerate(kinds):
        net.zero_grad()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            peak = peak_bytes(lambda kind=kind: step(net, x, limit, kind))
        if not any("over the budget" in str(each.message) for each in caught):
            peaks[index, kind] = peak
        seen |= {(index, name): each for name, each in snapshot(net, []).items()}
    return seen, peaks


def assert_never_silently_over(kinds, budget):
    want, _ = train(contextlib.nullcontext(), kinds)
    got, peaks = train(within(budget, time_limit=0.2), kinds)
    assert differences(want, got, tolerance=0) == []
    assert {name: peak for name, peak in peaks.items() if peak > budget} == {}
    return peaks


@pytest.mark.parametrize("kib", [900, 1100])
@pytest.mark.parametrize("other", KINDS[1:])
def test_a_step_fits_beside_steps_that_begin_alike(other, kib):
    kinds = ["plain"] * 3 + [other, other, "plain", other, "plain"]
    peaks = assert_never_silently_over(kinds, kib * 1024)
    assert (5, "plain") in peaks and (7, "plain") in peaks


@pytest.mark.parametrize("seed", range(3))
def test_steps_of_several_kinds_in_any_order(seed):
    chance = random.Random(seed)
    assert_never_silently_over(chance.choices(KINDS, k=20), chance.randrange(850, 1200) * 1024)


def test_a_steady_step_comes_to_run_unwatched():
    net, limit, modes = network(), within("900KiB"), []
    for _ in range(4):
        net.zero_grad()
        with limit:
            loss = net(rows()).square().mean()
        loss.register_hook(lambda _: modes.append(len(_torch.dispatch_modes())))
        loss.backward()
    assert modes[0] == 1 and modes[-1] == 0
