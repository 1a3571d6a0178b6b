"""A kernel that is called through a pointer is refused before it gets a null one."""

import contextlib

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from checkmate_py import UnsupportedError
from tests.support import Function, mlp, rows, solve

pytestmark = pytest.mark.each_device

ADDRESSES = {
    "data_ptr": lambda y: y.data_ptr(),
    "storage": lambda y: y.untyped_storage().data_ptr(),
    "array interface": lambda y: y.__cuda_array_interface__["data"][0],
    "dlpack": lambda y: y.__dlpack__(),
    "native code": to_dlpack,  # it asks in C++, as an extension does
}


def with_kernel(launch, phase):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty_like(x)
            return (phase == "forward" and launch(y), y)[1]

        @staticmethod
        def backward(ctx, gradient):
            y = torch.empty_like(gradient)
            return (phase == "backward" and launch(y), y)[1]

    return Function(lambda net, x: Kernel.apply(net(x)).sum(), mlp(1))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", ADDRESSES)
def test_it_is_refused(name, phase):
    def launch(y):
        ADDRESSES[name](y)
        pytest.fail("the kernel was launched")

    with pytest.raises(UnsupportedError, match=r"address|pointer"):
        solve(with_kernel(launch, phase), "1GiB", rows())


def test_it_is_refused_even_if_forward_catches_the_error():
    def launch(y):
        with contextlib.suppress(Exception):
            ADDRESSES["storage"](y)

    with pytest.raises(UnsupportedError, match="address"):
        solve(with_kernel(launch, "forward"), "1GiB", rows())
    assert "data_ptr" not in vars(torch.UntypedStorage)
