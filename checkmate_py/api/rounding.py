"""A twin of a module in float64, whose distance from eager says what rounding explains."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..ir import Step, kernels, operators
from ..tracing.tree import flatten, unflatten

# On the CPU these draw the same mask in any dtype.
_SAME_IN_FLOAT64 = (torch.ops.aten.bernoulli_.float, kernels.draw_mask)


def draws_alike(step: Step) -> bool:
    """Whether the twin would draw the step's random numbers."""
    draws = (call for call in step.calls if operators.may_draw(call.op, call.args, call.kwargs))
    return all(call.op in _SAME_IN_FLOAT64 and call.device.type == "cpu" for call in draws)


def in_float64(module: nn.Module, args: Any, kwargs: Any) -> tuple[nn.Module, Any, Any]:
    widened: dict[int, Tensor] = {}

    def widen(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        if id(value) not in widened:
            widened[id(value)] = value.detach().double().requires_grad_(value.requires_grad)
        return widened[id(value)]

    tensors, spec = flatten((args, kwargs))
    wide_args, wide_kwargs = unflatten(spec, list(map(widen, tensors)))
    return copy.deepcopy(module).double(), wide_args, wide_kwargs
