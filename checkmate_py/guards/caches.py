"""Take the tensors of a capture out of the caches in which forward has left them."""

import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from .probes import MISSING, contents
from .reach import GLOBALS, Place
from .undoing import put, refill

IsTransient = Callable[[Tensor], bool]
"""Whether a tensor belongs to the one run that we are watching, as a fake does."""

_NOT_DATA = (type, types.ModuleType, nn.Module, types.FrameType, types.CodeType)
_DEPTH = 6


def holds(value: Any, is_transient: IsTransient) -> bool:
    level, seen = [value], {id(value)}
    for _ in range(_DEPTH):
        if any(issubclass(type(each), Tensor) and is_transient(each) for each in level):
            return True
        inside = {id(item): item for each in level for item in _inside(each)}
        level = [item for key, item in inside.items() if key not in seen]
        seen.update(inside)
    return False


def _inside(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:  # its globals would lead to the whole program
        return [value.__defaults__, *(value.__closure__ or ())]
    return [] if issubclass(type(value), (Tensor, *_NOT_DATA)) else gc.get_referents(value)


def clear_lru_caches(caches: Iterable[Any], is_transient: IsTransient) -> None:
    for cache in caches:
        if cache.cache_info().currsize and holds(cache, is_transient):
            cache.cache_clear()


def take_back(place: Place, is_transient: IsTransient) -> bool:
    """Undo each write to `place` that has left such a tensor there. Say whether there was one."""
    held, before = place.held, place.before
    if isinstance(held, types.CellType):
        if contents(held) is before or not holds(contents(held), is_transient):
            return False
        held.cell_contents = None if before is MISSING else before
        return True
    if isinstance(held, dict):
        entries = dict(list(dict.items(held)))
        noted = entries.keys() & before.keys() if place.owner is GLOBALS else entries
        new = (key for key in noted if entries[key] is not before.get(key, MISSING))
        keys = [key for key in new if holds((key, entries[key]), is_transient)]
        for key in keys:
            _put(place, key, before.get(key, MISSING))
        return bool(keys)
    known = set(map(id, before))
    if not any(holds(item, is_transient) for item in list(held) if id(item) not in known):
        return False
    refill(held, before)
    return True


def _put(place: Place, key: Any, value: Any) -> None:
    if not isinstance(place.owner, type):
        put(place.held, key, value)
    elif value is MISSING:  # Python caches a class's attributes, and must be told
        type.__delattr__(place.owner, key)
    else:
        type.__setattr__(place.owner, key, value)
