"""The grouped matrix product of a mixture of experts, of which torch's tools know too little."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .filling import Arguments, assign


def flops(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> int:
    return 2 * math.prod(a.shape if b.dim() == 3 else a.shape[-2:]) * b.shape[-1]


def fake(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """Torch's fake kernel lacks the real one's float32."""
    if a.dtype is torch.bfloat16:
        return _torch.aten._grouped_mm.default(a, b, offs, bias, out_dtype)
    groups = () if a.dim() != b.dim() else a.shape[:1] if a.dim() == 3 else offs.shape
    return a.new_empty([*groups, a.shape[-2], b.shape[-1]], dtype=out_dtype)


def from_row(a: Tensor, b: Tensor, offs: Tensor, start: int) -> Tensor:
    """The product for the rows that begin at `start`. They are summed if `b` is a matrix."""
    ends = (offs - start).clamp_(0, a.shape[0] if b.dim() == 3 else a.shape[1])
    return _torch.aten._grouped_mm.default(a, b, ends)


def fill(given: Arguments) -> None:
    """Empty groups would take no time, so give each expert an equal part of the rows."""
    a, b, ends = given["self"], given["mat2"], given["offs"]
    if ends is not None:
        rows = b.shape[1] if a.dim() == 3 else a.shape[0] if b.dim() == 3 else a.shape[1]
        assign(ends, lambda group: (group + 1) * (rows // len(ends) // 8 * 8))
