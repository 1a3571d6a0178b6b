"""Tell the objects that existed before a call from those that its forward made."""

import gc
import types
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..ir.sizes import SYMBOLIC

_ATOMS = {type(None), bool, int, float, str, bytes}
_ENDS = (Tensor, *SYMBOLIC, type, types.ModuleType, types.FrameType, types.CodeType)


class Existing:
    """All that `roots` reach. Once forward's writes are undone, that is nothing that it made."""

    def __init__(self, roots: Iterable[Any], fake_mode: object) -> None:
        self._roots, self._fake_mode = list(roots), fake_mode
        self._answers: dict[int, bool] = {}

    @cached_property
    def _objects(self) -> dict[int, Any]:
        return reachable(self._roots)

    def __contains__(self, value: object) -> bool:
        if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
            return value.base in self or id(value) in self._objects  # a view must stay one
        if id(value) not in self._objects:
            return False
        if id(value) not in self._answers:
            self._answers[id(value)] = not self._is_of_one_call(value)
        return self._answers[id(value)]

    def _is_of_one_call(self, value: object) -> bool:
        """A recurrent state is a new tuple at each call, and a cache out of our sight may have
        kept something that forward made, with fakes in it."""
        if type(value) is tuple and any(isinstance(item, Tensor) for item in value):
            return True
        inside = reachable([value]).values()
        tensors = (each for each in inside if issubclass(type(each), Tensor))
        return any(getattr(each, "fake_mode", None) is self._fake_mode for each in tensors)


def reachable(roots: Iterable[Any]) -> dict[int, Any]:
    """The data that `roots` hold, by id. No code of theirs is run, not even `__class__`."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in _ATOMS or id(value) in found:
            continue
        found[id(value)] = value
        if kind is types.FunctionType:  # its globals would lead to the whole program
            pending += (value.__defaults__, value.__kwdefaults__, value.__closure__)
        elif not issubclass(kind, _ENDS):
            pending += gc.get_referents(value)
    return found
