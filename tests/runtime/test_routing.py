"""Each rule in the docstring of runtime/routing.py."""

from contextvars import ContextVar

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import checkmate_py
from checkmate_py import BudgetError, UnsupportedError
from checkmate_py.runtime.planned import runner_of
from checkmate_py.runtime.routing import State, Way
from tests import support
from tests.support import Function, mlp, rows, step_peak, train_step

pytestmark = pytest.mark.usefixtures("brief_annealing")

SCALE = ContextVar("scale", default=2.0)


def unguarded(body, x):
    return body(x) * SCALE.get()


def branching(body, x):
    return body(x) if x.abs().sum() >= 0 else x


def planning(module, budget="80%", mode="auto", **options):
    return checkmate_py.solve(module, budget, "anneal", mode=mode, costs="estimate", **options)


def route_of(planned, *args):
    runner = runner_of(planned)
    route = runner.router.route(args or (rows(),), {}, runner.graphs)
    return route.way, route.reason, runner.router.state


@pytest.mark.parametrize(
    ("mode", "way", "state"),
    [
        ("auto", Way.GRAPH, State.GRAPH_IF_SURE),
        ("graph", Way.GRAPH, State.GRAPH_ONLY),
        ("live", Way.LIVE, State.LIVE),
    ],
)
def test_the_mode_is_the_first_state_and_other_calls_run_plainly(mode, way, state):
    planned = planning(mlp(4), mode=mode)
    with torch.no_grad():
        assert route_of(planned) == (Way.PLAIN, "gradients are off", state)
    with support.within("1GiB"):
        assert route_of(planned) == (Way.PLAIN, "another limit governs it", state)
    assert route_of(planned)[::2] == (way, state)


@pytest.mark.parametrize(("forward", "cause"), [(unguarded, "ContextVar"), (branching, "value")])
def test_a_module_that_has_gone_live_never_comes_back(forward, cause):
    planned = planning(module := Function(forward, mlp(4)))
    way, reason, state = route_of(planned)
    assert (way, state) == (Way.LIVE, State.LIVE) and cause in reason
    module.function = lambda body, x: body(x)
    assert route_of(planned) == (way, reason, state)


def test_a_passing_cause_sends_only_that_call_live():
    planned, seen = planning(mlp(4), "200%"), []
    with FlopCounterMode(display=False):
        seen.append(route_of(planned))
    torch.func.grad(lambda x: seen.append(route_of(planned, x)) or x.sum())(rows())
    assert [each[::2] for each in seen] == [(Way.LIVE, State.GRAPH_IF_SURE)] * 2
    assert route_of(planned)[0] is Way.GRAPH


def test_a_module_that_must_be_a_graph_is_refused_and_keeps_its_state():
    planned = planning(Function(branching, mlp(4)), mode="graph")
    with pytest.raises(UnsupportedError):
        route_of(planned)
    assert runner_of(planned).router.state is State.GRAPH_ONLY


def test_a_step_that_cannot_fit_live_is_refused_before_it_runs():
    planned = planning(Function(unguarded, mlp(4)), "10%")
    with pytest.raises(BudgetError, match=r"runs live.*ContextVar"):
        route_of(planned)
    assert runner_of(planned).router.state is State.GRAPH_IF_SURE


def test_a_share_holds_from_the_first_step_that_leaves_a_graph():
    module = Function(unguarded, mlp(8))
    plain, planned = step_peak(module, rows()), planning(module, "70%")
    planned(rows())
    assert runner_of(planned).planner.request.wanted.size <= 0.72 * plain


@pytest.mark.parametrize(
    ("forward", "mode"), [(unguarded, "auto"), (branching, "auto"), (unguarded, "live")]
)
def test_an_example_gives_a_live_plan_from_a_step_that_leaves_no_trace(forward, mode):
    module = Function(forward, mlp(4, extra=lambda: (nn.BatchNorm1d(32), nn.Dropout())))
    x, state = rows(), torch.get_rng_state()
    before = {name: each.clone() for name, each in module.state_dict().items()}
    planned = planning(module, mode=mode, example_inputs=x)
    assert planned.plan.mode == "live" and planned.plan.peak_bytes <= planned.plan.budget_bytes
    assert all(torch.equal(before[name], each) for name, each in module.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())
    assert all(each.grad is None for each in module.parameters())


def test_a_graph_with_its_own_shapes_is_tried_on_zeros():
    tokens = torch.randint(8, (64,))
    exported = torch.export.export(nn.Sequential(nn.Embedding(8, 32), mlp(2)), (tokens,)).module()
    assert planning(exported, "200%", "live").plan.mode == "live"


def test_a_plan_that_the_user_holds_never_changes():
    planned = planning(Function(lambda body, x: body(x) * torch.tensor(2.0), mlp(4)), "min")
    held = []
    for count in 256, 256, 128, 128:
        train_step(planned, rows(count))
        held.append((planned.plan, dict(vars(planned.plan))))
    assert all(vars(plan) == seen for plan, seen in held)


def test_only_a_first_call_must_have_a_backward():
    planned, x = planning(mlp(4)), rows()
    train_step(planned, x)
    planned.forward = torch.relu
    assert torch.equal(planned(x), x.relu())


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_an_example_is_tried_for_the_outputs_that_are_wanted(mode):
    def forward(body, x):
        features = unguarded(body, x)
        return features.square().mean(), features.repeat(1, 16).tanh()

    module, x = Function(forward, mlp(12)), rows()
    budget = int(0.8 * support.peak_bytes(lambda: module(x)[0].backward()))
    module.zero_grad()
    planned = planning(module, budget, mode, outputs=[0], example_inputs=x)
    assert support.peak_bytes(lambda: planned(x)[0].backward()) <= budget


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_an_example_leaves_an_earlier_graph_alone(mode):
    module = Function(lambda body, x: unguarded(body, x + body.context).sum(), mlp(4))
    weight = torch.ones(32, requires_grad=True)
    module.parts[0].context = context = weight * weight
    context.retain_grad()
    planned = planning(module, "90%", mode, example_inputs=rows())
    assert context.grad is None
    planned(rows()).backward()
    assert torch.equal(2 * context.grad, weight.grad)


def test_an_example_leaves_no_gradient_or_version_behind():
    module = Function(
        lambda body, x: Sets.apply(branching(body, x)), mlp(2, extra=lambda: [nn.BatchNorm1d(32)])
    )
    weight = module.parts[0][0][0].weight

    class Sets(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            weight.grad = torch.ones_like(weight)
            return gradient

    versions = [each._version for each in module.buffers()]
    planning(module, "200%", example_inputs=rows())
    assert weight.grad is None and [each._version for each in module.buffers()] == versions


def test_a_bad_example_is_named_in_live_mode_too():
    with pytest.raises(checkmate_py.InputError, match="rejects these inputs"):
        planning(mlp(2), mode="live", example_inputs=torch.ones(4, 5))
    with pytest.raises(checkmate_py.InputError, match="nothing to differentiate"):
        planning(mlp(2).requires_grad_(False), mode="live", example_inputs=rows())


def test_a_wrapper_that_begins_to_use_weights_later_keeps_to_the_budget():
    module, x = Function(lambda body, _, x: body(x).sum(), mlp(8), mlp(8)), rows()
    budget = int(0.8 * step_peak(module, x))
    planned = planning(module, budget)
    inner = planned.forward
    planned.forward = lambda x, step: inner(x) + (module.parts[1](x).sum() if step > 1 else 0)
    for step in 0, 1:
        planned(x, step).backward()
    assert planned.plan.mode == "graph"
    assert step_peak(planned, x, 2) <= budget
