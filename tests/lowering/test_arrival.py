"""A gradient that arrives with other strides than its output's gives eager's bits, in budget."""

import pytest
import torch
from torch import nn

from tests.support import assert_like_eager, peak_bytes, solve

GRADIENTS = {
    "contiguous": lambda shape: torch.randn(shape),
    "expanded": lambda shape: torch.tensor(0.3).expand(shape),
    "reversed": lambda shape: torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    "sliced": lambda shape: torch.randn(*shape, 2)[..., 1],
}


def check(module, x, gradient, is_copied=True):
    """Where a kernel copies the gradient, the lowest peak has no room for other strides."""

    def use(module, x):
        (result := module(x)).backward(gradient)
        return result

    assert_like_eager(module, (x,), use, "1GiB" if is_copied else "min", 0, time_limit=0.5)
    planned = solve(module, "min", x, time_limit=0.5)
    assert peak_bytes(lambda: use(planned, x)) <= planned.plan.budget_bytes


@pytest.mark.parametrize("kind", GRADIENTS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("tail", [[], [nn.ReLU6, nn.Tanh]])
def test_batch_norm(tail, layout, kind):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), *(make() for make in tail))
    x = torch.randn(4, 6, 19, 7).contiguous(memory_format=layout)
    check(module.to(memory_format=layout), x, GRADIENTS[kind](x.shape), is_copied=False)


@pytest.mark.parametrize("kind", GRADIENTS)
def test_channels_last_relu6_at_nan(kind):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), nn.ReLU6())
    x = torch.randn(4, 6, 19, 7).contiguous(memory_format=torch.channels_last)
    x[:, 0, ::2] = torch.nan
    check(module.to(memory_format=torch.channels_last), x, GRADIENTS[kind](x.shape))


@pytest.mark.parametrize("kind", GRADIENTS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [1, 3])
def test_a_convolution(size, layout, kind):
    torch.manual_seed(0)
    module = nn.Conv2d(6, 6, size, padding="same").to(memory_format=layout)
    x = torch.randn(4, 6, 19, 7).contiguous(memory_format=layout)
    check(module, x, GRADIENTS[kind](x.shape))


@pytest.mark.parametrize("kind", GRADIENTS)
def test_a_linear_layer(kind):
    torch.manual_seed(0)
    check(nn.Linear(33, 65), torch.randn(301, 33), GRADIENTS[kind]((301, 65)))
