"""Run one module's forward as a graph with no reruns, inside a step that is otherwise eager's."""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import _inductor, _torch
from ..capture.layouts import NoRoomError
from ..capture.sandbox import capturing
from ..capture.trace import capture
from ..guards.guard import Invocation
from ..guards.shapes import Shapes
from ..tracing.patching import patched
from ..tracing.refusal import refusal
from .calls import BoundLayer, GuardedProgram, LayerCall
from .programs import ExactProgram, MayTake, Sized, aside, why_unfit
from .replay import CallForm

_MOST_PROGRAMS = 6  # for one module
_MOST_FAILURES = 3  # among modules of one structure, before the rest are refused untried


@dataclass(eq=False)
class _Layer:
    """One module's programs, the oldest first, and why it is to have no more."""

    programs: list[GuardedProgram] = field(default_factory=list)
    reason: str | None = None
    has_set_attributes: bool = False
    refusals: int = 0  # for lack of room


class LayerGraphs:
    """The graphs of the layers under one limit. It holds their modules weakly."""

    def __init__(self, may_take: MayTake = lambda nbytes: True) -> None:
        """`may_take` makes room for a capture's trial of a kernel, and says whether it could."""
        self._may_take = may_take
        self._layers = weakref.WeakKeyDictionary[nn.Module, _Layer]()
        self._captured: dict[Hashable, weakref.WeakSet[GuardedProgram]] = {}  # by structure
        self._failures = Counter[tuple[Hashable, str]]()
        self._lock = threading.RLock()

    def find(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> LayerCall | str:
        """A call that stands for `module.forward(*args, **kwargs)`, or why there is none.

        The module's own hooks are left to the caller. A call that has been refused may be found
        later.
        """
        if not torch.is_grad_enabled():
            return "gradients are off"
        if capturing() or _torch.under_transform() or _torch.tracing() or _torch.makes_fakes():
            return "a tracer or torch.func is at work"
        if torch.is_anomaly_enabled():
            return "anomaly detection is on"
        if type(module).__hash__ is None:
            return "the module cannot be hashed"
        if (layer := self._layers.get(module)) is None:
            layer = self._layers[module] = _Layer()
        if layer.reason and not layer.programs:
            return layer.reason
        try:
            invocation = Invocation.of(args, kwargs)
            found = first_to_serve(layer.programs, invocation) or layer.reason
            if found is None:
                with self._lock:
                    found = aside(self._add, module, layer, invocation, may_take=self._may_take)
        except NoRoomError as error:  # a later call may have room
            found = str(error)
            layer.refusals += 1
            layer.reason = found if layer.refusals >= _MOST_FAILURES else None
        except Exception as error:  # if the fault is the module's own, eager will raise it
            logging.getLogger("checkmate_py").debug("a layer has no graph", exc_info=error)
            found = layer.reason = getattr(error, "cause", None) or _in_words(error)
            self._failures[_structure(module), found] += 1
        if isinstance(found, str):
            return found
        guarded, sized, sources = found
        count = guarded.program.inputs
        bound = BoundLayer(module, guarded, sized, CallForm.of(invocation), sources[count:])
        return LayerCall(bound, sources[:count], (args, kwargs))

    def _add(self, module: nn.Module, layer: _Layer, invocation: Invocation) -> "_Found | str":
        """Give the module one more program: that of a twin if there is one, or else its own."""
        structure = _structure(module)
        if len(layer.programs) >= _MOST_PROGRAMS:
            change = layer.programs[-1].sources(invocation)
            change = change if isinstance(change, str) else "an input's shape"
            layer.reason = f"it keeps being captured again, last because {change} changed"
            return layer.reason
        captured = self._captured.setdefault(structure, weakref.WeakSet())
        for other in list(captured):
            if other.original is None or other.program.at(invocation.geometry) is None:
                continue
            if guard := other.original.guard_for(module, other.guard):
                shared = GuardedProgram(other.program, guard, other.leaves)
                if found := first_to_serve([shared], invocation):
                    layer.programs.append(shared)
                    return found
        for (kind, reason), count in self._failures.items():
            if kind == structure and count >= _MOST_FAILURES and not captured:
                layer.reason = reason
                return reason
        made = _captured(module, layer, invocation, self._may_take)
        if isinstance(made, str):
            if layer.reason:
                self._failures[structure, made] += 1
            return made
        layer.programs.append(made)
        captured.add(made)
        return first_to_serve([made], invocation) or "its state changed while it was captured"


_Found = tuple[GuardedProgram, Sized, list[Tensor]]


def first_to_serve(programs: list[GuardedProgram], invocation: Invocation) -> _Found | str | None:
    for guarded in programs:
        sized = guarded.program.at(invocation.geometry)
        if sized is not None and not isinstance(sources := guarded.sources(invocation), str):
            return sized if isinstance(sized, str) else (guarded, sized, sources)
    return None


def shapes_of(programs: list[GuardedProgram], invocation: Invocation) -> Shapes | None:
    """Those of the last program that would serve the call but for its sizes."""
    alike = (each for each in reversed(programs) if not isinstance(each.sources(invocation), str))
    return next((each.program.shapes for each in alike), None)


def _captured(
    module: nn.Module, layer: _Layer, invocation: Invocation, may_take: MayTake
) -> GuardedProgram | str:
    """A new program, whose sizes are free where they differ from those of an earlier call."""
    earlier = shapes_of(layer.programs, invocation)
    with patched((*_inductor.stance_place(), _refuse_compiled)):
        made = capture(module, invocation, earlier, careful=True, is_layer=True)
    if made.outcome.places and not made.finding:
        reason = f"forward sets the attribute {made.outcome.places[0][1]}"
        if layer.has_set_attributes:  # some layers do so only at their first call
            layer.reason = reason
        layer.has_set_attributes = True
        return reason
    if made.abstract or not made.receivers:
        layer.reason = made.finding or "forward has nothing to differentiate"
    else:
        layer.reason = made.finding or why_unfit(made)
    if layer.reason:
        return layer.reason
    if (sizes := made.shapes.match(invocation.geometry)) is None:
        return "its sizes changed while it was captured"
    program = ExactProgram(made, may_take, sizes)
    guarded = GuardedProgram(program, made.guard, made.cached, made.original)
    del made.guard, made.original  # the program may outlive this module
    return guarded


def _refuse_compiled(from_stance: Any, callback: Any, /) -> Any:
    if callback is not None and capturing():
        raise refusal("forward runs compiled code", "It stays compiled, and so is no graph.")
    return from_stance(callback)


def _structure(module: nn.Module) -> tuple[Any, ...]:
    return tuple((name, type(each)) for name, each in module.named_modules(remove_duplicate=False))


def _in_words(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"its capture raises {type(error).__name__}: {first_line}"
