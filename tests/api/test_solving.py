"""The main job, and its bad input."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import checkmate_py
from checkmate_py import BudgetError, CheckmateError
from checkmate_py.planning.request import SOLVERS
from tests.support import (
    assert_like_eager,
    differences,
    mlp,
    peak_bytes,
    recomputed,
    rows,
    snapshot,
    solve,
    step_peak,
    train_step,
)


def convnet():
    torch.manual_seed(0)
    blocks = [
        layer
        for _ in range(4)
        for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    ]
    return nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Dropout(0.2), nn.Conv2d(8, 2, 1))


class WithLoss(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x).square().mean()


def losses(module, x, steps=3):
    optimizer, seen = torch.optim.SGD(module.parameters(), lr=0.05), []
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = module(x).square().mean()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return seen


FORMS = {
    "module": lambda net, x: net,
    "symbolic_trace": lambda net, x: torch.fx.symbolic_trace(net),
    "make_fx": lambda net, x: make_fx(net)(x),
    "export": lambda net, x: torch.export.export(net, (x,)).module(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_literal_call_trains_to_eagers_losses(form):
    x = torch.randn(8, 8, 24, 24)
    plain, gm = (FORMS[form](convnet(), x) for _ in range(2))
    planned = checkmate_py.solve(gm, "80%", solver="cpsat")
    assert (planned.plan is not None) == (form in ("make_fx", "export"))
    assert losses(planned, x) == losses(plain, x)
    assert recomputed(planned.plan)
    assert step_peak(planned, x) <= planned.plan.budget_bytes


@pytest.mark.parametrize("solver", [name for name in SOLVERS if name != "marks"])
def test_every_solver_gives_eagers_results_within_the_budget(solver):
    """A search that ran out of time would otherwise give way to tiles, which round."""
    planned = assert_like_eager(mlp(9), (rows(),), solver=solver, exact=True, time_limit=30)
    assert step_peak(planned, rows()) <= planned.plan.peak_bytes <= planned.plan.budget_bytes


@pytest.mark.slow_but_first
@pytest.mark.parametrize("budget", ["100%", "75%", "min"])
@pytest.mark.parametrize("net", ["mlp", "convnet"])
def test_the_predicted_peak_is_the_allocators(net, budget):
    module = WithLoss(convnet() if net == "convnet" else mlp(8, extra=lambda: [nn.Dropout(0.1)]))
    x = torch.randn(16, 8, 32, 32) if net == "convnet" else rows(2048)
    planned = solve(module, budget, x)
    measured = step_peak(planned, x)
    assert 0.98 * planned.plan.peak_bytes <= measured <= planned.plan.peak_bytes
    # Within one of autograd's nodes, eager holds temporaries a little longer than it needs to.
    assert 0.9 <= planned.plan.baseline_peak_bytes / step_peak(module, x) <= 1.01


def test_a_budget_that_fits_needs_no_search():
    plan = solve(mlp(), "1GiB", rows()).plan
    assert (plan.solver, plan.overhead, plan.gap, plan.status) == ("none", 0, 0, "optimal")
    assert not recomputed(plan)


def test_planning_never_holds_the_unplanned_step():
    module, x = mlp(40), rows(4096)
    assert peak_bytes(lambda: solve(module, "1GiB", x)) < step_peak(module, x) / 4


def test_planning_and_its_errors_leave_the_state_alone():
    module, x = convnet(), torch.randn(8, 8, 16, 16, requires_grad=True)
    train_step(module, x)
    before = snapshot(module, (), [x])
    solve(module, "80%", x, costs="profile")
    with pytest.raises(BudgetError):
        solve(module, "1%", x)
    with pytest.raises(CheckmateError):
        solve(module, "80%", rows())
    assert differences(before, snapshot(module, (), [x]), 0) == []


def test_ctrl_c_in_forward_leaves_the_state_alone():
    class Interrupted(nn.Sequential):
        def forward(self, x):
            self.cache = super().forward(x)
            raise KeyboardInterrupt

    module = Interrupted(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout())
    before = snapshot(module, ())
    with pytest.raises(KeyboardInterrupt):
        solve(module, "80%", rows())
    assert not hasattr(module, "cache")
    assert differences(before, snapshot(module, ()), 0) == []
    assert "__getattribute__" not in vars(nn.Module)


def test_an_unmet_budget_gives_a_peak_that_can_be_met():
    with pytest.raises(BudgetError, match="proved impossible") as caught:
        solve(mlp(), "1 KiB", rows())
    assert caught.value.proved_impossible
    assert solve(mlp(), caught.value.smallest_found, rows()).plan.overhead > 0


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        (0, "above zero"),
        (-1, "above zero"),
        (math.nan, "finite"),
        ("6 GiBs", "unknown unit"),
        (1, "bytes or a share"),
        (50, "bytes or a share"),
        (True, "bool"),
        (None, "NoneType"),
    ],
)
def test_a_bad_budget_is_named(budget, cause):
    with pytest.raises(CheckmateError, match=cause):
        checkmate_py.solve(mlp(), budget)


@pytest.mark.parametrize(
    ("budget", "size"), [(2**30, 2**30), (6e9, 6 * 10**9), ("6gib", 6 << 30), ("500 MB", 5 * 10**8)]
)
def test_sizes_are_read_in_bytes(budget, size):
    assert solve(mlp(1), budget, rows()).plan.budget_bytes == size


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"solver": "gurobi"}, "unknown solver 'gurobi'.*cpsat"),
        ({"costs": "guess"}, "unknown costs"),
        ({"time_limit": 0}, "time_limit"),
        ({"seed": "x"}, "seed"),
        ({"example_inputs": {"x": 1}}, "example_kwargs"),
        ({"example_inputs": (torch.zeros(4, 5),)}, "rejects these inputs"),
        ({"example_inputs": ()}, "rejects these inputs"),
        ({"plan": 3}, "plan cannot be"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(CheckmateError, match=cause):
        checkmate_py.solve(mlp(), "50%", **options)


def test_a_module_with_nothing_to_differentiate_is_named():
    frozen = mlp().requires_grad_(False)
    with pytest.raises(CheckmateError, match="nothing to differentiate"):
        solve(frozen, "50%", rows())
    with pytest.raises(CheckmateError, match="nothing to differentiate"):
        solve(frozen, "50%")(rows())
    with pytest.raises(CheckmateError, match="Module"):
        solve(torch.sin, "50%")


def test_the_summary_answers_in_ten_lines():
    plan = solve(mlp(), "70%", rows()).plan
    text = str(plan)
    assert len(text.splitlines()) <= 10
    for part in ("in eager", f"{plan.overhead:+.1%}", "anneal", "gelu", "outside the module"):
        assert part in text
    assert copy.deepcopy(plan) is plan


def test_the_graph_module_runs_the_whole_step():
    module, x = nn.Sequential(*mlp(4, extra=lambda: [nn.Dropout(0.3)])), rows()
    plan = solve(module, "min", x).plan
    torch.manual_seed(1)
    want = module(x)
    want.backward(torch.ones_like(want))
    torch.manual_seed(1)
    with torch.no_grad():
        weights = list(module.parameters())
        sources = (x, *weights, torch.default_generator, torch.ones_like(want))
        (got,), gradients = plan.graph_module(*sources)
    # The gradients come in the order in which they are handed over, each with its source's number.
    handed = (node for node in plan.graph_module.graph.nodes if node.name.startswith("hand_over"))
    order = [source for node in handed for source in node.args[0]]
    expected = {i: each.grad for i, each in enumerate(weights, start=1)}
    found = dict(zip(order, gradients, strict=True))
    assert differences(expected | {"result": want}, found | {"result": got}, 0) == []
    names = {node.name for node in plan.graph_module.graph.nodes}
    assert {node.meta["recompute_of"] for node in recomputed(plan)} <= names
