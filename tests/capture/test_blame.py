"""Only the module's own complaint is reported as its rejecting the inputs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkmate_py import UnsupportedError
from checkmate_py.tracing.refusal import RejectedCallError
from tests.support import rows, solve


class Net(nn.Linear):
    def __init__(self, extra):
        super().__init__(32, 32)
        self.extra, self.norm = extra, nn.BatchNorm1d(32)

    def forward(self, x):
        return self.extra(self, super().forward(x))


@torch.library.custom_op("blame::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@double.register_fake
def _(x):
    raise ValueError("a fault in a shape function")


def split(self, h):
    return torch.tensor_split(h, torch.tensor([2, 4]))[0]


def reworded(self, h):
    try:
        return split(self, h)
    except RuntimeError as error:
        raise ValueError("bad batch") from error


OURS = {
    "tensor_split": split,
    "pin_memory": lambda self, h: h + torch.ones(32).pin_memory(),
    "a copy, as Lightning's log makes": lambda self, h: h + copy.deepcopy(torch.tensor(0.0)),
    "any other operator": lambda self, h: h + double(h.detach()),
    "an error that forward rewords": reworded,
}


@pytest.mark.parametrize("name", OURS)
def test_our_own_failure_is_a_refusal(name):
    with pytest.raises(UnsupportedError, match=r"cannot capture .*test_blame\.py"):
        solve(Net(OURS[name]), "1GiB", rows(8))


def unpack(self, h):
    _, _, width = h.shape
    return h * width


THEIRS = {
    "shapes": lambda self, h: h @ torch.ones(5, 5),
    "broadcast": lambda self, h: h + torch.ones(5),
    "index": lambda self, h: h[:, 32],
    "view": lambda self, h: h.t().view(-1),
    "dtype": lambda self, h: F.embedding(h, self.weight),
    "two dtypes": lambda self, h: torch.bmm(h[None], self.weight[None].double()),
    "a batch of one": lambda self, h: self.norm(h[:1]),
    "a leaf edited in place": lambda self, h: h + self.bias.add_(1),
    "python": unpack,
}


@pytest.mark.parametrize("name", THEIRS)
def test_the_modules_own_complaint_is_eagers(name):
    module = Net(THEIRS[name])
    with pytest.raises((RuntimeError, ValueError, IndexError)) as eager:
        copy.deepcopy(module)(rows(8))
    before = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with pytest.raises(RejectedCallError) as caught:
        solve(module, "1GiB", rows(8))
    assert str(eager.value)[:60] in str(caught.value)
    torch.testing.assert_close((module.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)


def test_an_error_that_the_caller_is_handling_does_not_count():
    try:
        raise RuntimeError("an earlier error about a fake tensor")
    except RuntimeError:
        with pytest.raises(RejectedCallError):
            solve(Net(unpack), "1GiB", rows(8))
