"""Keep a capture's draws away from Python's and NumPy's generators, which other threads may share.

The functions of `random` and `numpy.random` are replaced for a time. On the capturing thread they
draw from a copy, and on any other they are as they were. So nothing has to be rewound, and a draw
is known to be forward's. A generator that is used as an object can only be compared afterwards.
"""

import contextlib
import copy
import functools
import random
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_KINDS = (random.Random, np.random.RandomState, np.random.Generator)
_PYTHONS, _NUMPYS = (vars(each)["shuffle"].__self__ for each in (random, np.random))
_LABELS = {_PYTHONS: "Python's random module", _NUMPYS: "NumPy's global generator"}
# These are plain functions, which call a method of NumPy's global generator.
_FORWARDED = {
    id(vars(np.random)[name]): method
    for name, method in {"seed": "seed", "ranf": "random_sample", "sample": "random_sample"}.items()
}
_THREAD = threading.local()


class Generators:
    """Finds and undoes forward's draws from Python's and NumPy's generators.

    Attributes:
        held: The label of each generator that forward can reach as an object.
    """

    def __init__(self) -> None:
        self.held: dict[Any, str] = {}
        self._states = {generator: _state(generator) for generator in _LABELS}
        self._bound: set[Any] = set()  # those of which forward holds a method
        self._copies: dict[Any, tuple[Any, Any]] = {}
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

    def watch(self, value: Any, label: str) -> None:
        """`value` is a generator, or one of its methods."""
        generator = _generator_of(value)
        if not isinstance(generator, random.SystemRandom):  # it has no state
            self._states.setdefault(generator, _state(generator))
            self.held.setdefault(generator, _LABELS.get(generator, label))
            if generator is not value:
                self._bound.add(generator)

    @contextlib.contextmanager
    def diverted(self, unobserved: Callable[..., Any]) -> Iterator[None]:
        """Give this thread copies of the global generators. `unobserved` makes each call of one."""
        outer = getattr(_THREAD, "draw", None)
        try:
            _THREAD.draw = functools.partial(unobserved, self._draw)
            for module in random, np.random:
                self.divert(vars(module), module.__all__)
            yield
        finally:
            _THREAD.draw = outer
            while self._replaced:
                scope, name, original = self._replaced.pop()
                if is_stand_in(scope.get(name)):
                    scope[name] = original

    def divert(self, scope: dict[str, Any], names: Any) -> None:
        """Cover these globals too, since `from random import random` makes one."""
        for name in names:
            if is_global_draw(scope.get(name)):
                self._replaced.append((scope, name, scope[name]))
                scope[name] = _stand_in(scope[name])

    def _draw(self, function: Any, args: Any, kwargs: Any) -> Any:
        generator = _generator_of(function)
        if generator not in self._copies:
            twin = copy.deepcopy(generator)
            self._copies[generator] = twin, _state(twin)
        method = _FORWARDED.get(id(function), function.__name__)
        return getattr(self._copies[generator][0], method)(*args, **kwargs)

    def undo(self, is_alone: bool, attributes: set[str]) -> Iterator[str]:
        """Name each generator that forward has drawn from. Its code names these `attributes`.

        One that has moved is put back only if there is no other thread that could be using it.
        """
        for generator, (twin, before) in self._copies.items():
            if _plain(_state(twin)) != _plain(before):
                yield _LABELS[generator]
        for generator, before in self._states.items():
            if _plain(_state(generator)) == _plain(before):
                continue
            if is_alone:
                _set_state(generator, before)
                yield self.held.get(generator) or _LABELS[generator]
            elif generator in self.held and self._may_draw(generator, attributes):
                yield f"{self.held[generator]} (or another thread does)"

    def _may_draw(self, generator: Any, attributes: set[str]) -> bool:
        public = (name for name in dir(generator) if not name.startswith("_"))
        return generator in self._bound or not attributes.isdisjoint(public)


def is_generator(value: Any) -> bool:
    """Whether this is a generator of Python's or NumPy's, or a method of one."""
    return _generator_of(value) is not None


def is_global_draw(value: Any) -> bool:
    """Whether this is one of the functions of `random` or `numpy.random`."""
    generator = _generator_of(value)
    return generator in _LABELS and generator is not value


def is_stand_in(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__ is globals()


def _generator_of(value: Any) -> Any:
    if id(value) in _FORWARDED:
        return _NUMPYS
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        value = value.__self__
    return value if issubclass(type(value), _KINDS) else None


def _stand_in(function: Any) -> Any:
    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        draw = getattr(_THREAD, "draw", None)
        return draw(function, args, kwargs) if draw else function(*args, **kwargs)

    return stand_in


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
