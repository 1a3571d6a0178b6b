"""An edit of one input shows in the inputs that overlap it, or the call is refused."""

import pytest
import torch
from torch import nn

from checkmate_py import UnsupportedError
from tests.support import assert_like_eager, rows, solve


class EditsFirst(nn.Linear):
    def forward(self, a, b):
        return super().forward(a.mul_(2) * 1) + b


class EditsLast(nn.Linear):
    def forward(self, a, b):
        return super().forward(b + 1) + a.mul_(2)


def on_views(first, second):
    def use(module, x):
        base = x * 1
        (result := module(base[first], base[second])).backward(torch.ones_like(result))
        return result, base

    return use


OVERLAPPING = on_views(slice(30), slice(10, 40))


def test_an_edit_that_would_be_missed_is_refused_even_with_a_plan_in_hand():
    planned, x = solve(EditsFirst(32, 32), "1GiB"), rows(64, requires_grad=True)
    on_views(slice(30), slice(30, 60))(planned, x)
    with pytest.raises(UnsupportedError, match="overlaps"):
        OVERLAPPING(planned, x)


@pytest.mark.parametrize(
    ("kind", "use", "tracked"),
    [
        (EditsFirst, on_views(slice(0, None, 2), slice(1, None, 2)), True),
        (EditsFirst, OVERLAPPING, False),
        (EditsLast, OVERLAPPING, True),
    ],
)
def test_other_edits_work(kind, use, tracked):
    assert_like_eager(kind(32, 32), (rows(64, requires_grad=tracked),), use, "1GiB", tolerance=0)
