"""The room that is made for a kernel's first call covers what the call is then found to take."""

import pytest
import torch

from checkmate_py.live import demands
from checkmate_py.live.traits import traits_of
from tests.support import peak_bytes, within

aten = torch.ops.aten


def convolving(size):
    image, weight = torch.ones(2, 8, size, 16).double(), torch.ones(8, 8, 7, 7).double()
    return image, weight, None, [1, 1], [3, 3], [1, 1], False, [0, 0], 1


def attending(size):
    query = torch.ones(1, 1, size, 4)
    return query, query, query


CALLS = {
    "a convolution": (aten.convolution.default, convolving),
    "attention": (aten._scaled_dot_product_flash_attention_for_cpu.default, attending),
    "a number": (aten.mul.Tensor, lambda size: (torch.ones(size, size), 0.5)),
    "a draw": (aten.bernoulli_.float, lambda size: (torch.ones(size, size), 0.5)),
    "a transposed copy": (
        aten.copy_.default,
        lambda size: (torch.ones(size, size), torch.ones(size, size).t()),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_small_call_does_not_hide_the_workspace_of_a_larger_one(name, monkeypatch):
    monkeypatch.setattr(demands, "_shares", {})
    op, arguments = CALLS[name]
    for size in 8, 512, 64:
        args = arguments(size)
        first = demands.FirstCall(traits_of(op), args, {})
        _, demand = first.run(lambda args=args: op(*args), may_copy=True)
        assert demand.total_bytes <= first.safe_bytes


@pytest.mark.filterwarnings("error:checkmate_py")
def test_a_call_with_no_room_for_its_trial_is_not_said_to_have_passed_the_budget():
    """Under a profiler, a kernel that writes is measured on a copy."""
    weight = torch.ones((), requires_grad=True)

    def step(count):
        with within(int(2.6 * 2**19)):
            torch.empty(count, 32).copy_(weight.detach().expand(count, 32))
            loss = weight.sin()
        loss.backward()

    for count in 8, 4096:
        assert peak_bytes(lambda count=count: step(count)) <= 2.6 * 2**19
