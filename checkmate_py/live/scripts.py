"""Run the layers inside a block as graphs, and the very same graphs when the block is rerun."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from .. import _torch
from ..layers.calls import BoundLayer
from ..layers.graphs import LayerGraphs
from ..regions.edits import RerunError
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.patching import Patches

Forward = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_LEAST_MODULES = 4  # a graph of fewer would cost the host more than it spares
_ABSENT, _CHILDREN = object(), _torch.MODULE_REGISTRIES[2]
_LEAST_CALLS = 24  # in forward, for a graph to beat eager's own code and not only the tape
_small: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_THREAD = threading.local()


def is_worth_a_graph(module: nn.Module) -> bool:
    if not vars(module)[_CHILDREN] or _torch.is_compiled(module):
        return False
    return _count(module) >= _LEAST_MODULES


def _count(module: nn.Module) -> int:
    """Of its modules, as far as that matters."""
    found = [module]
    for each in found:
        found += (child for child in vars(each)[_CHILDREN].values() if child is not None)
        if len(found) >= _LEAST_MODULES:
            break
    return len(found)


def call_with(forward: Forward, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """`call(module, ...)`, in which the module's hooks run round `forward` in place of its own."""
    if not _torch.has_hooks(module):  # an edit of its attributes would cost its guard a look
        return forward(args, kwargs)
    held, thread, own = vars(module), threading.get_ident(), module.forward
    assigned = held.get("forward", _ABSENT)

    def withdraw() -> None:
        if held.get("forward") is stand_in:
            del held["forward"]
            held.update({} if assigned is _ABSENT else {"forward": assigned})

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or held.get("forward") is not stand_in:
            return own(*args, **kwargs)
        withdraw()
        return forward(args, kwargs)

    def run(cleanup: Cleanup) -> Any:
        cleanup.add(withdraw)
        stand_in.__wrapped__ = own  # type: ignore[attr-defined]
        held["forward"] = stand_in
        return call(module, *args, **kwargs)

    return with_cleanup(run)


class Script:
    """Which of the module calls in one call of a block ran as graphs, by their places in it.

    Attributes:
        refusals: Why each kind of layer that was tried had no graph.
    """

    def __init__(self, graphs: LayerGraphs) -> None:
        self.layers: dict[int, BoundLayer] = {}
        self.refusals: dict[str, str] = {}
        self._graphs, self._count, self._is_rerun = graphs, 0, False
        self._hooks: Any = None

    def begin(self, cleanup: Cleanup, is_rerun: bool) -> None:
        """It governs this thread until `cleanup` runs."""
        if self.layers or not is_rerun:
            _OF_MODULES.hold(self)  # a rerun may call a method that was bound in the first run
            self._count, self._is_rerun = 0, is_rerun
            self._hooks = _torch.saved_tensor_hooks()
            cleanup.add(setattr, self, "_hooks", None)
            _govern(cleanup, self)

    def call(self, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        place = self._count = self._count + 1
        if place in self.layers:
            forward = partial(self._repeat, self.layers[place], module)
        elif not self._is_rerun and is_worth_a_graph(module) and not self._is_small(module):
            forward = partial(self._choose, place, module)
        else:
            return call(module, *args, **kwargs)
        return call_with(forward, call, module, args, kwargs)

    def _is_small(self, module: nn.Module) -> bool:
        return type(module).__hash__ is None or module in _small

    def _choose(self, place: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _torch.saved_tensor_hooks() != self._hooks:  # the user's own would get a bundle
            return module.forward(*args, **kwargs)
        found = ungoverned(self._graphs.find, module, args, kwargs)
        if isinstance(found, str):
            self.refusals.setdefault(type(module).__name__, found)
            return module.forward(*args, **kwargs)
        if found.bound.guarded.program.length < _LEAST_CALLS:
            _small.add(module)
            return module.forward(*args, **kwargs)
        self.layers[place] = found.bound
        return found()

    def _repeat(self, layer: BoundLayer, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if layer.module is not module or (found := layer.called_with(args, kwargs)) is None:
            raise RerunError(
                f"a checkpointed function called {type(layer.module).__name__} in forward, but made"
                " another call when backward ran it again: it must take the same path both times,"
                " so move what changes out of it"
            )
        return found.result(layer.run_for_hooks(*found.inputs))


def _govern(cleanup: Cleanup, script: Script | None) -> None:
    cleanup.add(setattr, _THREAD, "script", getattr(_THREAD, "script", None))
    _THREAD.script = script


def ungoverned(function: Callable[..., Any], *args: Any) -> Any:
    if getattr(_THREAD, "script", None) is None:
        return function(*args)
    return with_cleanup(lambda cleanup: _govern(cleanup, None) or function(*args))  # type: ignore[func-returns-value]


def _call_module(call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (script := getattr(_THREAD, "script", None)) is None:
        return call(module, *args, **kwargs)
    return script.call(call, module, args, kwargs)


_OF_MODULES = Patches((nn.Module, "__call__", _call_module))
