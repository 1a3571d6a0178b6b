"""A captured layer as code with no reruns, which all layers of its kind share at all its sizes."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from .. import _torch
from ..capture import layouts
from ..capture.layers import Arrival, LayerStep, order_of
from ..capture.trace import Capture
from ..errors import CheckmateError
from ..guards.shapes import Geometry, Shapes
from ..ir import operators
from ..ir.sizes import Sizes
from ..lowering import plain
from ..lowering.lifetimes import Comparison, Lifetimes
from ..passes import inplace, pipeline
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.tree import unopened_in

T = TypeVar("T")
MayTake = Callable[[int], bool]

_MOST_GEOMETRIES = 512
_MOST_BACKWARDS = 8

Strides = tuple[tuple[int, ...] | None, ...]
"""Those of each output's gradient, or None for an output that gets none."""


class _Backward(NamedTuple):
    """Backward for one way in which gradients arrive."""

    shapes: Shapes
    ours: Lifetimes
    memory: Comparison
    code: plain.Code


class SizedBackward(NamedTuple):
    """A backward at one size. Each of `pieces` lists the sources of the uses that it serves."""

    code: plain.Code
    dimensions: list[int]
    strides: Strides
    pieces: list[tuple[int, ...]]


@dataclass(eq=False)
class Sized:
    """A program at one geometry, with the backwards that have been asked for there.

    `eager_bytes` is the most that eager would hold for the same call, but for workspace.
    `hidden_bytes` is the size of the saved tensors that no other code can hold.
    `advances` counts how far its runs have moved the GPUs' generators.
    """

    geometry: Geometry
    sizes: Sizes
    dimensions: list[int]
    eager_bytes: int
    hidden_bytes: int
    advances: Counter[tuple[int, ...]] = field(default_factory=Counter)
    backwards: dict[Arrival | None, SizedBackward | None] = field(default_factory=dict)
    arrivals: dict[Strides, Arrival | None] = field(default_factory=dict)


def aside(function: Callable[..., T], *args: Any, may_take: MayTake | None = None) -> T:
    """Call it out of sight of the dispatch modes and the saved-tensor hooks that are in force."""

    def run(cleanup: Cleanup) -> T:
        cleanup.add(_torch.set_modes, _torch.dispatch_modes())
        _torch.set_modes(())
        cleanup.add(layouts.in_a_step.set, layouts.in_a_step.get())
        layouts.in_a_step.set(may_take)
        while _torch.has_saved_tensor_hooks():
            cleanup.enter(_torch.saved_tensor_hooks_lifted())
        return function(*args)

    return with_cleanup(run)


def why_unfit(made: Capture) -> str | None:
    """What keeps one autograd node from standing for all that this capture's forward does."""
    outcome, step = made.outcome, made.layer_step().step
    buffers = [ref.buffer for ref in step.outputs]
    handed_on = (getattr(each, "__self__", each) for each in unopened_in(outcome.spec))
    if made.written:
        return "forward edits an input or a buffer"
    if outcome.kept or any(isinstance(each, nn.Module) for each in handed_on):
        return "forward returns an object that it did not make"
    if len(set(buffers)) < len(buffers) or any(each.source is not None for each in buffers):
        return "forward returns a view of an input or of another output"
    if outcome.lineage.parents:
        return "forward returns an output that is computed from another"
    if len(made.heads) > 1 or len(outcome.expected) < outcome.differentiable:
        return "forward returns outputs that may each have a backward of their own"
    return None


class LayerProgram:
    """The code of a captured layer. It holds no real tensor and no module.

    Attributes:
        uses: The source that each gradient of backward is for, in the order of eager's.
        casts: The sources that forward reads through autocast's cache.
        generators: Those that forward draws from.
        length: How many operators its forward has.
        visible: How many of the `saved_count` tensors other code may hold too. They come first.
    """

    def __init__(self, made: Capture, may_take: MayTake) -> None:
        self._may_take = may_take
        self._capture, self._lock = made, threading.RLock()
        self.outcome, self.shapes = made.outcome, made.shapes.snapshot()
        step, self.uses, casts = first = made.layer_step()
        self.inputs, self.casts, self._cast_buffers = step.inputs, tuple(casts), [*casts.values()]
        ours, memory = self._lifetimes(first)
        results = {ref.buffer for ref in ours.step.outputs}
        seen = {*results, *ours.step.sources}
        ours.saved.sort(key=lambda each: each not in seen)
        self._saved, self.forward = ours.saved, plain.forward_of(ours)
        self.length, self.saved_count = len(step.forward), len(ours.saved)
        self.visible = len(seen.intersection(ours.saved))
        self.cast_dtypes = [each.layout.dtype for each in self._cast_buffers]
        counted = set(ours.counted()).intersection(ours.saved[self.visible :])
        self._hidden_sizes = Counter(each.nbytes for each in counted)
        self._first = _Backward(self.shapes, ours, memory, plain.backward_of(ours, self._saved))
        self._backwards: dict[Arrival | None, _Backward | None] = {None: self._first}
        self._sized: dict[Geometry, Sized | str | None] = {}
        self.generators = list(
            dict.fromkeys(filter(None, map(operators.generator_of, step.forward)))
        )
        late = (each.source for each, last in ours.last.items() if last > ours.turn)
        self.reread = sorted({each for each in late if each is not None})
        devices = [ref.layout.device for ref in step.outputs]
        self.device: torch.device = next((d for d in devices if d.type == "cuda"), devices[0])

    def _lifetimes(self, captured: LayerStep) -> tuple[Lifetimes, Comparison]:
        """A backward with fewer uses of a source takes the first of its places."""
        places = defaultdict(list)
        for use, source in enumerate(self.uses):
            places[source].append(use)
        moved = [places[source].pop(0) for source in captured.uses]
        gradients = {moved[use]: ref for use, ref in captured.step.gradients.items()}
        step = replace(captured.step, gradients=dict(sorted(gradients.items())))
        ours = Lifetimes(pipeline.run(step, pipeline.OF_A_LAYER), self.uses, self._cast_buffers)
        eagers = inplace.with_sums_in_place(step)
        eager = Lifetimes(eagers, self.uses, self._cast_buffers, is_eager=True)
        return ours, Comparison(ours, eager)

    def at(self, geometry: Geometry) -> Sized | str | None:
        """None if the capture does not hold for this geometry, and a reason if it is not to run."""
        try:
            return self._sized[geometry]
        except KeyError:
            if len(self._sized) >= _MOST_GEOMETRIES:
                self._sized.clear()
            self._sized[geometry] = found = self._size(geometry)
            return found

    def _size(self, geometry: Geometry) -> Sized | str | None:
        if (sizes := self.shapes.match(geometry)) is None:
            return None
        if (eager_bytes := self._first.memory.eagers_peak_if_within(sizes)) is None:
            return "its graph would hold more memory than eager does"
        hidden_bytes = sum(sizes(size) * count for size, count in self._hidden_sizes.items())
        dimensions = list(map(sizes, self.forward.dimensions))
        sized = Sized(geometry, sizes, dimensions, eager_bytes, hidden_bytes)
        sized.backwards[None] = first = self._size_backward(self._first, sizes)
        sized.arrivals[first.strides] = None
        return sized

    def _size_backward(self, backward: _Backward, sizes: Sizes) -> SizedBackward:
        tangents, uses = backward.ours.step.tangents, iter(self.uses)
        strides = tuple(
            tuple(map(sizes, tangents[each].layout.stride)) if each in tangents else None
            for each in range(self.outcome.differentiable)
        )
        counts = backward.memory.pieces(sizes)
        pieces = [tuple(next(uses) for _ in range(count)) for count in counts]
        dimensions = list(map(sizes, backward.code.dimensions))
        return SizedBackward(backward.code, dimensions, strides, pieces)

    def arrival(self, sized: Sized, gradients: Sequence[torch.Tensor | None]) -> Arrival | None:
        """How these gradients arrive. It is None if each is laid out as its output is."""
        strides = tuple([None if each is None else each.stride() for each in gradients])
        if strides not in sized.arrivals:
            orders = (None if each is None else order_of(each) for each in gradients)
            sized.arrivals[strides] = tuple(orders)
        return sized.arrivals[strides]

    def backward(self, sized: Sized, arrival: Arrival | None) -> SizedBackward | None:
        """Kernels choose their order of arithmetic by strides, so each arrival has a backward of
        its own. It is None where only eager's autograd can serve."""
        if arrival not in sized.backwards:
            with self._lock:
                if arrival not in self._backwards and len(self._backwards) < _MOST_BACKWARDS:
                    self._backwards[arrival] = aside(
                        self._capture_backward, arrival, may_take=self._may_take
                    )
            found = self._backwards.get(arrival)
            if found is None or not found.shapes.holds(sized.sizes):
                sized.backwards[arrival] = None
            else:
                sized.backwards[arrival] = self._size_backward(found, sized.sizes)
        return sized.backwards[arrival]

    def _capture_backward(self, arrival: Arrival | None) -> _Backward | None:
        try:
            ours, memory = self._lifetimes(self._capture.layer_step(arrival))
        except CheckmateError:
            return None
        if not set(ours.saved) <= set(self._saved):
            return None
        code = plain.backward_of(ours, self._saved)
        return _Backward(self._capture.shapes.snapshot(), ours, memory, code)
