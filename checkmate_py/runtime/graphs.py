"""The captures of one forward and their plans: find the one that serves a call, or make it."""

import threading
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..budget import format_bytes
from ..capture.trace import Capture, capture
from ..costs.kernel import Weights
from ..errors import BudgetWarning, InputError, SpeedWarning
from ..guards.guard import Invocation, volatile_sources
from ..guards.shapes import Geometry, Shapes
from ..ir.sizes import Sizes
from ..notices import Notice
from ..planning import progress
from ..planning.history import History
from ..planning.ladder import Ladder
from ..planning.plans import Planner
from ..planning.prepared import Prepared
from ..planning.solution import Miss, Solution, or_raise
from ..tracing.refusal import refusal
from ..tracing.results import Wanted
from . import cards
from .chain import Pattern
from .plan import Plan

_MOST_CAPTURES = 8
_MOST_STEPS = 8  # for one capture: patterns of gradients
_MOST_GEOMETRIES = 512  # for one capture
_MOST_LADDERS, _MOST_TIGHTER = 64, 8
_REPLANS_BEFORE_WARNING = 5

_Variant = tuple[Pattern, frozenset[int]]
"""The outputs that get a gradient, and the sources whose contents change during forward."""


class NothingToDifferentiateError(InputError):
    """The first call of a planned module has no backward to plan."""

    def __init__(self) -> None:
        super().__init__(
            "the module has nothing to differentiate: no output depends on a parameter or an"
            " input that requires grad. Give a module and inputs that have a backward pass"
        )


@dataclass(eq=False)
class _Entry:
    """A capture and its plans. `pattern` is the outputs that last got a gradient."""

    capture: Capture
    pattern: Pattern
    weights: Weights
    steps: dict[_Variant, Prepared] = field(default_factory=dict)
    plans: dict[Geometry, dict[_Variant, Plan]] = field(default_factory=dict)


class Change(NamedTuple):
    """Why no capture serves a call. If only shapes differ, `earlier` are those of the nearest."""

    what: str = ""
    earlier: Shapes | None = None


class Slot(NamedTuple):
    """Where a call's plan is kept. Backward holds one, so it has none of the call's tensors."""

    entry: _Entry
    geometry: Geometry
    variant: _Variant


class Match(NamedTuple):
    """A capture that serves one call, with that call's tensors. A new one names its `change`."""

    capture: Capture
    slot: Slot
    invocation: Invocation
    sources: list[Tensor]
    change: Change | None

    @classmethod
    def of(
        cls, entry: _Entry, invocation: Invocation, sources: list[Tensor], change: Change | None
    ) -> "Match":
        variant = entry.pattern, volatile_sources(sources, entry.capture.written)
        slot = Slot(entry, invocation.geometry, variant)
        return cls(entry.capture, slot, invocation, sources, change)


class Graphs:
    """The captures of one module's forward. Hold `lock` from `find` until the plan is in hand."""

    def __init__(self, module: nn.Module, planner: Planner, wanted: Wanted | None) -> None:
        self._wanted = wanted
        self.module, self._planner, self.lock = module, planner, threading.RLock()
        self._entries: list[_Entry] = []  # the last used comes first
        self._captures: Counter[tuple[bool, ...]] = Counter()  # by their answers about the inputs
        self._replans, self._fuses = 0, planner.request.fuse
        self._ladders: dict[Solution, Ladder] = {}
        self._tighter: deque[tuple[Prepared, Solution]] = deque(maxlen=_MOST_TIGHTER)

    def find(self, invocation: Invocation) -> Match | Change:
        geometry, entries = invocation.geometry, self._entries
        if self._fuses != self._planner.request.fuse:  # `compile()` has been called
            self._fuses = self._planner.request.fuse
            for entry in entries:
                entry.plans.clear()
        changes, earlier = [], []
        for entry in sorted(entries, key=lambda entry: geometry not in entry.plans):
            sources = entry.capture.guard.sources(invocation)
            if isinstance(sources, str):
                changes.append(sources)
            elif geometry in entry.plans or entry.capture.shapes.match(geometry):
                entries.insert(0, entries.pop(entries.index(entry)))
                return Match.of(entry, invocation, sources, None)
            else:
                earlier.append(entry.capture.shapes)
        if earlier:
            newest = max(earlier, key=lambda shapes: len(shapes.examples))
            return Change("an input's shape or strides", newest)
        return Change(changes[0] if changes else "")

    def has_captured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        with self.lock:
            return isinstance(self.find(Invocation.of(args, kwargs)), Match)

    def capture(self, invocation: Invocation, change: Change, audits: bool = False) -> Match:
        """A new capture, which is kept only once it has a plan."""
        cards.check_may_plan()
        if not self._entries:  # the module may have been moved to a GPU since `solve`
            cards.warm_up_for(self.module)
        # A cache that native code fills on first use looks like another thread's write.
        for _ in range(2):
            with progress.shown():
                progress.report(progress.CAPTURING)
                made = capture(self.module, invocation, change.earlier, audits, self._wanted)
            if not (made.receivers or self._planner.has_planned):
                raise NothingToDifferentiateError
            if not isinstance(sources := made.guard.sources(invocation), str):
                break
        else:
            raise refusal(f"{sources} changed while the step was captured", "Call it again.")
        if made.receivers:
            self._captures[made.answers] += 1
        inputs = set(map(id, invocation.tensors))  # an example's values need not be valid
        weights = {i: weakref.ref(each) for i, each in enumerate(sources) if id(each) not in inputs}
        return Match.of(_Entry(made, made.outcome.expected, weights), invocation, sources, change)

    def times_captured(self, graph: Match) -> int:
        """Padded and unpadded batches each need a capture, so they are counted apart."""
        return self._captures[graph.capture.answers]

    def step(self, slot: Slot) -> tuple[Prepared, Sizes]:
        entry, (pattern, volatile) = slot.entry, slot.variant
        if slot.variant not in entry.steps:
            step = replace(entry.capture.step(pattern), volatile=volatile)
            offload = self._planner.request.offload
            prepared = Prepared.of(step, entry.capture.abstract, entry.weights, offload)
            _put(entry.steps, slot.variant, prepared, _MOST_STEPS)
        if (sizes := entry.capture.shapes.match(slot.geometry)) is None:
            self._entries = [each for each in self._entries if each is not entry]
            raise refusal(
                "the backward of an output that was not planned for does not hold at these sizes",
                "Call the module again, and it is captured anew.",
            )
        return entry.steps[slot.variant], sizes

    def plan(self, graph: Match) -> Plan | Miss | None:
        """None if the call has no backward."""
        found = self._plan(graph.slot, graph.change is None) if graph.capture.receivers else None
        if graph.change is not None and not isinstance(found, Miss):
            self._keep(graph, graph.change, found)
        return found

    def put(self, slot: Slot, solution: Solution) -> Plan:
        """Have `solution` serve such calls from now on."""
        plan, plans = Plan(solution), slot.entry.plans
        here = plans.get(slot.geometry, {}) | {slot.variant: plan}
        _put(plans, slot.geometry, here, _MOST_GEOMETRIES)
        return plan

    def plan_in_backward(self, slot: Slot, pattern: Pattern, must_fit: bool) -> Plan:
        """For gradients of other outputs than planned. Unless it `must_fit`, the step goes on
        with a warning if it is over the budget."""
        slot = slot._replace(variant=(pattern, slot.variant[1]))
        with self.lock:
            if isinstance(plan := self._plan(slot, counts=False), Miss):
                if must_fit:
                    raise plan.advising("Backward brought other outputs than planned.").error()
                plan = self.put(slot, or_raise(self._planner.lowest(*self.step(slot))))
                self._warn_of_other_outputs(
                    "other outputs at every step",
                    plan.peak_bytes,
                    f"and that step needs {format_bytes(plan.peak_bytes)}, which is over the"
                    " budget",
                )
            elif not must_fit and (peak := _peak_again(plan.solution)) > plan.budget_bytes:
                self._warn_of_other_outputs(
                    "other outputs in one step",
                    peak,
                    f"so forward runs again. This step may take {format_bytes(peak)}, which is"
                    " over the budget. Later steps with the same outputs will not.",
                )
            slot.entry.pattern = pattern
            return plan

    def ladder(self, slot: Slot, plan: Solution) -> Ladder:
        """The tighter plans for a call, where `plan` has the whole budget."""
        with self.lock:
            if plan not in self._ladders:
                slot = slot._replace(variant=(tuple(plan.prepared.step.tangents), slot.variant[1]))
                ladder = Ladder(plan, self.step(slot)[0], self._planner.request, self._tighter)
                _put(self._ladders, plan, ladder, _MOST_LADDERS)
            return self._ladders[plan]

    def _plan(self, slot: Slot, counts: bool) -> Plan | Miss:
        if plan := slot.entry.plans.get(slot.geometry, {}).get(slot.variant):
            return plan
        cards.check_may_plan()
        with progress.shown():
            found = self._planner.plan(*self.step(slot))
        if isinstance(found, Miss):
            return found
        if counts and found.searches:
            self._count_replan("an input's shape")
        return self.put(slot, found)

    def _keep(self, graph: Match, change: Change, plan: Plan | None) -> None:
        if plan is not None and graph.capture.shapes.symbols:
            self._compile_ahead(plan.solution)
        self._entries = [graph.slot.entry, *self._entries][:_MOST_CAPTURES]
        # A capture for a padded batch beside one for a full batch is not planning again.
        answers, count = graph.capture.answers, self.times_captured(graph)
        others = (times for each, times in self._captures.items() if each != answers)
        if change.what and (not answers or count > max(others, default=0)):
            self._count_replan(change.what)

    def _compile_ahead(self, plan: Solution) -> None:
        """So that no later size waits for the code of a schedule that is already known."""
        prepared = plan.prepared
        known = [result.schedule for result in self._planner.request.known.of(prepared)]
        for schedule in (tuple(range(len(prepared.step.calls))), *known):
            prepared.executable(schedule, plan.restrided, plan.roomy)

    def _count_replan(self, change: str) -> None:
        self._replans += 1
        if self._replans == _REPLANS_BEFORE_WARNING:
            message = (
                f"checkmate_py has planned this module again {self._replans} times, last because"
                f" {change} changed. Keep that fixed, or make a changing number a tensor."
            )
            self._planner.warner.warn(Notice(SpeedWarning, "planned again", message))

    def _warn_of_other_outputs(self, topic: str, peak_bytes: int, outcome: str) -> None:
        message = (
            f"checkmate_py: backward brought gradients for other outputs than planned, {outcome}"
        )
        self._planner.warner.warn(Notice(BudgetWarning, topic, message, peak_bytes))


def _put(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]


def _peak_again(plan: Solution) -> int:
    """A second forward runs beside the first's outputs, and the gradients that came for them."""
    step, table = plan.prepared.step, plan.prepared.table
    beside = {*(ref.buffer for ref in step.outputs), *step.tangents.values()} & table.index.keys()
    history, sizes = History(plan), plan.prices.buffer_bytes
    peak = max(history.memory[: history.turn], default=0)
    return peak + sum(sizes[table.index[each]] for each in beside)
