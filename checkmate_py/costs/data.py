"""Make up the arguments on which a kernel is measured."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..ir import Layout, leaves, operators
from ..ir.descriptions import describe
from ..ir.filling import distinct
from .kernel import Kernel, Operand

_WORTH_BORROWING = 2**20


def arguments(kernel: Kernel, integer: int = 0) -> tuple[Any, Any]:
    """Integers that no rule covers are all `integer`. A large weight that the kernel only reads is
    the real one, since a copy could take more memory than the whole step."""
    op, known = kernel.op, describe(kernel.op)
    is_torchs = isinstance(op, _torch.OpOverload)
    if is_torchs:
        written = operators.written_arguments(op, kernel.args, kernel.kwargs)
    else:  # one of ours that edits is named so, and edits its first argument
        written = list(leaves(kernel.args[:1])) if op.__name__.endswith("_") else []

    def make(operand: Operand) -> Tensor:
        layout = operand.layout
        is_filled = known.fill and (known.fill is distinct or not layout.dtype.is_floating_point)
        may_borrow = known.is_pure and not is_filled and not any(operand is w for w in written)
        if may_borrow and (weight := _borrowed(operand)) is not None:
            return weight
        return _filled(layout, integer)

    args, kwargs = kernel.arguments(make)
    if known.fill:
        declared = _torch.schema(op).arguments
        known.fill(
            {each.name: operators.argument(op, args, kwargs, each.name) for each in declared}
        )
    return args, kwargs


def extent(layout: Layout) -> int:
    """The number of elements from a tensor's first to its last, gaps included."""
    steps = zip(layout.shape, layout.stride, strict=True)
    return 0 if 0 in layout.shape else 1 + sum((size - 1) * stride for size, stride in steps)


def extent_bytes(layout: Layout) -> int:
    return extent(layout) * layout.dtype.itemsize


def _borrowed(operand: Operand) -> Tensor | None:
    layout, weight = operand.layout, operand.weight() if operand.weight else None
    if weight is None or (weight.dtype, weight.device) != (layout.dtype, layout.device):
        return None
    start, itemsize = weight.storage_offset(), layout.dtype.itemsize
    needed, held = extent(layout) * itemsize, weight.untyped_storage().nbytes() - start * itemsize
    if not _WORTH_BORROWING <= needed <= held:
        return None
    return weight.detach().as_strided(layout.shape, layout.stride, start)


def _filled(layout: Layout, integer: int) -> Tensor:
    dtype = layout.dtype
    value = 0.5 if dtype.is_floating_point or dtype.is_complex else dtype is torch.bool or integer
    storage = torch.full((extent(layout),), value, dtype=dtype, device=layout.device)
    tensor = storage.as_strided(layout.shape, layout.stride)
    if (
        dtype.is_floating_point
        and tensor.dim() > 1
        and layout.shape[-1] == layout.shape[-2]
        and tensor.is_contiguous()
    ):
        tensor.diagonal(dim1=-2, dim2=-1).fill_(1.0)  # so that it can be inverted or factored
    return tensor
