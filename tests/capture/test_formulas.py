"""Where torch takes another branch for a traced tensor, a plan still gives eager's bits."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import assert_like_eager, solve, step_peak


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale)


def negated(module, x):
    (result := module(x)).backward(-torch.rand_like(result))
    return result


def check(function, x):
    assert_like_eager(Scaled(function), (x.requires_grad_(),), negated, "min", tolerance=0)


def data(zeros=0, dtype=torch.float32):
    torch.manual_seed(zeros)
    x = torch.randn(12, 9, 9)
    x.view(-1)[torch.randperm(27)[:zeros]] = 0
    return x.to(dtype)


@pytest.mark.parametrize("zeros", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "product",
    [
        lambda x: x[0, :3].prod(),
        lambda x: x.prod(-1),
        lambda x: x.prod(1, keepdim=True, dtype=torch.float64),
    ],
)
def test_a_product(product, dtype, zeros):
    check(product, data(zeros, dtype))


def test_a_zero_does_not_take_a_product_over_its_budget():
    planned = solve(Scaled(lambda x: x.prod(1)), "min", data())
    assert step_peak(planned, data(3)) <= planned.plan.budget_bytes


@pytest.mark.parametrize("extreme", [torch.max, torch.min, torch.median, torch.nanmedian])
def test_the_gradient_of_an_extreme_is_zero_elsewhere(extreme):
    check(extreme, data().round())


def test_filling_with_a_learned_value():
    check(lambda x: torch.stack([row.masked_fill(row > 0, row[0, 0]) for row in x]), data())


def test_smoothed_labels_with_class_weights():
    def losses(x):
        targets, weights = torch.randint(9, (12, 9)).repeat(1, 7), torch.rand(9)
        targets[:, ::3] = -100
        return torch.stack(
            [
                functional.cross_entropy(row.repeat(7, 1), target, weights, label_smoothing=0.5)
                for row, target in zip(x, targets, strict=True)
            ]
        )

    check(losses, data())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_half_precision_logits_with_wider_targets(reduction):
    def loss(x):
        return functional.binary_cross_entropy_with_logits(
            x, torch.rand(x.shape), torch.rand(9), reduction=reduction
        )

    check(loss, data(dtype=torch.bfloat16))


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    "spectrum",
    [
        torch.linalg.svdvals,
        torch.linalg.eigvalsh,
        torch.linalg.cond,
        lambda x: torch.linalg.eigvals(x).abs(),
        lambda x: torch.linalg.matrix_norm(x, 2),
        lambda x: x.norm("nuc", (1, 2)),
    ],
)
def test_a_spectrum(spectrum, tracked):
    check(lambda x: spectrum(x if tracked else x.detach()) * x.sum(), data())


def test_the_formulas_hold_at_free_sizes():
    def mixed(x):
        h = functional.logsigmoid(x.mT)
        return h[0].prod(-1).sum() + h[-1].max() + h[1:].masked_fill(h[1:] < -1, h[0, 0, 0]).sum(0)

    def use(module):
        return [negated(module, torch.randn(size, 9, 9)) for size in (5, 7, 12)]

    assert_like_eager(Scaled(mixed), (), use, "1GiB", tolerance=0)
