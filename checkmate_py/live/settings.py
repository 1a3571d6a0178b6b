"""Notice when the modules of a block have been set to do other work than was measured."""

import operator
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import _torch

_PLAIN = bool, int, str, type(None)


class ModuleSettings:
    """The flags, counts, names, hooks and children of some modules, which it holds weakly.

    A float is taken for a factor, of which only zero matters. Tensors and other objects are
    taken to stand for their like.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(map(weakref.ref, modules))
        self._versions, self._described = self._read()

    def living(self) -> list[nn.Module]:
        return [each for each in map(operator.call, self._modules) if each is not None]

    def _dict_versions(self) -> list[int]:
        held = list(map(vars, self.living()))
        hooks = [each[name] for each in held for name in _torch.MODULE_HOOKS]
        counts = sum(map(len, hooks)), len(_torch.global_module_hooks())
        return [*counts, *map(_torch.dict_version, held)]

    def _read(self) -> tuple[list[int], list[Any]]:
        versions = self._dict_versions()
        described = [[*map(_described, vars(each).values())] for each in self.living()]
        return versions, [versions[:2], *described]

    def have_changed(self) -> bool:
        if self._dict_versions() == self._versions:
            return False
        versions, described = self._read()
        if described == self._described:
            self._versions = versions
        return described != self._described


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple) and all(type(each) in _PLAIN for each in value):
        return (*value,)
    return value if kind in _PLAIN else value != 0 if kind is float else kind
