"""Which way `mode="auto"` goes, and what a live module does."""

import contextvars
import copy
import itertools
import os
import pickle
import queue
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import checkmate_py
from checkmate_py import BudgetError, InputError, UnsupportedError
from tests.support import (
    Function,
    assert_like_eager,
    differences,
    mlp,
    peak_bytes,
    recomputed,
    rows,
    snapshot,
    solve_auto,
    step_peak,
    train_step,
)

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")
GAIN = contextvars.ContextVar("gain", default=1.0)


def scaled(body, x):
    return body(x) * GAIN.get()


def branching(body, x):
    y = body(x)
    return y.sin() if y.sum() > 0 else y.cos()


def test_what_the_guard_covers_stays_a_graph():
    assert solve_auto(mlp(), "60%", rows()).plan.mode == "graph"
    traced = torch.fx.symbolic_trace(mlp())
    assert solve_auto(traced, "90%", rows()).plan.mode == "graph"
    traced.get_submodule("0.1").forward = lambda x: x * GAIN.get()
    assert solve_auto(traced, "90%", rows()).plan.mode == "live"


def test_the_summary_names_the_cause_and_its_line():
    planned = solve_auto(Function(scaled, mlp()), "60%")
    train_step(planned, rows())
    assert planned.plan.mode == "live"
    assert "ContextVar" in str(planned.plan) and "GAIN.get()" in str(planned.plan)


def test_a_graph_is_still_refused_when_it_is_asked_for():
    with pytest.raises(UnsupportedError, match="value"):
        solve_auto(Function(branching, mlp()), "60%", rows(), mode="graph")


class Log:
    def __init__(self):
        self.entries = []


def effects():
    """Each makes a function with an effect, and one that counts how often it has happened."""

    def counter():
        steps = itertools.count()
        return lambda: next(steps), lambda: next(steps)

    def generator():
        steps = (each for each in range(100))
        return steps.__next__, steps.__next__

    def a_queue():
        waiting = queue.Queue()
        return lambda: waiting.put(1), waiting.qsize

    def default_argument():
        entries = []
        return lambda seen=entries: seen.append(1), entries.__len__

    def weak_reference():
        link = weakref.ref(log := Log())
        return lambda: link().entries.append(1), lambda: len(log.entries)

    def deep_list():
        deep = [[[[[[[[[]]]]]]]]]
        return lambda: deep[0][0][0][0][0][0][0][0].append(1), deep[0][0][0][0][0][0][0][0].__len__

    def watched_list():
        log = Log()
        return lambda: log.entries.append(1), lambda: len(log.entries)

    def context_variable():
        steps = contextvars.ContextVar("steps", default=0)
        return lambda: steps.set(steps.get() + 1), steps.get

    def outer_variable():
        steps = 0

        def advance():
            nonlocal steps
            steps += 1

        return advance, lambda: steps

    def array():
        steps = np.zeros(1)
        return lambda: np.add(steps, 1, out=steps), lambda: steps[0]

    def tensor():
        steps = torch.zeros(1)
        return lambda: steps.add_(1), lambda: steps.item()

    return dict(locals())


@pytest.mark.slow_but_first
@pytest.mark.parametrize("forward", [scaled, branching])
@pytest.mark.parametrize("name", effects())
def test_an_effect_happens_once_for_each_call(name, forward):
    act, count = effects()[name]()

    def run(body, x):
        act()
        return forward(body, x)

    planned = solve_auto(Function(run, mlp(2)), "1GiB", rows())
    for _ in range(3):
        train_step(planned, rows())
    assert count() == 3


def test_a_forward_that_prints_has_a_plan_at_once_and_prints_once(capsys):
    planned = solve_auto(Function(lambda body, x: print("step") or body(x), mlp()), "60%", rows())
    assert planned.plan.mode == "live" and planned.plan.peak_bytes
    train_step(planned, rows())
    assert capsys.readouterr().out == "step\n"


def test_torch_func_passes_through():
    module, x = mlp(), rows()
    planned = solve_auto(module, "1GiB")
    want, got = (torch.func.grad(lambda x, f=f: f(x).sum())(x) for f in (module, planned))
    assert torch.equal(want, got)


def test_a_trial_plans_at_once_and_leaves_no_trace():
    def forward(body, x):
        return branching(body, x.mul_(random.random() + np.random.rand()))

    module, x = Function(forward, mlp(extra=lambda: [nn.BatchNorm1d(32), nn.Dropout()])), rows()
    before = snapshot(module, (random.getstate()[1], np.random.get_state()[2]), x)
    planned = solve_auto(module, "60%", x)
    after = snapshot(module, (random.getstate()[1], np.random.get_state()[2]), x)
    assert differences(before, after, tolerance=0) == []
    assert planned.plan.mode == "live" and recomputed(planned.plan)
    assert step_peak(planned, x) <= planned.plan.budget_bytes < 0.63 * step_peak(module, x)
    with pytest.raises(BudgetError, match="would do"):
        solve_auto(module, "2%", x)


def test_a_module_with_a_hook_is_not_tried():
    module, seen = mlp(), []
    module[2].register_forward_hook(lambda *_: seen.append(1))
    planned = solve_auto(module, "60%", rows())
    assert planned.plan is None and not seen
    train_step(planned, rows())
    assert seen == [1] and "hook" in str(planned.plan)


def test_a_module_that_keeps_being_captured_goes_live():
    module = Function(lambda body, x: body(x) * body.gain, mlp())

    def use(module, x):
        results = []
        for step in range(8):
            module.parts[0].gain = 1 / (step + 1)
            results.append(train_step(module, x))
        return results

    with warnings.catch_warnings(action="ignore"):
        planned = assert_like_eager(
            module, (rows(),), use, tolerance=0, time_limit=0.2, mode="auto"
        )
    assert planned.plan.mode == "live" and "gain" in str(planned.plan)


def test_a_graphs_plan_for_a_module_that_cannot_be_watched_is_made_again_live():
    module, x = Function(scaled, mlp()), rows()
    plan = solve_auto(module, "60%", x, mode="graph").plan

    def use(module, x):
        results = []
        for gain in 1.0, 0.5, 0.25:
            token = GAIN.set(gain)
            results.append(train_step(module, x))
            GAIN.reset(token)
        return results

    with pytest.warns(UserWarning, match="planned again, live, because.*ContextVar") as caught:
        planned = assert_like_eager(module, (x,), use, "60%", 0, plan=plan, mode="auto")
    assert planned.plan.mode == "live" and len(caught) == 1
    assert step_peak(planned, x) <= planned.plan.budget_bytes == plan.budget_bytes
    assert solve_auto(module, "60%", x, plan=plan, mode="graph").plan.mode == "graph"
    with pytest.raises(InputError, match="mode"):
        solve_auto(module, "60%", plan=plan, mode="live")


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("cause", ["ContextVar", "environ"])
def test_a_budget_that_only_the_graph_meets_is_refused_with_the_cause(cause, has_example):
    read = (lambda: GAIN.get()) if cause == "ContextVar" else (lambda: len(os.environ) * 0 + 1)
    module = Function(lambda a, x: (a(x)[:, :, None] * x[:, None] * read()).sin().sum(), mlp(1))
    x = rows()
    assert step_peak(solve_auto(module, "1MiB", x, mode="graph"), x) <= 2**20
    with pytest.raises(BudgetError, match=f'(?s)runs live.*{cause}.*mode="graph"'):
        train_step(solve_auto(module, "1MiB", *[x] * has_example), x)
    assert all(each.grad is None for each in module.parameters())


def test_a_late_double_backward_turns_the_module_live():
    def use(module, x):
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    with warnings.catch_warnings(action="ignore"):
        planned = assert_like_eager(mlp(), (rows(requires_grad=True),), use, "4MiB", mode="auto")
    use(planned, rows(requires_grad=True))
    assert planned.plan.mode == "live" and "create_graph" in str(planned.plan)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        return self.body(x)

    def loss(self, x):
        return self(x).square().mean()


def test_another_method_warns_once_and_names_within():
    planned, x = solve_auto(Autoencoder(), "60%", rows()), rows()
    planned.loss(x).backward()
    with torch.no_grad():
        planned.encode(x)
    budget = planned.plan.budget_bytes
    step = checkmate_py.within(budget, "anneal", time_limit=0.3)(lambda: planned.encode(x).sum())
    planned.zero_grad()
    assert peak_bytes(lambda: step().backward()) <= budget
    with pytest.warns(UserWarning, match="encode.*within") as caught:
        planned.encode(x), planned.encode(x)
    assert len(caught) == 1


def test_verify_copies_and_marks():
    planned = solve_auto(mlp(extra=lambda: [nn.Dropout()]), "50%", rows(), mode="live")
    train_step(planned, rows())
    found = checkmate_py.verify(planned, rows())
    assert found.gradient_difference == found.output_difference == 0
    assert found.peak_bytes < 0.6 * found.baseline_peak_bytes
    for twin in copy.deepcopy(planned), pickle.loads(pickle.dumps(planned)):
        assert step_peak(twin, rows()) <= planned.plan.budget_bytes and twin.plan.mode == "live"

    def forward(body, x):
        return body[3:](checkmate_py.mark_checkpoint(body[:3](x)))

    marked = assert_like_eager(
        Function(forward, mlp()), (rows(),), budget="min", tolerance=0, solver="marks", mode="live"
    )
    assert marked.plan.solver == "marks" and recomputed(marked.plan)


@pytest.mark.parametrize("mode", ["graph", "live"])
def test_a_fused_optimizers_step_before_a_rerun_is_an_error(mode):
    module = Function(lambda first, second, x: second(first(x).detach()), mlp(3), mlp(3))
    planned, weights = solve_auto(module, "min", mode=mode), list(module.parts[0].parameters())
    train_step(planned, rows())
    output = planned(rows())
    for each in weights:
        each.grad = torch.ones_like(each)
    torch.optim.Adam(weights, fused=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.sum().backward()


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, x):
        ctx.part = part
        ctx.save_for_backward(x)
        return part(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.part(x).backward(gradient)
        return None, x.grad


def test_a_backward_inside_a_node_is_counted():
    module = Function(lambda a, b, x: OwnCheckpoint.apply(b, a(x)).sum(), mlp(8), mlp(3))
    budget = int(0.6 * step_peak(module, rows()))
    assert step_peak(solve_auto(module, budget, mode="live"), rows()) <= budget


def test_an_unknown_mode_is_refused():
    with pytest.raises(InputError, match="unknown mode"):
        solve_auto(mlp(), "60%", mode="eager")
