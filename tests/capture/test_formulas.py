"""Where torch takes another branch for a traced tensor, a plan still gives eager's bits."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from checkmate_py import UnsupportedError
from checkmate_py.capture import formulas, resizing
from checkmate_py.ir import kernels
from checkmate_py.passes import premises
from tests.support import (
    assert_like_eager,
    peak_bytes,
    solve,
    step_peak,
)

MODES = pytest.mark.parametrize("mode", ["graph", "live"])


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale)


def negated(module, x):
    (result := module(x)).backward(-torch.rand_like(result))
    return result


def check(function, x, mode="graph"):
    assert_like_eager(Scaled(function), (x.requires_grad_(),), negated, "min", 0, mode=mode)


def data(zeros=0, dtype=torch.float32):
    torch.manual_seed(zeros)
    x = torch.randn(12, 9, 9)
    x.view(-1)[torch.randperm(27)[:zeros]] = 0
    return x.to(dtype)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("zeros", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "product",
    [
        lambda x: x[0, :3].prod(),
        lambda x: x.prod(-1),
        lambda x: x.cumprod(-1),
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


@MODES
@pytest.mark.parametrize(
    ("reduction", "wider"),
    [
        ("mean", {"target", "weight"}),
        ("none", {"target"}),
        ("sum", {"weight"}),
        ("mean", {"pos_weight"}),
    ],
)
def test_half_precision_logits_with_wider_operands(reduction, wider, mode):
    def loss(x):
        operands = {"target": torch.rand(x.shape, dtype=x.dtype)}
        operands |= {name: torch.rand(x.shape) for name in sorted(wider)}
        return functional.binary_cross_entropy_with_logits(x, **operands, reduction=reduction)

    check(loss, data(dtype=torch.bfloat16), mode)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.prod(-1).sum(),
        lambda x: x[0, :3].prod(),
        torch.max,
        lambda x: functional.binary_cross_entropy_with_logits(x.bfloat16(), x.detach().cos()),
    ],
)
@pytest.mark.parametrize("zeros", [0, 2])
def test_a_live_gradient_that_is_differentiated_again(function, zeros):
    def penalty(module, x):
        (slope,) = torch.autograd.grad(module(x), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    x = data(zeros).requires_grad_()
    assert_like_eager(Scaled(function), (x,), penalty, "1GiB", 0, mode="live")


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


def drift(monkeypatch, name):
    """Make our formula for this node one that the running torch no longer has."""
    formula = formulas._BACKWARDS[name]

    def other_bits(*args):
        first, *others = formula.mends[0](*args)
        return first * (1 + 2**-20), *others

    monkeypatch.setitem(formulas._BACKWARDS, name, formula._replace(mends=(other_bits,)))


@MODES
def test_a_stale_formula_gives_way_to_torchs_where_that_is_right(mode, monkeypatch):
    drift(monkeypatch, "BinaryCrossEntropyWithLogitsBackward0")
    check(lambda x: functional.binary_cross_entropy_with_logits(x, x.detach().cos()), data(), mode)


@MODES
@pytest.mark.parametrize(
    ("name", "function"), [("ProdBackward1", lambda x: x.prod(1)), ("MaxBackward1", torch.max)]
)
def test_a_step_is_refused_where_no_formula_gives_eagers_bits(name, function, mode, monkeypatch):
    drift(monkeypatch, name)
    with pytest.raises(UnsupportedError, match=f"computes the gradient of {name[:3]}") as caught:
        check(function, data(), mode)
    assert torch.__version__ in str(caught.value)


def test_a_stale_formula_in_forward_is_refused(monkeypatch):
    monkeypatch.setattr(formulas, "sum_selected", lambda values, mask: values.sum() + 1)
    formulas._needs_sum_of_class_weights.cache_clear()
    with pytest.raises(UnsupportedError, match="label smoothing"):
        test_smoothed_labels_with_class_weights()


def test_a_check_leaves_no_trace_in_the_step_that_asks_for_it():
    def ask():
        assert formulas._mend_for(formula, "ProdBackward0", False, torch.float32, torch.float32)
        assert kernels._drops_as_torch_does(torch.bfloat16)
        assert premises.booleans_are_drawn_as(torch.float32)

    formula, state = formulas._BACKWARDS["ProdBackward0"], torch.get_rng_state()
    for each in formulas._mend_for, kernels._drops_as_torch_does:
        each.cache_clear()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert peak_bytes(ask, "cpu") == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("mode", "rank"), resizing._KERNELS)
def test_resizing_takes_its_own_way_only_while_that_is_eagers(mode, rank, monkeypatch):
    assert resizing._is_eagers_way(mode, rank, None)
    x, by_kernel = torch.randn(2, 2, *[4] * rank), resizing._by_kernel
    monkeypatch.setattr(resizing, "_by_kernel", lambda *args: by_kernel(*args) + 1)
    monkeypatch.setattr(resizing, "_is_eagers_way", resizing._is_eagers_way.__wrapped__)
    assert torch.equal(
        resizing.interpolate(x, 6, mode=mode), functional.interpolate(x, 6, mode=mode)
    )


@pytest.mark.parametrize(
    ("kernel", "premise"),
    [
        ("normalize", "statistics_give_batch_norm"),
        ("widen_mask", "booleans_are_drawn_as"),
        ("unpool", "unpooling_ignores_its_input"),
    ],
)
def test_a_rewrite_is_left_out_where_its_kernel_is_stale(kernel, premise, monkeypatch):
    right = getattr(kernels, kernel)
    monkeypatch.setattr(kernels, kernel, lambda *args: right(*args) + 1)
    monkeypatch.setattr(premises, premise, getattr(premises, premise).__wrapped__)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.MaxPool2d(2)
    assert_like_eager(nn.Sequential(*layers), (torch.randn(2, 3, 8, 8),), budget="min", tolerance=0)
