"""All that a block's Python reads besides its tensors, so that a rerun finds the same."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, filterfalse
from operator import itemgetter, methodcaller
from types import CellType
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..ir import streams
from ..tracing.cleanup import Cleanup

_PARAMETERS, _BUFFERS, _ = _torch.MODULE_REGISTRIES
_AFTER, _BEFORE = _torch.MODULE_HOOKS[:2]
_WATCHED = itemgetter(*_torch.MODULE_REGISTRIES, _AFTER, _BEFORE)
_COPIED = *_torch.MODULE_REGISTRIES, _AFTER, _BEFORE, *_torch.HOOK_OPTIONS
_COPY, _NONE = methodcaller("copy"), OrderedDict[Any, Any]()
_KINDS = "cpu", "cuda"
_PLAIN, _OTHER = {bool, int, float, str, type(None)}, object()


def autocast() -> tuple[tuple[torch.dtype, bool], ...]:
    return tuple((torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in _KINDS)


def moves_statistics(module: nn.Module) -> bool:
    """Whether it is a norm whose buffers move, and have no part in its result."""
    return isinstance(module, _torch.NORM) and module.training


class Conditions:
    """Make it just before a block first runs, and call `settle` just after.

    It has the random state, autocast, the function's closure and each module's attributes,
    children and forward hooks. A rerun gets copies of those, so that buffers and counters move only
    once. A module that is only `named`, such as a method's `self`, may be the whole model and hold
    the step's tensors, so it has only the plain attributes of that.
    """

    def __init__(self, cells: Iterable[CellType] = (), named: Iterable[nn.Module] = ()) -> None:
        self._random = [(each, streams.position(each)) for each in _generators()]
        self._autocast, self._is_cached = autocast(), torch.is_autocast_cache_enabled()
        self._attention, self._modes = _torch.attention_switches(), _torch.function_mode_stack()
        self._cells = [(each, each.cell_contents) for each in cells]
        self._named = [(each, _plain(vars(each))) for each in named]
        self._modules: dict[int, nn.Module] = {}
        self._states: dict[int, dict[str, Any]] = {}  # by the id of the module
        self._registries: dict[int, dict[Any, Any]] = {}  # by their ids, those that were not empty
        self._filled: list[dict[Any, Any]] = []  # the attributes, and the registries with entries
        self._empty: list[Any] = []
        self._versions: list[int] = []

    def add(self, modules: Iterable[nn.Module]) -> None:
        """They are about to be called. A layer has dozens, so the loops are left to C."""
        new = {id(each): each for each in modules if id(each) not in self._modules}
        held = list(map(vars, new.values()))
        found = [*chain.from_iterable(map(_WATCHED, held))]
        found += (e[name] for e in held if e[_AFTER] or e[_BEFORE] for name in _torch.HOOK_OPTIONS)
        filled = [e for e in filter(None, found) if isinstance(e, dict)]  # TorchScript has its own
        self._modules |= new
        self._states.update(zip(new, map(dict.copy, held), strict=True))
        self._registries.update(zip(map(id, filled), map(_COPY, filled), strict=True))
        self._empty += filterfalse(None, found)
        self._filled += held + filled
        self._versions += map(_torch.dict_version, held + filled)

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._modules

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._modules.values())

    def settle(self, uses_fsdp: bool) -> None:
        """A generator that has not moved is left alone, and FSDP swaps its own weights."""
        self._random = [(each, at) for each, at in self._random if streams.position(each) != at]
        if uses_fsdp:
            for state in self._states.values():
                self._registries.pop(id(state.pop(_PARAMETERS)), None)

    def impose(self, cleanup: Cleanup) -> None:
        for generator, position in self._random:
            cleanup.add(_move, generator, streams.position(generator))
            _move(generator, position)
        for cell, contents in self._cells:
            cleanup.add(_refill, cell, _contents(cell))
            cell.cell_contents = contents
        versions = list(map(_torch.dict_version, self._filled))
        is_same = versions == self._versions and not any(self._empty)
        for module, then in self._named:
            if module not in self and _plain(held := vars(module)) != then:
                cleanup.add(_put, [(held, held.copy())])
                others = {name: each for name, each in held.items() if then.get(name) is _OTHER}
                _put([(held, {n: each for n, each in then.items() if each is not _OTHER} | others)])
        modules = self.modules
        if is_same:
            modules = [e for e in modules if isinstance(e, _torch.NORM) and moves_statistics(e)]
        cleanup.add(_put, [(vars(module), vars(module).copy()) for module in modules])
        for module in modules:
            held = vars(module)
            _put([(held, {_PARAMETERS: held[_PARAMETERS]} | self._state_of(module))])
            if moves_statistics(module):
                held[_BUFFERS] = _copies(held[_BUFFERS])
        if (now := _torch.attention_switches()) != self._attention:
            cleanup.add(_torch.set_attention_switches, now)
            _torch.set_attention_switches(self._attention)
        if self._modes or _torch.function_mode_stack():
            cleanup.enter(_torch.function_modes_set_to(self._modes))
        for kind, (dtype, is_on) in zip(_KINDS, self._autocast, strict=True):
            if is_on or torch.is_autocast_enabled(kind):
                cleanup.enter(torch.autocast(kind, dtype, is_on, self._is_cached))

    def _state_of(self, module: nn.Module) -> dict[str, Any]:
        """Its attributes as they were, with new copies of its registries."""
        state = self._states[id(module)].copy()
        for name in _COPIED:
            if isinstance(registry := state.get(name), dict):
                state[name] = self._registries.get(id(registry), _NONE).copy()
        return state


def _plain(held: dict[str, Any]) -> dict[str, Any]:
    return {name: each if type(each) in _PLAIN else _OTHER for name, each in held.items()}


def _generators() -> Iterable[torch.Generator]:
    return streams.shared_generators() if torch.cuda.is_initialized() else [torch.default_generator]


def _move(generator: torch.Generator, position: bytes) -> None:
    with _torch.modes_off(), _torch.function_modes_off():
        generator.set_state(torch.frombuffer(bytearray(position), dtype=torch.uint8))


def _contents(cell: CellType) -> list[Any]:
    return [] if cell == CellType() else [cell.cell_contents]


def _refill(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _put(states: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for held, state in states:
        held.update(state)
        for name in held.keys() - state.keys():
            del held[name]


def _copies(buffers: dict[str, Any]) -> dict[str, Any]:
    return {name: None if each is None else each.clone() for name, each in buffers.items()}
