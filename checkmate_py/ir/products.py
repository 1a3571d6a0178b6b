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


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, step: Any, *options: Any) -> Tensor:
    """One with a window of one pixel, on images with their channels last."""
    x = x[:, :, :: step[0], :: step[-1]]
    return _as_images(_direct(_pixels(x), weight.flatten(1).t(), bias), x)


def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    rows, step, wanted = _pixels(gradient), options[1], options[-1]
    read = ..., slice(None, None, step[0]), slice(None, None, step[-1])
    of_weight = mm(rows.t(), _pixels(x[read])).view(weight.shape) if wanted[1] else None
    of_input = _as_images(_direct(rows, weight.flatten(1)), gradient) if wanted[0] else None
    if of_input is not None and of_input.shape != x.shape:
        part, of_input = of_input, torch.zeros_like(x)
        of_input[read] = part
    return of_input, of_weight, rows.sum(0) if wanted[2] else None


def _pixels(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def _as_images(pixels: Tensor, like: Tensor) -> Tensor:
    return pixels.view(len(like), *like.shape[2:], pixels.shape[1]).permute(0, 3, 1, 2)


FORMS: dict[Any, Any] = {
    aten.mm.default: mm,
    aten.addmm.default: addmm,
    aten.addmm_.default: addmm_,
    aten.convolution.default: convolution,
    aten.convolution_backward.default: convolution_backward,
}
ORIGINALS = {form: op for op, form in FORMS.items()}


def has_form(call: Call) -> bool:
    if call.op not in FORMS or call.kwargs or call.switches is not None:
        return False
    layouts = [ref.layout for ref in call.refs]
    if any((each.dtype, each.device.type) != (torch.float32, "cpu") for each in layouts):
        return False
    if call.op is aten.convolution.default:
        return _is_pointwise(layouts[:1], layouts[1:], *call.args[3:])
    if call.op is aten.convolution_backward.default:
        return _is_pointwise(layouts[:2], layouts[2:], *call.args[4:-1])
    *rest, a, b = layouts
    has_plain_bias = call.op is not aten.addmm.default or _is_row(rest[0], b)
    return has_plain_bias and all(each.is_dense() and 1 not in each.shape for each in (a, b))


def _is_pointwise(images: list[Layout], weights: list[Layout], *options: Any) -> bool:
    _, padding, _, is_transposed, _, groups = options
    shape = weights[0].shape
    return (
        (shape[2:], set(padding), is_transposed, groups) == ((1, 1), {0}, False, 1)
        and 1 not in shape[:2]
        and all(each.is_dense() for each in (*images, *weights))
        and all(each.stride[1] == 1 for each in images)
        and _torch.onednn_precision("conv") == _torch.onednn_precision("matmul")
    )


def are_available() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _is_row(bias: Layout, b: Layout) -> bool:
    return (bias.shape, bias.stride) == (b.shape[1:], (1,))
