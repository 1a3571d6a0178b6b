"""Deferred calls as a module, which is then captured and tiled as a layer is: a *sweep*."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from ..capture import layouts
from ..capture.trace import capture
from ..deferred.calls import Autocast, DeferredCall, Result, as_then, tensors_of
from ..deferred.operands import Held
from ..guards.guard import Invocation
from .calls import BoundLayer, GuardedProgram, LayerCall
from .graphs import first_to_serve, shapes_of
from .programs import ExactProgram
from .replay import CallForm

_MOST_SWEEPS, _MOST_PROGRAMS = 32, 6
_LEAST_EXTENT = 8  # a smaller number is more likely to name a dimension
_ARITHMETIC = {
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "radd",
    "rsub",
    "rmul",
    "iadd",
    "isub",
    "imul",
}
_ARITHMETIC |= {"itruediv", "idiv"}


class _Slot(NamedTuple):
    """One of the sweep's inputs or, counting on from those, of the tensors that it has made."""

    place: int
    shape: tuple["_Extent | int", ...] = ()  # of an input, in terms of the tensor that it meets


class _Extent(NamedTuple):
    """The product of some dimensions of a call's first deferred tensor. Unlike a number, it follows
    the length, so that capture knows how the sizes belong together."""

    start: int
    stop: int


class _Slice(NamedTuple):
    start: int | None
    stop: int | None
    step: int | None


class _Line(NamedTuple):
    """One call, with nothing in it that holds a tensor."""

    function: Any
    spec: Any
    leaves: tuple[tuple[type, Any], ...]
    autocast: Autocast
    has_grad: bool
    first: int


class DeferredTensors(nn.Module):
    """Runs its `lines`, and returns the tensors in the slots of `outputs`."""

    def __init__(self, lines: tuple[_Line, ...], outputs: tuple[int, ...]) -> None:
        super().__init__()
        self.lines, self.outputs = lines, outputs

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        slots = list(inputs)
        for function, spec, leaves, autocast, has_grad, first in self.lines:
            filled = [_filled(each, slots, slots[first].shape) for _, each in leaves]
            args, kwargs = _torch.tree_unflatten(filled, spec)
            with as_then(autocast, has_grad, caches=False):
                slots += tensors_of(function(*args, **kwargs))
        return {f"output {place}": slots[place] for place in self.outputs}


class Sweeps:
    """The sweeps of one limit. Steps share one if they differ only in lengths and in factors."""

    def __init__(self) -> None:
        self._known = OrderedDict[Hashable, tuple[DeferredTensors, list[GuardedProgram]]]()

    def find(
        self,
        deferred: Sequence[DeferredCall],
        inputs: "Inputs",
        wanted: Sequence[Result],
        is_fixed: bool,
    ) -> LayerCall | str:
        """A call that gives the `wanted` results of these calls, or why there is none. Unless it
        `is_fixed`, its capture may serve other lengths too."""
        slots: dict[Any, int] = dict(inputs.places)
        lines, count = [], len(inputs.tensors)
        for call in deferred:
            lines.append(_line(call, slots))
            slots.update(
                zip(call.results, range(count, count := count + len(call.forms)), strict=True)
            )
        form = (*lines,), tuple(map(slots.__getitem__, wanted))
        key = form, is_fixed
        module, programs = (
            self._known.pop(key) if key in self._known else (DeferredTensors(*form), [])
        )
        self._known[key] = module, programs
        if len(self._known) > _MOST_SWEEPS:
            self._known.popitem(last=False)
        invocation = Invocation.of((*inputs.tensors,), {})
        if (found := first_to_serve(programs, invocation)) is None:
            earlier = None if is_fixed else shapes_of(programs, invocation)
            made = capture(module, invocation, earlier, is_layer=True)
            sizes = made.shapes.match(invocation.geometry)
            assert sizes is not None
            program = ExactProgram(made, layouts.only_in_tiles, sizes, inputs.weights)
            programs[:] = [*programs[1 - _MOST_PROGRAMS :], GuardedProgram(program, made.guard, {})]
            found = first_to_serve(programs[-1:], invocation) or "its capture does not hold"
        if isinstance(found, str):
            return found
        guarded, sized, sources = found
        count = guarded.program.inputs
        bound = BoundLayer(module, guarded, sized, CallForm.of(invocation), sources[count:])
        return LayerCall(bound, sources[:count], ((*inputs.tensors,), {}))


class Inputs:
    """The real tensors that some calls read, of which the last few are `weights`.

    A number that only enters arithmetic is a tensor too, since a temperature is new at every step.
    `places` has that of each `Held`, and of each such number by its call and its place there.
    """

    def __init__(self, deferred: Sequence[DeferredCall]) -> None:
        found: dict[Any, Tensor] = {}
        for call in deferred:
            for at, each in enumerate(call.leaves):
                if type(each) is Held:
                    found[each] = each.get()
                elif _is_a_factor(call, at):
                    found[call, at] = torch.scalar_tensor(each, dtype=torch.float64, device="cpu")
        weights = {id(t) for key, t in found.items() if type(key) is Held and key.is_weight}
        distinct = {id(each): each for each in found.values()}
        self.tensors = sorted(distinct.values(), key=lambda each: id(each) in weights)
        order = [id(each) for each in self.tensors]
        self.places = {key: order.index(id(each)) for key, each in found.items()}
        self.weights = len(weights)


def _is_a_factor(call: DeferredCall, at: int) -> bool:
    function, first = getattr(call.function, "function", call.function), call.leaves[0]
    if at != 1 or len(call.leaves) != 2 or type(call.leaves[1]) not in (int, float):
        return False
    layout = first.form.layout if type(first) is Result else None
    is_arithmetic = getattr(function, "__name__", "").strip("_") in _ARITHMETIC
    return bool(is_arithmetic and layout and layout.shape and layout.dtype.is_floating_point)


def _line(call: DeferredCall, slots: dict[Any, int]) -> _Line:
    first = next(iter(call.read), None)
    shape = () if first is None else first.form.layout.shape
    spans = [_Extent(a, a + n) for n in range(1, len(shape) + 1) for a in range(len(shape) - n + 1)]
    extents = {math.prod(shape[each.start : each.stop]): each for each in reversed(spans)}

    def extent(size: int) -> _Extent | None:
        return extents.get(size) if size >= _LEAST_EXTENT else None

    def described(at: int, leaf: Any) -> Any:
        if type(leaf) is Held:
            found = [] if leaf.is_weight else [extent(size) or -1 for size in leaf.tensor.shape]
            return _Slot(slots[leaf], tuple(found) if set(found) - {-1} else ())
        if type(leaf) is Result or (call, at) in slots:
            return _Slot(slots[leaf if type(leaf) is Result else (call, at)])
        if type(leaf) is slice:
            return _Slice(leaf.start, leaf.stop, leaf.step)
        return (extent(leaf) or leaf) if type(leaf) is int else leaf

    leaves = tuple((type(each), each) for each in starmap(described, enumerate(call.leaves)))
    place = 0 if first is None else slots[first]
    return _Line(call.function, call.spec, leaves, call.autocast, call.has_grad, place)


def _filled(leaf: Any, slots: list[Tensor], shape: Sequence[int]) -> Any:
    if type(leaf) is _Slot:
        sizes = [_filled(each, slots, shape) for each in leaf.shape]
        return slots[leaf.place].expand(sizes) if sizes else slots[leaf.place]
    if type(leaf) is _Extent:
        return math.prod(shape[leaf.start : leaf.stop])
    return slice(*leaf) if type(leaf) is _Slice else leaf
