"""Describe a call of a Python function by all that we can see of what its memory depends on."""

from collections.abc import Hashable
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..tracing.patching import is_patch
from .conditions import autocast
from .keys import is_ordinary

_BY_VALUE = {bool, str, type(None), torch.dtype, torch.device}
_CLOSED = nn.Module, type, FunctionType, ModuleType
_DEEPEST, _LONGEST, _MOST_PARTS = 5, 64, 128
_LEAST_LENGTH = 64  # a smaller number is taken for an index or a factor, and must be the same


def _attention() -> Hashable:
    *flags, order = _torch.attention_switches()
    return *flags, *order


def tensors_within(holder: Any) -> list[Tensor]:
    """The nearest tensors in a batch or another object."""
    found, tensors = [holder], []
    for each in islice(found, _MOST_PARTS):  # it grows as we go
        if isinstance(each, Tensor):
            tensors.append(each)
        elif isinstance(each, tuple | list | dict):
            found += islice(each.values() if isinstance(each, dict) else each, _LONGEST)
        elif not isinstance(each, _CLOSED):
            found += islice(getattr(each, "__dict__", {}).values(), _LONGEST)
    return tensors


class Signature:
    """One call, with what its function holds in a closure or a `partial`.

    Attributes:
        owner: The code, the classes and the modules that it names, which say which block it is.
        form: The rest of what must be equal for two calls to be alike.
        lengths: Its tensors' dimensions and its numbers, but for small integers. With none larger,
            a call that is alike is taken to need no more memory.
        movable: The places, among its `tensors`, of those in a list or a dict that no rerun has a
            copy of.
    """

    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.cells: list[CellType] = []
        self.movable: set[int] = set()
        self._owner: list[Any] = []
        self._form: list[Any] = [autocast(), _attention()]
        self._lengths: list[Any] = []
        self._name = type(function).__name__
        self._add(function, 0)
        self.in_function = set(map(id, self.tensors))
        for each in args:
            self._add(each, 1, is_copied=True)
        self.owner, self.form = tuple(self._owner), tuple(self._form)
        self.lengths = tuple(self._lengths)
        self.nbytes = sum(each.nbytes for each in filter(is_ordinary, self.tensors))

    @property
    def name(self) -> str:
        return type(self.modules[0]).__name__ if self.modules else self._name

    def _add(self, value: Any, depth: int, is_copied: bool = False) -> None:
        kind = type(value)
        parts: Any = ()
        if kind in _BY_VALUE or (kind is int and value < _LEAST_LENGTH):
            self._form.append(value)
        elif kind in (int, float):
            self._form.append(kind)
            self._lengths.append(abs(value))
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            self._owner.append(id(value))
            self._form += (each for each in vars(value).values() if type(each) is bool)
        elif isinstance(value, type):
            self._owner.append(value)
            self._name = value.__name__
        elif kind is partial:
            parts = value.func, *value.args, *value.keywords, *value.keywords.values()
        elif kind is MethodType:
            parts = value.__func__, value.__self__
        elif kind is FunctionType and hasattr(value, "__wrapped__") and is_patch(value):
            parts = [value.__wrapped__]
        elif kind is FunctionType:
            self._name = self._name if self._owner else value.__name__
            self._owner.append(value.__code__)
            cells = [each for each in value.__closure__ or () if each != CellType()]
            if depth < _DEEPEST:
                self.cells += cells
            parts = *(each.cell_contents for each in cells), *(value.__defaults__ or ())
        elif kind in (tuple, list, dict) and len(value) <= _LONGEST:
            self._form.append(len(value))
            parts = value.values() if kind is dict else value
        else:
            sizes = [each.numel() for each in tensors_within(value)]  # its other fields may change
            self._form += kind, len(sizes)
            self._lengths += sizes
        if parts and depth < _DEEPEST:
            first = len(self.tensors)
            for each in parts:
                self._add(each, depth + 1)
            if kind in (list, dict) and not is_copied:
                self.movable.update(range(first, len(self.tensors)))

    def _add_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        self._form += type(tensor), tensor.dtype, tensor.device, tensor.requires_grad
        if tensor.layout == torch.strided and not tensor.is_nested:
            self._form += tensor.dim(), tensor.is_contiguous()
            self._lengths += tensor.shape
        else:  # its shape does not say how large it is, so no other call is alike
            self._form.append(object())
