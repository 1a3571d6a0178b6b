"""Notice when the modules of a block have been set to do other work than was measured."""

import operator
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .. import _torch

_, _BUFFERS, _CHILDREN = _torch.MODULE_REGISTRIES
_REGISTRIES = operator.itemgetter(_BUFFERS, _CHILDREN)
_HOOKS = operator.itemgetter(*_torch.MODULE_HOOKS)
_PLAIN = bool, int, str, type(None)


class ModuleSettings:
    """The flags, counts, names, hooks and children of some modules, which it holds weakly.

    A float is taken for a factor, of which only zero matters. A tensor may be replaced by one that
    is no larger, and any other object by its like.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(map(weakref.ref, modules))
        self._versions, (self._described, self._sizes) = self._dict_versions(), self._read()

    def living(self) -> list[nn.Module]:
        return [each for each in map(operator.call, self._modules) if each is not None]

    def _dict_versions(self) -> list[int]:
        held = list(map(vars, self.living()))
        registries = chain.from_iterable(map(_REGISTRIES, held))
        dicts = *held, *filter(dict.__instancecheck__, registries)
        return [*_hook_counts(held), *map(_torch.dict_version, dicts)]

    def _read(self) -> tuple[list[Any], list[int]]:
        held = list(map(vars, self.living()))
        values = [value for each in held for value in (*each.values(), *each[_BUFFERS].values())]
        with _torch.function_modes_off():
            sizes = [each.numel() for each in values if isinstance(each, Tensor)]
        children = (id(child) for each in held for child in each[_CHILDREN].values())
        return [*_hook_counts(held), *children, *map(_described, values)], sizes

    def have_changed(self) -> bool:
        if (versions := self._dict_versions()) == self._versions:
            return False
        described, sizes = self._read()
        if is_same := described == self._described and all(map(operator.le, sizes, self._sizes)):
            self._versions = versions
        return not is_same


def _hook_counts(held: list[dict[str, Any]]) -> tuple[int, int]:
    hooks = chain.from_iterable(map(_HOOKS, held))
    return sum(map(len, hooks)), len(_torch.global_module_hooks())


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple) and all(type(each) in _PLAIN for each in value):
        return (*value,)
    return value if kind in _PLAIN else value != 0 if kind is float else kind
