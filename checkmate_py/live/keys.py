"""Describe a call by all that its memory depends on, quickly enough to do it for every call."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .traits import Traits

_BY_VALUE = {
    int,
    bool,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
}

_ordinary: dict[int, bool] = {}


def is_ordinary(tensor: Tensor) -> bool:
    keys = _torch.dispatch_keys(tensor).raw_repr()
    if (answer := _ordinary.get(keys)) is None:
        answer = _ordinary[keys] = _torch.is_ordinary(tensor)
    return answer


class Arguments:
    """Attributes:
    key: Equal for calls of the same kernel. Numbers that only enter arithmetic are left out,
        since a temperature or a count of tokens is new at every step.
    tensors: The ordinary tensors, in order.
    has_others: Whether there is a sparse or nested tensor among them, or another odd object.
    numbers: How many of Python's numbers there are that autograd may save as tensors.
    """

    __slots__ = ("_parts", "has_others", "key", "numbers", "tensors")

    def __init__(self, traits: Traits, args: Any, kwargs: dict[str, Any], setting: int) -> None:
        self._parts: list[Any] = [traits.op, setting]
        self.tensors: list[Tensor] = []
        self.has_others, self.numbers = False, 0
        self._add(args, traits.is_pointwise)
        if kwargs:
            self._parts += kwargs
            self._add(kwargs.values(), False)
        self.key = tuple(self._parts)

    def _add(self, values: Any, is_arithmetic: bool) -> None:
        parts = self._parts
        for each in values:
            kind = type(each)
            if kind in _BY_VALUE and not (is_arithmetic and kind is int):
                parts.append(each)
            elif isinstance(each, Tensor):
                if is_ordinary(each):
                    self.tensors.append(each)
                    parts += (each.shape, each.stride(), each.dtype, each.is_cuda)
                else:
                    self.has_others = True
                    parts += (each.dtype, each.layout, each.numel())
            elif kind is list or kind is tuple:
                parts.append(len(each))
                self._add(each, False)
            elif kind is float and not is_arithmetic and not self.tensors:
                parts.append(each)  # the bounds of an `arange`
            else:
                parts.append(kind)
                is_number = kind in (float, int, complex)
                self.numbers += is_number
                self.has_others |= not is_number and kind is not torch.Generator
