"""Autocast applies inside a custom operator's kernel, as in eager."""

import pytest
import torch
from torch import nn

import checkmate_py
from tests.support import differences, recomputed, rows, snapshot, solve


@torch.library.custom_op("autocasting::scaled", mutates_args=())
def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Its result has the dtype of `x`, and other bits under autocast."""
    return (x.float() @ weight).to(x.dtype)


@torch.library.custom_op("autocasting::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Under autocast its result has another dtype than it declares."""
    return x @ weight


def save(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def backward(ctx, gradient):
    (x, weight), gradient = ctx.saved_tensors, gradient.float()
    return (gradient @ weight.T).to(x.dtype), x.float().T @ gradient


for op in scaled, product:
    op.register_fake(lambda x, weight: torch.empty_like(x))
    op.register_autograd(backward, setup_context=save)
    checkmate_py.allow_rerun(op)


class Layer(nn.Linear):
    def __init__(self, op, dtype):
        super().__init__(64, 64)
        self.op, self.dtype = op, dtype

    def forward(self, x):
        return (self.op(x.to(self.dtype), self.weight) + self.bias).sin()


def stack(op, dtype):
    return nn.Sequential(*(nn.Sequential(Layer(op, dtype), Layer(op, dtype)) for _ in range(4)))


def steps(net, forward):
    found = {}
    for step, is_on in enumerate((True, True, True, False)):
        net.zero_grad()
        with torch.autocast("cpu", enabled=is_on):
            loss = forward(rows(512, 64)).sum()
        loss.backward()
        found |= {(step, name): each for name, each in snapshot(net, loss).items()}
    return found


@pytest.mark.parametrize(
    ("op", "dtype", "mode"),
    [
        (scaled, torch.bfloat16, "graph"),
        (scaled, torch.bfloat16, "live"),
        (product, torch.float32, "auto"),
    ],
)
def test_first_runs_and_reruns_have_eagers_bits(op, dtype, mode):
    torch.manual_seed(0)
    net = stack(op, dtype)
    torch.manual_seed(0)
    planned = solve(twin := stack(op, dtype), "70%", mode=mode)
    assert differences(steps(net, net), steps(twin, planned)) == []
    assert recomputed(planned.plan)


def test_so_has_a_region():
    net = stack(product, torch.float32)
    in_regions = steps(net, lambda x: checkmate_py.checkpoint_sequential(net, 4, x))
    assert differences(steps(net, net), in_regions) == []


def test_a_graph_refuses_a_result_whose_dtype_it_cannot_know():
    planned = solve(stack(product, torch.float32), "70%", mode="graph")
    with pytest.raises(checkmate_py.UnsupportedError, match="register_autocast"):
        steps(planned, planned)
