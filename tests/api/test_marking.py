import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.fx import symbolic_trace

from checkmate_py import BudgetError, CheckmateError, apply_regions, mark_regions
from tests.regions.helpers import CHECKPOINT, calls, labelled, seen_after
from tests.support import differences, mlp, peak_bytes, rows, snapshot, step_peak, train_step

SOLVERS = ["chen_greedy", "chen_sqrt"]


def labels(gm):
    return [node.meta.get(CHECKPOINT) for node in calls(gm)]


def convolutions():
    torch.manual_seed(0)
    layers = []
    for _ in range(8):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout()]
    return symbolic_trace(nn.Sequential(*layers)), torch.randn(8, 8, 24, 24)


def whole_step_peak(module, x):
    """As a budget counts it, with the output's gradient."""

    def step():
        output = module(x)
        output.backward(torch.ones_like(output))

    module.zero_grad()
    return peak_bytes(step, x.device)


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (torchvision.models.resnet18, (4, 3, 160, 160)),
        (lambda: torchvision.models.DenseNet(8, (2, 3, 3, 2), 16, num_classes=10), (4, 3, 64, 64)),
    ],
    ids=["resnet18", "densenet"],
)
def test_vision_models_give_eagers_results_at_a_lower_peak(build, shape, solver):
    torch.manual_seed(0)
    model, x = build(), torch.randn(shape)
    applied = apply_regions(mark_regions(symbolic_trace(copy.deepcopy(model)), (x,), solver))
    assert differences(seen_after(model, (x,)), seen_after(applied, (x,)), tolerance=0) == []
    assert whole_step_peak(applied, x) < 0.95 * whole_step_peak(model, x)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_measured_peak_fits_and_a_looser_budget_reruns_less(solver, device):
    gm, x = (each.to(device) for each in convolutions())
    with pytest.raises(BudgetError, match="lowest peak") as caught:
        mark_regions(gm, (x,), solver, "1 KiB")
    lowest, eager = caught.value.smallest_found, whole_step_peak(gm, x)
    rerun = []
    for budget in (lowest, (lowest + eager) // 2, 2 * eager):
        mark_regions(gm, (x,), solver, budget)
        assert whole_step_peak(apply_regions(gm), x) <= budget
        rerun.append(sum(label is not None for label in labels(gm)))
    assert rerun[0] > rerun[1] > rerun[2] == 0


def test_the_lowest_peak_is_predicted_closely_under_autocast():
    gm, x = convolutions()
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(BudgetError) as caught:
            mark_regions(gm, (x,), budget="1%")
        applied = apply_regions(mark_regions(gm, (x,)))
    measured = whole_step_peak(Autocast(applied), x)
    assert 0.95 * caught.value.smallest_found < measured <= caught.value.smallest_found


class Autocast(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return self.inner(x)


def test_marking_runs_no_step_and_changes_nothing_but_labels():
    gm, x = symbolic_trace(mlp(16, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout()])), rows(1024)
    train_step(gm, x.requires_grad_())
    before = snapshot(gm, None, (x,))
    used = peak_bytes(lambda: mark_regions(gm, (x,), budget="50%"))
    assert differences(before, snapshot(gm, None, (x,)), tolerance=0) == []
    assert used < 0.2 * step_peak(gm, x)


def test_a_model_on_the_meta_device_can_be_marked():
    gm = symbolic_trace(mlp(16).to("meta"))
    assert mark_regions(gm, torch.empty(2**28, 32, device="meta"), budget="50%") is gm
    assert labels(gm)[0] == 0
    assert labels(gm)[-1] is None


def test_old_labels_are_replaced_unless_the_budget_is_missed():
    gm = labelled(mlp(2), [7, 7, 7, 7])
    with pytest.raises(BudgetError):
        mark_regions(gm, (rows(),), budget="1%")
    assert labels(gm) == [7] * 4
    assert labels(mark_regions(gm, (rows(),), budget="100%")) == [None] * 4


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x.sin(), lambda x: x.argmax() + 1])
def test_a_graph_with_nothing_to_gain_gets_no_labels(function):
    assert not any(labels(mark_regions(symbolic_trace(function), (rows(),))))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"gm": mlp(1)}, "GraphModule"),
        ({"solver": "cpsat"}, "solver 'cpsat'"),
        ({"budget": "lots"}, "budget 'lots'"),
        ({"example_inputs": ()}, "example_inputs"),
        ({"gm": labelled(mlp(1), [0], [True])}, "'_0_0'"),
    ],
)
def test_a_bad_argument_is_named(arguments, named):
    with pytest.raises(CheckmateError, match=named):
        mark_regions(**{"gm": symbolic_trace(mlp(1)), "example_inputs": (rows(),)} | arguments)
