"""A captured layer as code with no reruns, which all layers of its kind share at all its sizes."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from .. import _torch
from ..capture import layouts
from ..capture.layers import Arrival, LayerStep, order_of
from ..capture.trace import Capture
from ..errors import CheckmateError
from ..guards.shapes import Geometry, Shapes
from ..ir import Call, Step, operators
from ..ir.blocks import Graph
from ..ir.descriptions import describe
from ..ir.sizes import Sizes
from ..lowering import plain
from ..lowering.lifetimes import Comparison, Lifetimes
from ..passes import inplace, pipeline
from ..planning.prepared import read_sources
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.tree import unopened_in
from .tiers import Refill, Tiers, Works, for_a_rerun

T = TypeVar("T")
MayTake = Callable[[int], bool]

_MOST_GEOMETRIES = 512
_MOST_BACKWARDS = 8
_SERIALS = itertools.count()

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
    eager_bytes: int
    hidden_bytes: int
    tiers: Tiers
    least_bytes: int | None = None
    advances: Counter[tuple[int, ...]] = field(default_factory=Counter)
    backwards: dict[Arrival | None, SizedBackward | None] = field(default_factory=dict)
    arrivals: dict[Strides, Arrival | None] = field(default_factory=dict)
    _peaks: dict[Refill, int] = field(default_factory=dict)
    _dimensions: dict[Any, list[int]] = field(default_factory=dict)

    def dimensions(self, code: plain.Code) -> list[int]:
        if (found := self._dimensions.get(code.run)) is None:
            found = self._dimensions[code.run] = list(map(self.sizes, code.dimensions))
        return found

    @cached_property
    def tier_bytes(self) -> list[int]:
        return [sum(self.sizes(b.nbytes) for b in each.buffers) for each in self.tiers.tiers]

    def peak_bytes(self, refill: Refill) -> int:
        if refill not in self._peaks:
            self._peaks[refill] = refill.peak_bytes(self.sizes)
        return self._peaks[refill]

    @cached_property
    def works(self) -> Works:
        return self.tiers.works_at(self.sizes)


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
    if made.written and (min(made.written) < step.inputs or made.written & read_sources(step)):
        return "forward edits an input, or a buffer that it reads"
    if any(map(_cannot_be_repeated, step.forward)):
        return "forward draws random numbers that cannot be drawn again"
    if outcome.kept or any(isinstance(each, nn.Module) for each in handed_on):
        return "forward returns an object that it did not make"
    if len(set(buffers)) < len(buffers) or any(each.source is not None for each in buffers):
        return "forward returns a view of an input or of another output"
    if outcome.lineage.parents:
        return "forward returns an output that is computed from another"
    if len(made.heads) > 1 or len(outcome.expected) < outcome.differentiable:
        return "forward returns outputs that may each have a backward of their own"
    return None


def _cannot_be_repeated(call: Call) -> bool:
    if operators.generator_of(call) is None:
        return False
    is_opaque = call.device.type == "cpu" and operators.is_opaque(call)
    return is_opaque or any(each.source is not None for each in call.made)


class LayerProgram(ABC):
    """The code of a captured layer. It holds no real tensor and no module.

    Attributes:
        uses: The source that each gradient of backward is for, in the order of eager's.
        casts: The sources that forward reads through autocast's cache.
        graph: How it differs from eager's operators.
        serial: No other program has the same.
        moved: The statistics and counters that `forward` moves, and `again` leaves alone.
        drawn_from: The generators that forward draws from.
        generators: Those of them that a rerun must rewind. It draws from copies of the CPU's.
        length: How many operators its forward has.
        visible: How many of the `saved` tensors other code may hold too. They come first.
    """

    graph = Graph()

    def __init__(
        self, made: Capture, first: LayerStep, ours: Lifetimes, sizes: Sizes, later: Step
    ) -> None:
        """`later` is the step of `ours`, with the calls that repeat its first ones."""
        self.outcome, self.shapes, self.serial = (
            made.outcome,
            made.shapes.snapshot(),
            next(_SERIALS),
        )
        step, self.uses, self.casts = ours.step, first.uses, tuple(first.casts)
        self.inputs, self.moved = step.inputs, sorted(made.written)
        self.cast_dtypes = [each.layout.dtype for each in first.casts.values()]
        devices = [ref.layout.device for ref in step.outputs]
        self.device: torch.device = next((d for d in devices if d.type == "cuda"), devices[0])
        seen = {ref.buffer for ref in step.outputs}.union(step.sources)
        visible = [each for each in ours.saved if each in seen]
        self.tiers = Tiers(later, visible, [each for each in ours.saved if each not in seen], sizes)
        self.saved = ours.saved = [*visible, *self.tiers.order]
        self.forward = self.again = plain.forward_of(ours)
        if self.moved:
            again = Lifetimes(for_a_rerun(later), ours.uses, ours.casts)
            again.saved = self.saved
            self.again = plain.forward_of(again)
        self.length, self.visible = len(first.step.forward), len(visible)
        counted = set(ours.counted()).intersection(self.tiers.order)
        self._hidden_sizes = Counter(each.nbytes for each in counted)
        self._sized: dict[Geometry, Sized | str | None] = {}
        self.drawn_from = [*dict.fromkeys(filter(None, map(operators.generator_of, step.forward)))]
        self.generators = [each for each in self.drawn_from if each.device.type != "cpu"]
        forward = made.step(made.outcome.expected).forward
        norms = (call for call in forward if describe(call.op).without_statistics)
        self.reads_statistics = any(not call.args[5] for call in norms)
        late = (each.source for each, last in ours.last.items() if last > ours.turn)
        self.reread = sorted({each for each in late if each is not None})
        self._layer_step = made.layer_step

    @cached_property
    def sources_behind(self) -> list[set[int]]:
        """For each output, those to which backward takes its gradient."""
        captured, found = self._layer_step(), []
        step, gradients = captured.step, captured.step.gradients.items()
        for place in range(self.outcome.differentiable):
            reached = {step.tangents[place]} if place in step.tangents else set()
            for call in step.backward:
                if any(ref.buffer in reached for ref in call.refs):
                    reached.update(call.made)
            found.append({captured.uses[use] for use, ref in gradients if ref.buffer in reached})
        return found

    def at(self, geometry: Geometry) -> Sized | str | None:
        """None if the capture does not hold for this geometry, and a reason if it is not to run."""
        try:
            return self._sized[geometry]
        except KeyError:
            if len(self._sized) >= _MOST_GEOMETRIES:
                self._sized.clear()
            sizes = self.shapes.match(geometry)
            self._sized[geometry] = found = None if sizes is None else self._size(geometry, sizes)
            return found

    def sized_forward(self, geometry: Geometry, sizes: Sizes, eager_bytes: int) -> Sized:
        hidden_bytes = sum(sizes(size) * count for size, count in self._hidden_sizes.items())
        return Sized(geometry, sizes, eager_bytes, hidden_bytes, self.tiers)

    @abstractmethod
    def _size(self, geometry: Geometry, sizes: Sizes) -> Sized | str: ...

    @abstractmethod
    def arrival(self, sized: Sized, gradients: Sequence[torch.Tensor | None]) -> Arrival | None:
        """How these gradients arrive. It is None if the usual backward serves them."""

    @abstractmethod
    def backward(self, sized: Sized, arrival: Arrival | None) -> SizedBackward | None:
        """None where only eager's autograd can serve."""


class ExactProgram(LayerProgram):
    """It gives eager's bits, and holds no more than eager does."""

    def __init__(self, made: Capture, may_take: MayTake, sizes: Sizes, weights: int = 0) -> None:
        """The last few of its inputs may be `weights`."""
        self.weights = weights
        self.capture, self._may_take, self._lock = made, may_take, threading.RLock()
        self.first = first = made.layer_step()
        self.uses, self._cast_buffers = first.uses, [*first.casts.values()]
        ours, self._eager = self._lifetimes(first)
        super().__init__(made, first, ours, sizes, ours.step)
        code = plain.backward_of(ours, self.saved)
        self._usual = _Backward(self.shapes, ours, Comparison(ours, self._eager), code)
        self._backwards: dict[Arrival | None, _Backward | None] = {None: self._usual}

    def least_bytes(self, sized: Sized) -> int:
        """What eager's autograd needs for it, whatever is dropped."""
        if sized.least_bytes is None:
            sized.least_bytes = self._eager.least_bytes(self.first.nodes, sized.sizes)
        return sized.least_bytes

    def _lifetimes(self, captured: LayerStep) -> tuple[Lifetimes, Lifetimes]:
        """Ours and eager's. A backward with fewer uses of a source takes its first places."""
        places = defaultdict(list)
        for use, source in enumerate(self.uses):
            places[source].append(use)
        moved = [places[source].pop(0) for source in captured.uses]
        gradients = {moved[use]: ref for use, ref in captured.step.gradients.items()}
        step = replace(captured.step, gradients=dict(sorted(gradients.items())))
        ours = Lifetimes(pipeline.run(step, pipeline.OF_A_LAYER), self.uses, self._cast_buffers)
        eagers = inplace.with_sums_in_place(step)
        return ours, Lifetimes(eagers, self.uses, self._cast_buffers, is_eager=True)

    def _size(self, geometry: Geometry, sizes: Sizes) -> Sized | str:
        if (eager_bytes := self._usual.memory.eagers_peak_if_within(sizes)) is None:
            return "its graph would hold more memory than eager does"
        sized = self.sized_forward(geometry, sizes, eager_bytes)
        sized.backwards[None] = first = self._size_backward(self._usual, sizes)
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
        strides = tuple([None if each is None else each.stride() for each in gradients])
        if strides not in sized.arrivals:
            orders = (None if each is None else order_of(each) for each in gradients)
            sized.arrivals[strides] = tuple(orders)
        return sized.arrivals[strides]

    def backward(self, sized: Sized, arrival: Arrival | None) -> SizedBackward | None:
        """Kernels choose their order of arithmetic by strides, so each arrival has a backward of
        its own."""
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
            ours, eager = self._lifetimes(self.capture.layer_step(arrival))
        except CheckmateError:
            return None
        if not set(ours.saved) <= set(self.saved):
            return None
        code = plain.backward_of(ours, self.saved)
        return _Backward(self.capture.shapes.snapshot(), ours, Comparison(ours, eager), code)
