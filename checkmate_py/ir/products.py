"""The CPU's matrix products by way of oneDNN, which on some processors is twice as quick as BLAS.

Each form has the arguments and the name of the operator that it stands for, so that a step's
structure does not depend on which is chosen.
"""

from collections.abc import Callable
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


def _form(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    function.__name__ = name
    return function


_FORMS: dict[Any, tuple[Callable[..., Tensor], ...]] = {
    aten.mm.default: (
        _form("mm", lambda a, b: _direct(a, b)),
        _form("mm", lambda a, b: _direct(b.t(), a.t()).t().contiguous()),
    ),
    aten.addmm.default: (_form("addmm", lambda bias, a, b: _direct(a, b, bias)),),
    aten.addmm_.default: (
        _form("addmm_", lambda total, a, b: total.add_(_direct(a, b))),
        _form("addmm_", lambda total, a, b: total.add_(_direct(b.t(), a.t()).t())),
    ),
}
ORIGINALS = {form: op for op, forms in _FORMS.items() for form in forms}


def forms_of(call: Call) -> tuple[Callable[..., Tensor], ...]:
    """What else could run `call`. A second form, which transposes the product, is for a first
    factor that is itself transposed, as in a weight's gradient."""
    if call.op not in _FORMS or call.kwargs or call.switches is not None:
        return ()
    *rest, a, b = layouts = [ref.layout for ref in call.refs]
    if any((each.dtype, each.device.type) != (torch.float32, "cpu") for each in layouts):
        return ()
    has_plain_bias = call.op is not aten.addmm.default or _is_row(rest[0], b)
    if not (has_plain_bias and a.is_dense() and b.is_dense()) or 1 in (*a.shape, *b.shape):
        return ()
    return _FORMS[call.op][: 1 if a.stride[1] == 1 else 2]


def are_available() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _is_row(bias: Layout, b: Layout) -> bool:
    return (bias.shape, bias.stride) == (b.shape[1:], (1,))
