"""Kernels that are called through pointers are never skipped, and never remade wrongly."""

import ctypes

import numpy as np
import pytest
import torch

from tests.live.test_within import assert_holds, stepping

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")
calls = []


def at(address, like):
    pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, (like.numel(),))


VIEWS = {
    "tensor": lambda x: at(x.data_ptr(), x),
    "storage": lambda x: at(x.untyped_storage().data_ptr(), x),
    "numpy": lambda x: x.detach().numpy().reshape(-1),
    "dlpack": lambda x: np.from_dlpack(x.detach()).reshape(-1),
}


class Sine(torch.autograd.Function):
    """As a Triton kernel is wrapped. Like Liger's, its backward writes over what it saved."""

    @staticmethod
    def forward(ctx, x, view):
        calls.append("forward")
        y = torch.empty_like(x)
        np.sin(view(x), out=view(y))
        ctx.save_for_backward(x)
        ctx.view = view
        return y

    @staticmethod
    def backward(ctx, gradient):
        calls.append("backward")
        (x,), gradient = ctx.saved_tensors, gradient.contiguous()
        ctx.view(x)[:] = np.cos(ctx.view(x)) * ctx.view(gradient)
        return x, None


@pytest.mark.slow_but_first
@pytest.mark.parametrize("how", VIEWS)
def test_a_kernel_in_an_autograd_function(how):
    def loss_of(net, x):
        for index, layer in enumerate(net):
            x = layer(Sine.apply(x * 2, VIEWS[how]) if index % 4 == 1 else x)
        return x.sum()

    calls.clear()
    assert_holds(stepping(loss_of), 0.7)
    assert calls == (["forward"] * 2 + ["backward"] * 2) * 6


@pytest.mark.slow_but_first
@pytest.mark.parametrize("how", VIEWS)
def test_a_write_to_what_an_earlier_operator_has_read(how):
    def loss_of(net, x):
        for index, layer in enumerate(net):
            noise = torch.rand_like(x)
            x = layer(x + noise)
            if index % 4 == 1:
                VIEWS[how](noise)[:] = 7
                x = x * noise.sin()
        return x.sum()

    assert_holds(stepping(loss_of), 0.7)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("how", VIEWS)
def test_a_write_to_a_saved_tensor_that_no_operator_reads_again(how):
    def loss_of(net, x):
        for index, layer in enumerate(net):
            hidden = layer(x)
            x = hidden.sin()
            if index % 4 == 1:
                VIEWS[how](hidden)[:100] *= 2
        return x.sum()

    assert_holds(stepping(loss_of), 0.7)


def test_a_pointer_that_is_taken_early_and_used_late():
    def loss_of(net, x):
        shift = torch.zeros_like(x)
        view = VIEWS["tensor"](shift)
        for layer in net[:2]:
            view += 1
            x = layer(x + shift)
        return net[2:](x).sum()

    assert_holds(stepping(loss_of), 0.7)
