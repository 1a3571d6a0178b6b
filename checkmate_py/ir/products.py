"""The CPU's matrix products by way of oneDNN, which on some processors is twice as quick as BLAS.

Each form has the arguments and the name of the operator that it stands for, so that a step's
structure does not depend on which is chosen.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .step import Call, Layout

aten = torch.ops.aten


def _direct(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """It copies `a` unless that is contiguous."""
    if not (a.numel() and b.numel()):
        return a @ b if bias is None else torch.addmm(bias, a, b)
    return _torch.onednn_linear(a, b.t(), bias)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A weight's gradient has a transposed first factor. Of the two, the smaller is copied."""
    if a.is_contiguous() or len(a) <= b.shape[1]:
        return _direct(a, b)
    return _direct(b.t(), a.t()).t()


def mm(a: Tensor, b: Tensor) -> Tensor:
    return _product(a, b).contiguous()


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _direct(a, b, bias)


def addmm_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return total.add_(_product(a, b))


FORMS = {aten.mm.default: mm, aten.addmm.default: addmm, aten.addmm_.default: addmm_}
ORIGINALS: dict[Any, Any] = {form: op for op, form in FORMS.items()}


def has_form(call: Call) -> bool:
    if call.op not in FORMS or call.kwargs or call.switches is not None:
        return False
    *rest, a, b = layouts = [ref.layout for ref in call.refs]
    return (
        all((each.dtype, each.device.type) == (torch.float32, "cpu") for each in layouts)
        and (call.op is not aten.addmm.default or _is_row(rest[0], b))
        and all(each.is_dense() and 1 not in each.shape for each in (a, b))
    )


def are_available() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _is_row(bias: Layout, b: Layout) -> bool:
    return (bias.shape, bias.stride) == (b.shape[1:], (1,))
