"""Small steps that each need one particular care."""

import types
import warnings

import pytest
import torch
from torch import nn

from checkmate_py import BudgetError
from tests.support import Function, assert_like_eager, mlp, peak_bytes, rows, solve, step_peak


@pytest.mark.parametrize("budget", ["1GiB", "min"])
@pytest.mark.filterwarnings("ignore:checkmate_py. backward brought")
def test_bert_with_a_loss_on_its_hidden_state(budget):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=24, num_hidden_layers=2, intermediate_size=16
    )

    def use(module, tokens):
        for _ in range(2):
            module(tokens).last_hidden_state.relu().sum().backward()

    model = transformers.BertModel(config).train()
    assert_like_eager(model, (torch.randint(100, (2, 8)),), use, budget, 0, time_limit=0.3)


def test_a_second_forward_that_may_be_over_the_budget_warns():
    module = Function(lambda net, x: (net(x), net(x.sin())), mlp(2))
    planned = solve(module, "min", rows())
    with pytest.warns(UserWarning, match="over the budget"):
        planned(rows())[0].sum().backward()
    with warnings.catch_warnings(action="error"):
        planned(rows())[0].sum().backward()


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag, lambda z: z.t().conj().t()])
def test_lazily_conjugated_inputs_and_gradients(view):
    def forward(net, z):
        h = net(z.imag if z.is_complex() else z)
        return torch.complex(h, h.sin()) * z

    def use(module, z):
        (module(view(z)).conj() * z).real.sum().backward()

    z = torch.randn(64, 32, dtype=torch.cfloat, requires_grad=True)
    assert_like_eager(Function(forward, mlp(3)), (z,), use, "min", tolerance=0)


@pytest.mark.parametrize("loss", [nn.SoftMarginLoss, nn.BCELoss, nn.SmoothL1Loss])
def test_a_scalar_loss_that_keeps_a_large_storage(loss):
    target = torch.rand(512, 32).round()
    module = Function(lambda net, x: (loss()(net(x).sigmoid(), target) * 2).sin(), mlp(1))
    planned = solve(module, "min", rows())
    assert step_peak(planned, rows()) <= planned.plan.peak_bytes


def test_a_step_that_captures_again_counts_what_the_capture_keeps():
    def forward(net, x):
        if net.config.kind is None:  # as Hugging Face's classifiers settle their problem_type
            net.config.kind = "regression"
        h = net(x) * 0.5 * torch.tensor(3.0) * 0.25
        return {"loss": h.square().mean(), "logits": h}

    def step():
        result = planned(x)
        result["loss"].backward()

    net, x = mlp(2), rows()
    net.config = types.SimpleNamespace(kind=None)
    planned = solve(Function(forward, net), "min", x)
    step()
    planned.zero_grad()
    assert peak_bytes(step) <= planned.plan.budget_bytes


def refusal(module, budget, x, **options):
    with pytest.raises(BudgetError) as caught:
        solve(module, budget, x, **options)
    assert "Checkmate" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("budget", "unit"), [("1%", "%"), ("1 kB", " KB"), ("2KiB", " KiB"), (999, " B")]
)
def test_an_unmet_budget_gives_one_that_is_met_in_the_same_units(budget, unit):
    enough = refusal(mlp(), budget, rows()).split('"')[1]
    plan = solve(mlp(), enough, rows()).plan
    assert enough.endswith(unit) and plan.peak_bytes <= plan.budget_bytes <= 1.02 * plan.peak_bytes


def test_an_unmet_budget_names_what_holds_the_floor_up():
    wide = nn.Sequential(nn.Linear(32, 4096), nn.Softmax(1))
    gradients = refusal(mlp(4, 512), "1%", rows(2, 512))
    assert "the weights' gradients" in gradients and "Use a smaller batch" not in gradients
    logits = refusal(nn.Sequential(mlp(), wide[0]), "1%", rows())
    assert "logits, and their gradients (most from 1)" in logits and "loss in forward" in logits
    operator = refusal(
        Function(lambda net, x: net(x).square().sum(), wide), "1%", rows(), exact=True
    )
    assert "one operator, softmax_backward_data in parts.0.1" in operator


def test_a_floor_of_cast_weights_is_not_blamed_on_the_batch():
    head = nn.Linear(32, 8192).requires_grad_(False)
    with torch.autocast("cpu"):
        message = refusal(nn.Sequential(mlp(1), head), "1%", rows(2))
    assert "casts of weights" in message and "Use a smaller batch" not in message


@pytest.mark.parametrize(("batch", "width"), [(2, 8192), (8192, 2)])
def test_a_workspace_is_blamed_on_the_batch_only_if_it_holds_the_batch(batch, width):
    def gapped(count):  # a product copies such an operand
        return torch.randn(count, 64)[:, ::2]

    head = nn.Linear(32, width)
    head.weight = nn.Parameter(gapped(width), requires_grad=False)
    message = refusal(head, "1%", gapped(batch), exact=True)
    assert "is the workspace of" in message.split(";")[0]
    assert ("Use a smaller batch" in message) == (batch > width)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("tail", [nn.Identity, nn.GELU, lambda: nn.BatchNorm2d(32)])
def test_a_gradient_with_other_strides_keeps_to_a_tight_budget(tail, autocast):
    module = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 32, 3), tail())
    x = torch.randn(8, 4, 36, 36)

    def step():
        with torch.autocast("cpu", enabled=autocast):
            output = planned(x)
        output.backward(given)

    with torch.autocast("cpu", enabled=autocast):
        planned = solve(module, "min", x)
        given = torch.rand_like(planned(x), memory_format=torch.channels_last)
    assert peak_bytes(step) <= planned.plan.budget_bytes
