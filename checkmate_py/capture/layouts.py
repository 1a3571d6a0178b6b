"""Mend fake kernels where they disagree with real ones about a result."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from ..costs import available, data, measure
from ..costs.kernel import Kernel
from ..errors import BudgetError, UnsupportedError
from ..ir import Call, Dim, Layout, tensors_in
from ..ir.sizes import Sizes, layout_of

# Their results are always contiguous, and asking would take a copy of the weight.
_PRODUCTS = {"addmm", "baddbmm", "bmm", "mm"}
_SURELY_FITS = 2**28


def as_the_kernel_lays_out(call: Call, result: Any, sizes: Sizes) -> Any:
    """`result` with the real kernel's strides, if `call` reads a tensor that is not contiguous.

    Later kernels choose their order of arithmetic by strides, even by those of a dimension of
    size 1. Any other disagreement shows when the step is priced, and is mended there by a copy.
    """
    layouts = [sizes.layout(ref.layout) for ref in call.refs]
    if _torch.schema(call.op).is_mutable or all(map(_is_row_major, layouts)):
        return result
    if call.name in _PRODUCTS:
        return result
    if any(map(_may_be_a_placeholder, layouts)) and not any(map(_is_channels_last, layouts)):
        return result
    if _exceeds_the_host(layouts, result, sizes):
        return result
    try:
        with _torch.function_modes_off():
            real = measure.measure(Kernel.of(call.op, call.args, call.kwargs).at(sizes)).outputs
    except UnsupportedError:
        return result  # pricing measures it again, with the true dtypes, and reports any failure
    except BudgetError:
        return result  # it can run only in tiles, or pricing says that it does not fit

    def mended(fake: Any, path: tuple[int, ...]) -> Any:
        if not isinstance(fake, torch.Tensor) or path not in real:
            return fake
        true, believed = real[path][0], sizes.layout(layout_of(fake))
        if true.shape != believed.shape or true.stride == believed.stride:
            return fake
        if 0 in true.shape or not true.is_dense():
            return fake
        with fake.fake_mode:  # type: ignore[attr-defined]
            stride = _strides_like(true, fake.shape)
            return torch.empty_strided(fake.shape, stride, dtype=fake.dtype, device=fake.device)

    if isinstance(result, tuple):
        return tuple(mended(each, (index,)) for index, each in enumerate(result))
    return mended(result, ())


def _exceeds_the_host(inputs: list[Layout], result: Any, sizes: Sizes) -> bool:
    """A card says when it is out of memory, where the host would end the process."""
    made = (sizes.layout(layout_of(tensor)) for _, tensor in tensors_in(result))
    on_host = (each for each in (*inputs, *made) if each.device.type == "cpu")
    needed = sum(data.extent(each) * each.dtype.itemsize for each in on_host)
    return needed > _SURELY_FITS and needed > available.on(torch.device("cpu")).total_bytes


def _strides_like(dense: Layout, shape: Sequence[Dim]) -> list[Dim]:
    """The strides of `dense`, as products of the sizes in `shape`, which may be free."""
    products, product = {1: 1}, 1
    for axis in sorted(range(len(shape)), key=dense.stride.__getitem__):
        if dense.shape[axis] != 1:
            product = products[dense.stride[axis] * dense.shape[axis]] = product * shape[axis]
    return [products.get(step, step) for step in dense.stride]


def _is_row_major(layout: Layout) -> bool:
    return all(
        step == math.prod(layout.shape[axis + 1 :]) for axis, step in enumerate(layout.stride)
    )


def _may_be_a_placeholder(layout: Layout) -> bool:
    """The fake of a kernel's private result, such as an LSTM's workspace or a bag's offsets, may be
    too small until pricing corrects it. Its backward would read beyond the end."""
    return 0 in layout.shape or not (layout.dtype.is_floating_point or layout.dtype is torch.bool)


def _is_channels_last(layout: Layout) -> bool:
    shape, stride = layout[:2]
    return len(shape) in (4, 5) and stride[1] == 1 and shape[1] > 1 and stride[-1] > 1
