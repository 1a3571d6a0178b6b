"""A new input size takes little planning, and its peak is still the true one."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkmate_py.costs import available, measure
from checkmate_py.costs.rehearsal import Rehearsal
from checkmate_py.costs.table import Table
from checkmate_py.planning import footprint
from checkmate_py.solvers import simulate
from tests.support import Function, mlp, peak_bytes, rows, solve

MIB = 2**20


def spied(monkeypatch, holder, name):
    calls, real = [], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args: calls.append(args) or real(*args))
    return calls


def network():
    return Function(lambda net, x: net(x).softmax(1).square().sum(), mlp(12, 64))


def warmed(budget, device, **options):
    planned = solve(network().to(device), budget, **options)
    for length in 4096, 4000:
        planned(rows(length, 64).to(device)).backward()
    return planned


def test_a_shorter_input_is_not_rehearsed_and_a_longer_one_is(monkeypatch):
    monkeypatch.setattr(available, "on", lambda _: available.Available(16 * MIB))
    planned = warmed("auto", "cpu")
    plays = spied(monkeypatch, Rehearsal, "play")
    planned(rows(3900, 64)).backward()
    assert planned.plan.peak_bytes > 0.5 * planned.plan.budget_bytes and not plays
    planned(rows(4200, 64)).backward()
    assert plays


@pytest.mark.parametrize("offload", [False, True])
def test_a_footprint_is_the_simulated_peak_of_the_shapes(offload):
    plan = warmed(6 * MIB, "cpu", offload=offload).plan.solution
    shapes, schedule = plan.prepared.shapes, plan.result.schedule
    prices = replace(shapes.price(plan.sizes, "estimate"), link=plan.link)
    expected = simulate(shapes.problem(prices), schedule).peak
    assert footprint.peak_bytes(plan.prepared.table, schedule, plan.sizes) == expected


@pytest.mark.slow_but_first
@pytest.mark.cuda
@pytest.mark.parametrize("exact", [True, False])
def test_a_card_measures_few_kernels_and_gets_the_same_bytes(monkeypatch, exact):
    blas = 80 * MIB * (torch.__version__ >= "2.15")  # there each product takes a workspace
    planned = warmed(24 * MIB + blas, "cuda", exact=exact)
    for length in 3000, 3900, 1500:
        x = rows(length, 64).cuda()
        planned.zero_grad()
        with monkeypatch.context() as patch:
            measured, priced = spied(patch, measure, "measure"), spied(patch, Table, "price")
            taken = peak_bytes(lambda x=x: planned(x).backward(), "cuda")
        plan = planned.plan.solution
        assert taken <= plan.peak_bytes <= plan.budget_bytes
        assert not any(table is plan.prepared.table for table, *_ in priced)
        assert not {each.op for (each,) in measured} & {torch.ops.aten.gelu.default}
        full = plan.prepared.table.price(plan.sizes, "estimate")
        assert replace(plan.prices, cost_ns=full.cost_ns) == full


@pytest.mark.cuda
def test_a_last_tile_of_any_length_gets_the_same_bytes():
    def loss(net, x):
        return F.cross_entropy(net(x), x[:, 0].long().clamp(0, 0))

    module = Function(loss, nn.Sequential(mlp(2, 64), nn.Linear(64, 16384))).cuda()
    planned = solve(module, "160MiB")
    for length in 4096, 4000, 3000, 2049, 4097, 2050:
        planned(rows(length, 64).cuda()).backward()
        plan = planned.plan.solution
        full = plan.prepared.table.price(plan.sizes, "estimate")
        assert not planned.plan.exact and replace(plan.prices, cost_ns=full.cost_ns) == full


@pytest.mark.cuda
def test_a_kernel_that_takes_more_for_a_shorter_input_is_allowed_for(monkeypatch):
    real = measure.measure

    def greedy_when_short(kernel):
        is_greedy = "softmax" in kernel.op.__name__ and kernel.layouts[0].shape[0] == 3000
        return replace(real(kernel), workspace_bytes=900 * MIB) if is_greedy else real(kernel)

    monkeypatch.setattr(measure, "measure", greedy_when_short)
    planned = warmed("1GiB", "cuda")
    assert planned.plan.peak_bytes < 900 * MIB
    planned(rows(3000, 64).cuda()).backward()
    assert planned.plan.peak_bytes > 900 * MIB
