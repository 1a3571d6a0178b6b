"""The planned module stands in for the original."""

import copy
import functools
import inspect
import io
import pickle
import types

import pytest
import torch
from torch import nn

from checkmate_py import UnsupportedError, verify
from tests.support import (
    Function,
    assert_like_eager,
    mlp,
    recomputed,
    rows,
    solve,
    step_peak,
    train_step,
)

pytestmark = pytest.mark.usefixtures("brief_annealing")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, gain=1.0):
        return self.body(x) * gain


def test_it_shares_the_originals_class_and_state():
    module = Scaled()
    planned = solve(module, "80%")
    assert isinstance(planned, Scaled) and type(planned).__name__ == "Scaled"
    assert inspect.signature(planned.forward) == inspect.signature(module.forward)
    assert list(planned.state_dict()) == list(module.state_dict())
    planned.eval().note = 1
    assert not module.training and module.note == 1 and not hasattr(module, "plan")


def test_a_forward_set_on_it_does_not_reach_the_original():
    module, x = Scaled(), rows()
    planned = solve(module, "80%")
    inner = planned.forward
    planned.forward = lambda x: inner(x) + 1
    assert torch.equal(planned(x), module(x) + 1)


def test_a_slice_of_a_planned_sequential_is_plain():
    assert type(solve(mlp(), "80%")[:2]) is nn.Sequential


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("trace", [lambda net: net, torch.fx.symbolic_trace])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_torch_save, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_is_planned_and_independent(duplicate, trace):
    planned, x = solve(trace(mlp()), "80%", rows()), rows()
    twin = duplicate(planned)
    assert torch.equal(train_step(twin, x), planned(x))
    assert all(weight.grad is None for weight in planned.parameters())
    assert recomputed(twin.plan) and twin.plan.budget_bytes == planned.plan.budget_bytes


def test_an_edited_graph_is_planned_again():
    def use(gm, x):
        before = train_step(gm, x)
        (output,) = gm.graph.find_nodes(op="output")
        with gm.graph.inserting_before(output):
            output.args = (gm.graph.call_function(torch.neg, output.args),)
        gm.recompile()
        return before, train_step(gm, x)

    assert recomputed(assert_like_eager(torch.fx.symbolic_trace(mlp()), (rows(),), use).plan)


def test_planned_modules_nest_and_can_be_planned_again():
    inner = solve(mlp(), "80%")
    assert_like_eager(nn.Sequential(inner, mlp(2)), (rows(),))
    assert solve(inner, "1GiB", rows()).plan.overhead == 0


def test_torch_compile_around_it_runs_the_plan():
    def use(module, x):
        return train_step(torch.compile(module, backend="eager"), x)

    assert recomputed(assert_like_eager(Scaled(), (rows(),), use).plan)


def test_torch_compile_inside_it_is_planned_as_eager():
    def use(module, x):
        module.body = torch.compile(module.body, backend="eager")
        return train_step(module, x)

    assert recomputed(assert_like_eager(Scaled(), (rows(),), use).plan)


def test_data_parallel_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="DataParallel"):
        solve(nn.DataParallel(mlp()), "80%")


@pytest.mark.parametrize("when", ["before", "after", "the original, after", "around"])
def test_a_compiled_module_runs_its_plan(when):
    module, x = Scaled(), rows()
    budget = int(0.8 * step_peak(module, x))
    if when == "before":
        module.compile(backend="eager")
    planned = solve(torch.compile(module, backend="eager") if when == "around" else module, budget)
    if when.endswith("after"):
        (planned if when == "after" else module).compile(backend="eager")
    assert step_peak(planned, x) <= budget < step_peak(module, x)
    with torch.no_grad():
        assert torch.equal(planned(x), module.body(x))


def halved(self, x):
    return self.body(x) / 2


REPLACEMENTS = {
    "method": lambda module: types.MethodType(halved, module),
    "closure": lambda module: lambda x: halved(module, x),
    "partial": lambda module: functools.partial(halved, module),
}


@pytest.mark.parametrize("form", REPLACEMENTS)
def test_an_assigned_forward_is_planned(form):
    def use(module, x):
        train_step(module, x)
        module.forward = REPLACEMENTS[form](module)
        return train_step(module, x), train_step(module.forward, x)

    planned = assert_like_eager(Scaled(), (rows(),), use, tolerance=0)
    assert step_peak(planned, rows()) <= planned.plan.budget_bytes
    compiled = torch.compile(planned, backend="eager")
    assert step_peak(compiled, rows()) <= planned.plan.budget_bytes
    assert list(inspect.signature(planned.forward).parameters) == ["x"]
    for count in 512, 64:
        report = verify(planned, rows(count))
        assert report.output_difference == report.gradient_difference == 0
        assert report.peak_bytes < report.baseline_peak_bytes
    del planned.forward
    assert torch.equal(planned(rows()), planned.body(rows()))


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_wrapper_with_effects_runs_at_every_call(reads_first):
    planned, x, log = solve(Scaled(), "80%"), rows(), []
    inner, planned.calls = planned.forward, 0

    def logged(x, note):
        planned.calls += 1
        log.append(x.sum().item() if reads_first else note)
        result = inner(x.to("cpu") + torch.rand(()))
        log.append(result.sum().item())
        return result

    planned.forward = logged
    torch.manual_seed(0)
    got = [train_step(planned, x, f"step {step}") for step in range(3)]
    torch.manual_seed(0)
    assert all(torch.equal(each, planned.body(x + torch.rand(()))) for each in got)
    assert planned.calls == 3 and len(log) == 6 and recomputed(planned.plan)


def test_a_forward_that_wraps_or_replaces_by_a_switch_is_planned_under_a_wrapper():
    planned, x, losses = solve(Scaled(), "80%", rows()), rows(), []
    first = planned.forward

    def either(self, x, fused=False):
        return halved(self, x) if fused else first(x)

    def logged(*args, **kwargs):
        result = second(*args, **kwargs)
        losses.append(result[0, 0].item())
        return result

    planned.forward = types.MethodType(either, planned)
    second, planned.forward = planned.forward, logged
    for fused in False, True, False, True:
        assert step_peak(planned, x, fused=fused) <= planned.plan.budget_bytes
        assert losses[-1] == planned.body(x)[0, 0].item() / (1 + fused)
    assert len(losses) == 8 and verify(planned, x, fused=True).gradient_difference == 0


def test_a_wrapper_that_stops_delegating_is_planned_all_the_same():
    planned, x = solve(Scaled(), "80%", rows()), rows()
    inner, planned.direct = planned.forward, False
    planned.forward = lambda x: halved(planned, x) if planned.direct else inner(x)
    train_step(planned, x)
    planned.direct = True
    for planned.direct in True, False, True:
        assert step_peak(planned, x) <= planned.plan.budget_bytes


def test_an_assigned_forward_that_can_be_no_graph_runs_live():
    planned = solve(Scaled(), "80%")
    planned.forward = lambda x: planned.body(x) * x.max().item()
    train_step(planned, rows())
    assert "reads a tensor's value" in str(planned.plan) and planned.plan.mode == "live"


@pytest.mark.parametrize("form", ["method", "partial"])
def test_a_deep_copy_keeps_an_assigned_forward(form):
    planned, x = solve(Scaled(), "80%", rows()), rows()
    planned.forward = REPLACEMENTS[form](planned)
    planned.remembered = planned.forward
    twin = copy.deepcopy(planned)
    assert torch.equal(train_step(twin, x), planned(x))
    assert all(weight.grad is None for weight in planned.parameters())
    assert step_peak(twin, x) <= planned.plan.budget_bytes
    assert twin.remembered == twin.forward


def test_a_forward_assigned_to_a_planned_submodule_is_honoured():
    inner, x = solve(Scaled(), "80%"), rows()
    outer = solve(nn.Sequential(inner), "80%", x)
    inner.forward = types.MethodType(halved, inner)
    assert torch.equal(outer(x), inner.body(x) / 2)


@pytest.mark.parametrize("form", [None, *REPLACEMENTS])
def test_accelerate_wraps_and_unwraps_it(form):
    accelerate = pytest.importorskip("accelerate")
    peaks = []

    def use(module, x):
        if form:
            module.forward = REPLACEMENTS[form](module)
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        results = [train_step(accelerator.prepare(module), x)]
        peaks.append(step_peak(module, x))
        results.append(train_step(accelerator.unwrap_model(module, keep_fp32_wrapper=False), x))
        peaks.append(step_peak(module, x))
        return results

    accelerate.state.AcceleratorState._reset_state(True)
    try:
        assert_like_eager(Scaled(), (rows(),), use, "min", tolerance=0)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert peaks[2] < peaks[0] and peaks[3] < peaks[1]


def test_a_wrapper_runs_once_for_each_call_even_the_first():
    module, batches = Scaled(), iter([rows(8), rows(9)])
    planned = solve(module, "1GiB")
    inner = planned.forward
    module.register_buffer("mean", torch.ones(32))
    planned.forward = lambda: inner(next(batches) - module.mean)
    assert [len(planned()) for _ in range(2)] == [8, 9]


@pytest.mark.filterwarnings("error:checkmate_py")
@pytest.mark.parametrize("first", [True, False])
def test_what_a_wrapper_trains_itself_is_inside_the_budget(first):
    planned, x = solve(Scaled(), "80%"), rows()
    passes = [planned.forward, planned.body][:: -1 if first else 1]
    planned.forward = lambda x: sum(each(x) for each in passes)
    assert step_peak(planned, x) <= planned.plan.budget_bytes and recomputed(planned.plan)


def test_outputs_are_those_of_the_forward_that_a_wrapper_calls():
    module = Function(lambda body, x: {"loss": (y := body(x)).sum(), "all": y}, mlp())
    planned = solve(module, "80%", outputs=["loss"])
    inner = planned.forward
    planned.forward = lambda x: list(inner(x).values())
    assert planned(rows())[1] is None
    planned.forward = lambda x: module(x)
    assert planned(rows())["all"] is None


def test_a_replacement_that_first_edits_its_input_edits_it_once():
    planned, x = solve(Scaled(), "80%"), rows()
    planned.forward = lambda x: planned.body(x.mul_(2))
    for _ in range(2):
        train_step(planned, x)
    assert torch.equal(x, 4 * rows()) and recomputed(planned.plan)


@pytest.mark.parametrize("again", [copy.copy, pickle.dumps, lambda each: solve(each, "1GiB")])
def test_an_assigned_forward_is_not_dropped_in_silence(again):
    planned = solve(Scaled(), "80%")
    planned.forward = lambda x: planned.body(x)
    with pytest.warns(UserWarning, match="left behind"):
        again(planned)
