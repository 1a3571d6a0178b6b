"""Calls that read NumPy's memory or another process's can be rerun, whoever refills it."""

import numpy as np
import pytest
import torch

from checkmate_py.tracing import writes
from tests.live.test_within import assert_holds
from tests.support import within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def from_numpy():
    array = torch.randn(2, 512, 32).numpy().copy()
    return torch.from_numpy(array), array


def from_shared_memory():
    tensor = torch.randn(2, 512, 32).share_memory_()
    return tensor, tensor.numpy()


def from_a_worker():
    loader = torch.utils.data.DataLoader([torch.randn(2, 512, 32)], batch_size=None, num_workers=1)
    (tensor,) = loader
    return tensor, tensor.numpy()


@pytest.mark.slow_but_first
@pytest.mark.parametrize("when", ["never", "before backward", "in backward"])
@pytest.mark.parametrize("make", [from_numpy, from_shared_memory, from_a_worker])
def test_a_batch_that_every_layer_reads(make, when):
    torch.manual_seed(0)
    batch, array = make()
    first = array.copy()

    def refill(*_):
        np.add(array, 1, out=array)

    def job(net, limit):
        array[:] = first
        with limit:
            x = net[0](batch[0] * 2)
            for index in range(32):
                x = (x + batch[index % 2]).sin()
            loss = (x * batch[1]).sum()  # eager saves the batch itself, and so sees it refilled
        if when == "before backward":
            refill()
        elif when == "in backward":
            x.register_hook(refill)
        del x
        loss.backward()

    assert_holds(job, 0.5)


@pytest.mark.parametrize("through", ["numpy", "torch"])
def test_a_batch_that_forward_refills(through):
    def job(net, limit):
        array = np.ones((2, 512, 32), "float32")
        with limit:
            batch = torch.from_numpy(array)
            x = net[0](batch[0] * 2)
            for index in range(32):
                if index in (24, 28):
                    (array if through == "numpy" else batch)[1] += 1
                x = (x + torch.addcmul(batch[0], batch[0], batch[1])).sin()
            loss = x.sum()
        loss.backward()

    assert_holds(job, 0.6)


def test_a_data_set_is_not_copied(monkeypatch):
    data = torch.from_numpy(np.zeros((2**18, 32), "float32"))
    monkeypatch.delattr(writes, "copy_of")
    with within("1GiB"):
        loss = (data[:512] + torch.ones(32, requires_grad=True)).sin().sum()
    loss.backward()


def test_a_copy_is_aligned_as_numpys_memory_is():
    for skipped in range(16):
        tensor = torch.from_numpy(np.zeros(64, "float32")[skipped:])
        assert writes.copy_of(tensor).data_ptr() % 64 == tensor.data_ptr() % 64
