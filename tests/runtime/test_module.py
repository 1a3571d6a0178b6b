"""The planned module stands in for the original."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

from checkmate_py import UnsupportedError
from tests.support import assert_like_eager, mlp, recomputed, rows, solve, train_step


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
