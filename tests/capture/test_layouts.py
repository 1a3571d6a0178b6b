"""Capture learns a result's strides from a miniature, where that is sure to tell."""

import random

import pytest
import torch

from checkmate_py.capture.layouts import in_miniature
from checkmate_py.costs.kernel import Kernel
from checkmate_py.ir.sizes import layout_of

aten = torch.ops.aten
CALLS = [
    lambda a, b: (aten.clone.default, (a,), {}),
    lambda a, b: (aten.clone.default, (a,), {"memory_format": torch.contiguous_format}),
    lambda a, b: (aten._to_copy.default, (a,), {"dtype": torch.float64}),
    lambda a, b: (aten.add.Tensor, (a, b), {}),
    lambda a, b: (aten.gelu.default, (a,), {}),
    lambda a, b: (aten.where.self, (a > 0, b, a), {}),
    lambda a, b: (aten._log_softmax.default, (a, 1, False), {}),
    lambda a, b: (aten._softmax.default, (a, -1, False), {}),
    lambda a, b: (aten._log_softmax_backward_data.default, (a, b, 1, a.dtype), {}),
    lambda a, b: (aten._softmax_backward_data.default, (a, b, -1, a.dtype), {}),
    lambda a, b: (aten.sum.dim_IntList, (a, [1], True), {}),
    lambda a, b: (aten.mean.dim, (a, [0]), {}),
    lambda a, b: (aten.amax.default, (a, [-1], True), {}),
    lambda a, b: (aten.logsumexp.default, (a, [1]), {}),
]


def strided(shape, rng):
    """Permuted, sliced, stepped or expanded, at random."""
    order = rng.sample(range(len(shape)), len(shape))
    extra = [rng.choice([0, 0, 0, 1, size]) for size in shape]
    x = torch.zeros([shape[axis] + extra[axis] for axis in order])
    x = x.permute([order.index(axis) for axis in range(len(shape))])
    for axis, size in enumerate(shape):
        x = aten.slice(x, axis, 0, None, 2) if extra[axis] == size else x.narrow(axis, 0, size)
        x = x.narrow(axis, 0, 1) if rng.random() < 0.1 else x
    return x.expand(shape)


@pytest.mark.each_device
@pytest.mark.parametrize("number", range(len(CALLS)))
def test_a_miniature_gives_the_kernels_own_strides(number):
    rng, told = random.Random(number), 0
    for _ in range(150):
        shape = [rng.choice([1, 2, 3, 5, 17]) for _ in range(rng.randint(2, 5))]
        op, args, kwargs = CALLS[number](strided(shape, rng), strided(shape, rng))
        real = layout_of(op(*args, **kwargs))
        if found := in_miniature(Kernel.of(op, args, kwargs), {(): real.row_major()}):
            assert found == {(): real}, [layout_of(each) for each in args if torch.is_tensor(each)]
            told += 1
    assert told > 50
