"""Guard a second module with the capture of a first, if it has all that the first's forward read.

The layers of a model mostly differ only in their weights, and in attributes that go unread. The
same reads are made of the twin, and each must give the same value, or the twin's own counterpart.
"""

import types
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..errors import UnsupportedError
from . import trusted
from .guard import Guard
from .probes import Watched, same
from .state import Watcher


class Original:
    """What one module's forward read, as it was at capture. It holds the module only weakly."""

    def __init__(self, module: nn.Module, watcher: Watcher) -> None:
        modules = _modules_of(module)
        paths = {id(each): path for path, each in modules.items()}
        self._ids = {path: id(each) for path, each in modules.items()}
        self._reads = [(paths.get(id(each), each), name) for each, name in watcher.reads]
        self._functions, self._lookups = watcher.functions, watcher.lookups
        self._checks, self._common = watcher.guard.checks, watcher.guard.common
        again = self._watch(modules)  # the first was made while parts of torch were patched
        slots = ([id(slot.expected) for slot in each.slots] for each in (watcher, again))
        self._values = self._found_by(again) if next(slots) == next(slots) else None

    def _watch(self, modules: dict[str, nn.Module]) -> Watcher:
        watcher = Watcher(modules[""], lambda generator: None)
        for place, name in self._reads:
            watcher.on_read(modules[place] if isinstance(place, str) else place, name)
        for kind in self._functions:
            watcher.on_class(kind)
        watcher.watch_lookups(self._lookups)
        return watcher

    def _found_by(self, watcher: Watcher) -> list[list[Any]]:
        groups: list[Watched] = [watcher.guard.in_dicts, watcher.guard.elsewhere, self._common]
        tensors = [(type(t), _torch.own_attributes(t)) for _, t, _ in watcher.slots]
        probes = (each for group in groups for each in (group.summaries, group.entries))
        return [tensors, *(each.expected for each in probes)]

    def guard_for(self, twin: nn.Module, guard: Guard) -> Guard | None:
        """The counterpart of the original's `guard`, if `twin`'s forward would do just the same."""
        modules = _modules_of(twin)
        if self._values is None or modules.keys() != self._ids.keys():
            return None
        try:
            watcher = self._watch(modules)
        except UnsupportedError:
            return None
        pairs = _Pairs(watcher)
        if not all(pairs.join(self._ids[path], id(each)) for path, each in modules.items()):
            return None
        if not all(map(pairs.match_all, self._values, self._found_by(watcher))):
            return None
        watcher.guard.checks, watcher.guard.common = self._checks, self._common
        return guard.moved_to(watcher)


def _modules_of(root: nn.Module) -> dict[str, nn.Module]:
    """With those that are kept in a plain dict, as Transformers keeps each layer's kernels."""
    found = dict(root.named_modules(remove_duplicate=False))
    for path, module in list(found.items()):
        for name, held in vars(module).items():
            if type(held) is dict and name not in _torch.MODULE_REGISTRIES:
                inside = (pair for pair in held.items() if isinstance(pair[1], nn.Module))
                found.update((f"{path}.{name}[{key!r}]", each) for key, each in inside)
    return found


class _Pairs:
    """Which of the twin's objects stands for which of the original's. Each has only one."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._theirs, self._ours = watcher, dict[int, int](), dict[int, int]()
        self._held = {id(slot.expected) for slot in watcher.slots}

    def join(self, first: int, second: int) -> bool:
        there, back = self._theirs.setdefault(first, second), self._ours.setdefault(second, first)
        return there == second and back == first

    def match_all(self, first: Any, second: Any) -> bool:
        return len(first) == len(second) and all(map(self.match, first, second))

    def match(self, first: Any, second: Any) -> bool:
        kind = type(first)
        if kind is not type(second):
            return False
        if kind is float:
            return first.hex() == second.hex()
        if kind is tuple or kind is torch.Size:
            return self.match_all(first, second)
        if kind in trusted.ATOMS:
            return same(first, second)
        if kind is types.MethodType:
            return first.__func__ is second.__func__ and self.match(first.__self__, second.__self__)
        if kind is partial:
            parts = ((each.func, each.args, *each.keywords.items()) for each in (first, second))
            return self.match(*parts)
        if kind in (set, frozenset):
            return first == second and all(map(self.match, first, first))
        if isinstance(first, nn.Module):  # whose attributes are compared where they were read
            is_unread = not any(self._watcher.copied(vars(each)) for each in (first, second))
            is_paired = first is second or id(first) in self._theirs
            return (is_paired or is_unread) and self._join(first, second)
        if isinstance(first, Tensor):  # the guard compares those that are sources
            return first is second or id(second) in self._held
        if kind is list and not self._watcher.copied(second):
            return self.match_all(first, second)
        return self._join(first, second) and (first is second or self._is_watched(second))

    def _join(self, first: Any, second: Any) -> bool:
        return self.join(id(first), id(second))

    def _is_watched(self, value: Any) -> bool:
        """Whether all that the object holds is among the values that are compared."""
        kinds, attributes = type(value).__mro__, getattr(value, "__dict__", None)
        if isinstance(value, (dict, list)):
            is_seen = not attributes or self._watcher.copied(attributes)
            return is_seen and self._watcher.copied(value) and not hasattr(value, "__missing__")
        is_open = all(trusted.is_followed(each.__module__) for each in kinds[:-1])
        has_slots = any(vars(each).get("__slots__") for each in kinds)
        return is_open and not has_slots and self._watcher.copied(attributes)
