"""Send a quantile's gradient to the same one of several tied values as eager does.

On the CPU, eager picks by a partial sort that is no operator, and a traced call by a whole one. So
the gradient is one operator of ours, which runs torch's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch

NAMES = ("quantile", "nanquantile")


def _gradient(name: str, gradient: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    """It has a history if grad mode is on."""
    *positional, interpolation = arguments
    is_tracked = torch.is_grad_enabled()
    with _torch.undisturbed(), _torch.autograd_on():
        x = x.detach().requires_grad_()  # the gradient is constant between two ties
        result = getattr(torch.ops.aten, name)(x, *positional, interpolation=interpolation)
        return torch.autograd.grad(result, x, gradient, create_graph=is_tracked)[0]


@torch.library.custom_op("checkmate_py::quantile_backward", mutates_args=())
def _backward(
    name: str, gradient: Tensor, x: Tensor, q: Tensor, dim: int | None, keepdim: bool, how: str
) -> Tensor:
    return _gradient(name, gradient.detach(), x, q, dim, keepdim, how)


@_backward.register_fake
def _(name: str, gradient: Tensor, x: Tensor, q: Tensor, dim: int | None, *_: Any) -> Tensor:
    """The axis along which it sorts is the innermost."""
    if dim is None or not x.dim():
        return x.new_empty(x.shape)
    return torch.empty_like(x.new_empty(x.movedim(dim, -1).shape).movedim(-1, dim))


class _Quantile(torch.autograd.Function):
    """A quantile whose gradient is one operator of ours."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, q: Tensor | float, *options: Any) -> Tensor:
        ctx.save_for_backward(x, q if isinstance(q, Tensor) else x.new_full((), q))
        ctx.which, ctx.options = name, options
        return getattr(torch.ops.aten, name)(x, q, *options[:2], interpolation=options[2]).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        compute = _gradient if torch.is_grad_enabled() else _backward
        return None, compute(ctx.which, gradient, *ctx.saved_tensors, *ctx.options), *[None] * 4


def as_eager(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """`function` is one of `NAMES`, as a function of torch or a method of `Tensor`."""
    given = dict(zip(("input", "q", "dim", "keepdim"), args, strict=False)) | kwargs
    x, q = given.get("input"), given.get("q")
    is_tracked = torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad
    is_valid = isinstance(q, Tensor) or (isinstance(q, (int, float)) and 0 <= q <= 1)
    is_plain = is_valid and "out" not in given and not getattr(q, "requires_grad", False)
    if not (is_tracked and is_plain and x.is_cpu) or _torch.under_transform():  # type: ignore[union-attr]
        return function(*args, **kwargs)
    options = given.get("dim"), given.get("keepdim", False), given.get("interpolation", "linear")
    return _Quantile.apply(function.__name__, x, q, *options)
