"""Name each call by its submodule and its place there, which another step of the model shares."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import nn

ModulePosition = Hashable


class Names:
    """The names of submodules. A module that is no part of a known one is named by its class."""

    def __init__(self, root: nn.Module | None = None) -> None:
        self.root = root
        self._known: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def of(self, module: nn.Module) -> str:
        known = self._known.get(id(module))
        if known is None or known[0]() is not module:
            is_root = self.root is not None and vars(module) is vars(self.root)
            self._known = {key: each for key, each in self._known.items() if each[0]() is not None}
            self._learn(module, "" if is_root else type(module).__name__)
            if self.root is not None:
                self._learn(self.root, "")
            known = self._known[id(module)]
        return known[1]

    def _learn(self, module: nn.Module, name: str) -> None:
        for path, each in nn.Module.named_modules(module, prefix=name):
            self._known[id(each)] = weakref.ref(each), path


class Scopes:
    """Tracks which submodule is running. `name` is its name, and `depth` is 0 outside any.
    `model` is the root, or else the outermost module that is running."""

    def __init__(self, names: Names) -> None:
        self._names, self.name, self.depth, self._visit = names, "", 0, 0
        self._visits: dict[str, int] = {}
        self._calls: dict[Any, int] = {}
        self.model = names.root

    def enter(self, module: nn.Module) -> tuple[Any, ...]:
        outer = self.name, self.depth, self._visit, self._calls, self.model
        if self.model is None:
            self.model = module
        self.name, self.depth, self._calls = self._names.of(module), self.depth + 1, {}
        self._visit = self._visits[self.name] = self._visits.get(self.name, 0) + 1
        return outer

    def leave(self, outer: tuple[Any, ...]) -> None:
        self.name, self.depth, self._visit, self._calls, self.model = outer

    def position(self, op: str) -> ModulePosition:
        count = self._calls[op] = self._calls.get(op, 0) + 1
        return self.name, self._visit, op, count
