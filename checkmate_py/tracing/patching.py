"""Replace parts of torch for as long as a step needs that, and then put them back."""

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch

Replacement = tuple[Any, str, Any]
"""The holder, the name, and what takes its place. That is a function of the original and then its
arguments, or a subclass of `Announced`, or a value that is not callable. For a class method of the
holder's own, the first of those arguments is the class."""

_ABSENT = object()
_LOCK = threading.RLock()
# Compiled code calls these for real. Compiled too, a patch would skip its users or call itself.
_NEVER_COMPILED = _torch.ENGINE_CALL, "register_hook", "retain_grad"


class Announced:
    """Stands in for an attribute of `Tensor`, and tells `announce` of each tensor that it is read
    off. The class itself still gives the original, which function modes know by its identity."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original

    def announce(self, tensor: Tensor) -> None:
        raise NotImplementedError

    @torch.compiler.disable
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None:
            self.announce(tensor)
        return self.__wrapped__.__get__(tensor, owner)


def _kind_of(new: Any) -> Any:
    return new if isinstance(new, type) and issubclass(new, Announced) else callable(new)


class _Place:
    """One attribute. All who replace it share one patch, so they may leave in any order. They must
    be of one `kind`, since that patch is made for the first."""

    def __init__(self, holder: Any, name: str, first: Any) -> None:
        self._holder, self._name, self._own = holder, name, vars(holder).get(name, _ABSENT)
        self.users: dict[Patches, Any] = {}
        self.kind = _kind_of(first)
        self._chain: list[Callable[..., Any]] = []  # the original, and then all that is round it
        if isinstance(self.kind, type):
            self.patch: Any = first(inspect.getattr_static(holder, name))
        elif isinstance(self._own, (classmethod, types.ClassMethodDescriptorType)):
            unbound: Any = self._own  # a native one takes the class as its first argument
            self.patch = classmethod(self._around(getattr(unbound, "__func__", unbound)))
        else:
            self.patch = self._around(_torch.attribute(holder, name)) if callable(first) else first
        # It is used again, so that a guard finds the same patch in every step.
        is_own = self._own is not _ABSENT and isinstance(holder, type | types.ModuleType)
        self.is_lasting = callable(first) and (is_own or holder is Tensor)
        if name in _NEVER_COMPILED:
            self.patch = torch.compiler.disable(self.patch)

    def _around(self, original: Callable[..., Any]) -> Callable[..., Any]:
        chain = self._chain = [original]

        @functools.wraps(original)
        def patch(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            return chain[-1](*args, **kwargs)

        return patch

    def link(self) -> None:
        """Call it when `users` has changed. The last to come is the first to be called."""
        if chain := self._chain:
            call = chain[0]
            for function in tuple(self.users.values()):
                call = types.MethodType(function, call)
            chain[1:] = [call]

    def _now(self) -> Any:
        return vars(self._holder).get(self._name, _ABSENT)

    def is_installed(self) -> bool:
        return self._now() is self.patch

    def is_covered(self) -> bool:
        """Whether someone has put a patch of their own on top of it."""
        return not (self.is_installed() or self._now() is self._own)

    def install(self) -> None:
        if self._now() is self._own:
            setattr(self._holder, self._name, self.patch)

    def remove(self) -> None:
        if self.is_installed() and self._own is _ABSENT:
            delattr(self._holder, self._name)
        elif self.is_installed():
            setattr(self._holder, self._name, self._own)


_places: dict[tuple[int, str], _Place] = {}


class Patches:
    """Replacements for parts of torch, which come and go together. They are in force, on all
    threads, while any owner holds them. One that is freed lets go.

    To hold or release twice does no harm, so either may be tried again after Ctrl-C.
    """

    def __init__(self, *replacements: Replacement) -> None:
        self._replacements = replacements
        self._owners: dict[int, weakref.ref[Any]] = {}

    def hold(self, owner: object) -> None:
        key = id(owner)
        with _LOCK:
            self._owners[key] = weakref.ref(owner, lambda _: self._release(key))
            for holder, name, new in self._replacements:
                place = _places.get((id(holder), name))
                if place is None or (not place.users and place.is_covered()):
                    place = _places[id(holder), name] = _Place(holder, name, new)
                if place.kind is not _kind_of(new):
                    raise TypeError(f"{name} already has another kind of replacement")
                place.users[self] = new
                place.link()
                place.install()

    def release(self, owner: object) -> None:
        self._release(id(owner))

    def owners(self) -> list[Any]:
        return [owner for each in list(self._owners.values()) if (owner := each()) is not None]

    def _release(self, key: int) -> None:
        with _LOCK:
            self._owners.pop(key, None)
            if self.owners():
                return
            for holder, name, _ in self._replacements:
                if (place := _places.get((id(holder), name))) is not None:
                    place.users.pop(self, None)
                    place.link()
                    if not place.users and not place.is_covered():
                        place.remove()
                        if not place.is_lasting:
                            _places.pop((id(holder), name), None)


@contextlib.contextmanager
def patched(*replacements: Replacement) -> Iterator[None]:
    """Have these in force for the length of a `with` block."""
    patches = Patches(*replacements)
    try:
        patches.hold(patches)
        yield
    finally:
        try:
            patches.release(patches)
        finally:
            patches.release(patches)


class _Closure:
    """Has what is in a cell as its attribute `contents`."""

    def __init__(self, cell: types.CellType) -> None:
        vars(self).update(cell=cell, contents=cell.cell_contents)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = vars(self)["cell"].cell_contents = value


def generator_in(manager: Any) -> tuple[Any, str]:
    """Where a function that `contextlib.contextmanager` has made keeps its generator function.
    Replace that if Dynamo knows the outer function by its identity."""
    (cell,) = manager.__closure__
    return _Closure(cell), "contents"


def is_patch(value: Any) -> bool:
    """Whether this is code of ours that stands in for some attribute."""
    if isinstance(value, types.FunctionType) and value.__globals__ is globals():
        return hasattr(value, "__wrapped__")
    is_code = isinstance(value, types.FunctionType | classmethod | Announced)
    return is_code and any(value is place.patch for place in list(_places.values()))


def unpatched(function: Any) -> Any:
    """What a patch stands in for. Torch tells a function mode of the patch, and not of that."""
    return inspect.unwrap(function, stop=lambda each: not is_patch(each))
