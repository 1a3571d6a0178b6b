"""Find the plan that is valid for a call, or make one, and run it."""

import threading
import warnings
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from ..budget import Budget, format_bytes
from ..capture.sandbox import capturing
from ..capture.trace import Capture, capture
from ..costs import threads
from ..costs.kernel import Weights
from ..errors import BudgetError, InputError, UnsupportedError
from ..guards.guard import Invocation, volatile_sources
from ..guards.overlap import check_copied_inputs
from ..guards.shapes import Geometry, Shapes
from ..ir import Step, operators
from ..live.watching import is_live
from ..planning import progress
from ..planning.history import History
from ..planning.planner import Planner
from ..planning.prepared import Prepared
from ..planning.solution import Solution
from ..tracing.refusal import refusal
from ..tracing.results import Wanted, only
from . import cards, tenancy
from .chain import Execution, Pattern
from .liveness import Liveness
from .methods import accounted
from .plan import Plan
from .replay import Replay

_MOST_CAPTURES = 8
_MOST_STEPS = 8  # for one capture: patterns of gradients
_MOST_GEOMETRIES = 512  # for one capture
_REPLANS_BEFORE_WARNING = 5
_CAPTURES_BEFORE_LIVE = 6

_FOR_CUBLAS = (
    "cuBLAS's workspace, on a new stream or thread",
    "call solve on that stream and thread, with the module on its card",
)
_FOR_CAPTURE = (
    "the constants of a new capture",
    "give example_inputs, or raise the budget that much",
)

_Variant = tuple[Pattern, frozenset[int], bool]
"""The outputs that get a gradient, and the `volatile` and `rewinds` of a `Step`."""


class NothingToDifferentiateError(InputError):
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
    rewinds: bool = False
    _could_rewind: bool | None = None

    def could_rewind(self, variant: _Variant) -> bool:
        """Whether forward has a call that only rewinding can rerun. It is asked at each size."""
        if self._could_rewind is None:
            forward = self.prepared(variant).step.forward
            self._could_rewind = any(map(operators.needs_rewinding, forward))
        return self._could_rewind

    def prepared(self, variant: _Variant) -> Prepared:
        if variant not in self.steps:
            pattern, volatile, rewinds = variant
            captured = replace(self.capture.step(pattern), rewinds=rewinds)
            step = Prepared(captured, volatile, self.capture.abstract, self.weights)
            _put(self.steps, variant, step, _MOST_STEPS)
        return self.steps[variant]


class _Match(NamedTuple):
    entry: _Entry
    sources: list[Tensor]


class _Miss(NamedTuple):
    """What has changed and, if that is only the shapes, those of the capture that came nearest."""

    change: str
    earlier: Shapes | None


class _GoneLive(Exception):
    """A capture has shown that forward itself must run."""


def _put(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]


def capture_call(
    module: nn.Module,
    invocation: Invocation,
    earlier: Shapes | None = None,
    first: bool = True,
    careful: bool = False,
    wanted: Wanted | None = None,
) -> tuple[Capture, list[Tensor]]:
    """The capture, and its sources for this call. A `first` call must have a backward."""
    progress.report("capturing the step")
    # A cache that native code fills on first use looks like another thread's write, and is left.
    for _ in range(2):
        captured = capture(module, invocation, earlier, careful, wanted)
        if first and not captured.receivers:
            raise NothingToDifferentiateError
        sources = captured.guard.sources(invocation)
        if not isinstance(sources, str):
            return captured, sources
    raise refusal(f"{sources} changed while the step was captured", "Call it again.")


def weights_among(sources: list[Tensor], invocation: Invocation) -> Weights:
    """Inputs are left out: an example's values need not be valid."""
    inputs = set(map(id, invocation.tensors))
    return {i: weakref.ref(each) for i, each in enumerate(sources) if id(each) not in inputs}


class Runner:
    def __init__(self, module: nn.Module, planner: Planner, live: Liveness | None = None) -> None:
        self.module, self.planner, self.live = module, planner, live or Liveness(module, planner)
        self.graph_plan: Plan | None = None
        self._entries: list[_Entry] = []  # the last used comes first
        self._lock = threading.RLock()
        self._replans = 0
        self._captures: Counter[tuple[bool, ...]] = Counter()  # by their answers about the inputs
        self._fuses = planner.fuse
        self.calls = 0  # of any forward of the planned module, from any thread

    @property
    def plan(self) -> Plan | None:
        return self.live.plan if self.live.was_last else self.graph_plan

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_planned_call(args):
            return self.run_forward(args, kwargs)
        with accounted():
            return self._call(args, kwargs)

    def run_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.wanted_of(self.module.forward(*args, **kwargs), args)

    def wanted_of(self, result: Any, args: tuple[Any, ...]) -> Any:
        is_training = torch.is_grad_enabled() and not _being_traced(args)
        return only(result, self.planner.outputs) if is_training else result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        taken, known = threads.taken_bytes(), self._entries
        if self.plan is None:  # the module may have been moved to a card since `solve`
            cards.warm_up_for(self.module)
        found = self._graph_for(args, kwargs)
        if isinstance(found, str):
            return self.live.run(found, self.run_forward, (args, kwargs), {})
        invocation, (entry, sources), plan = found
        self.live.was_last = False
        if plan is None or entry.capture.abstract:
            return self.run_forward(args, kwargs)
        solution, outcome = plan.solution, entry.capture.outcome
        prepared = solution.prepared
        check_copied_inputs(prepared.eager, sources, entry.capture.copied_inputs)
        if prepared.table.cards:
            cards.ready_for_step(solution)
            solution = self._leaving_room(plan, threads.taken_bytes() - taken, _FOR_CUBLAS)
        elif entry not in known:
            solution = self._leaving_room(plan, entry.capture.held_bytes, _FOR_CAPTURE)
        cards.reserve_host(solution)
        solution_for = partial(self._solution_for, entry, invocation.geometry, prepared.step)
        replay = None
        if self.planner.mode != "graph":
            replay = Replay(self.module, invocation, self.live.too_late)
        execution = Execution(solution, sources, solution_for, replay)
        if room := plan.solution.room:
            tenancy.admit(execution, solution, room, sources)
        outputs = execution.start(entry.capture, invocation.switches)
        return outcome.deliver(outputs, sources, solution.sizes, (args, kwargs))

    def _leaving_room(self, plan: Plan, taken_bytes: int, cause: tuple[str, str]) -> Solution:
        """The plan for a step in which `taken_bytes` have gone, for good, to something else."""
        needed = plan.peak_bytes + taken_bytes
        if not taken_bytes or needed <= plan.budget_bytes:
            return plan.solution
        if self.planner.budget == Budget():  # "min" is the least that the step can do with
            plan.solution, plan.budget_bytes = replace(plan.solution, budget_bytes=needed), needed
            return plan.solution
        with progress.shown():
            tighter = self.planner.tighter(plan.solution, taken_bytes)
        if tighter is None:
            warnings.warn(
                f"checkmate_py: this step also takes {format_bytes(taken_bytes)} for {cause[0]},"
                f" and so may be over the budget. Later steps will not. To avoid it, {cause[1]}.",
                stacklevel=2,
            )
        return tighter or plan.solution

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan for this call without making it."""
        with torch.inference_mode(False):
            if self.planner.mode != "live":
                found = self._graph_for(args, kwargs)
                if not isinstance(found, str) and found[2] is not None:
                    cards.reserve_host(found[2].solution)
            else:
                with suppress(UnsupportedError):
                    invocation = Invocation.of(args, kwargs)
                    captured, sources = capture_call(
                        self.module, invocation, careful=True, wanted=self.planner.outputs
                    )
                    weights = weights_among(sources, invocation)
                    entry = _Entry(captured, captured.outcome.expected, weights)
                    self.live.foresee(*self._first_step(entry, invocation, sources))
            self.live.say_if_unfused()
            if self.live.reason and self.plan is None:
                self.live.try_out(args, kwargs)

    def _graph_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Invocation, _Match, Plan | None] | str:
        """The graph that serves this call, or else why it must run live."""
        if reason := self.live.reason_now():
            return reason
        try:
            invocation = Invocation.of(args, kwargs)
            return invocation, *self._prepare(invocation)
        except _GoneLive:
            return str(self.live.reason)
        except UnsupportedError as error:
            if not self.live.may_change or _is_abstract(self.module):
                raise
            return self.live.after_refusal(error)

    def _first_step(
        self, entry: _Entry, invocation: Invocation, sources: list[Tensor]
    ) -> tuple[Prepared, Any]:
        volatile = volatile_sources(sources, entry.capture.written)
        return self._step(entry, invocation.geometry, (entry.pattern, volatile, False))

    def has_captured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        with self._lock:
            return isinstance(self._find(Invocation.of(args, kwargs)), _Match)

    def _prepare(self, invocation: Invocation) -> tuple[_Match, Plan | None]:
        if _torch.under_transform():
            raise refusal(
                "torch.func and forward-mode differentiation cannot pass through a plan",
                "Call the original module there.",
            )
        with self._lock:
            if self._fuses != self.planner.fuse:  # `compile()` has been called
                self._fuses = self.planner.fuse
                for entry in self._entries:
                    entry.plans.clear()
            found = self._find(invocation)
            try:
                return self._planned(invocation, found)
            except BudgetError:
                is_free = (
                    found.earlier
                    if isinstance(found, _Miss)
                    else found.entry.capture.shapes.symbols
                )
                if not (is_free and self.planner.tilings):
                    raise
            # Some tiles, as behind `x[:, -100:]`, can be shown to be right only at a fixed size.
            return self._planned(invocation, _Miss("an input's shape", None))

    def _planned(self, invocation: Invocation, found: _Match | _Miss) -> tuple[_Match, Plan | None]:
        match = self._capture(invocation, found) if isinstance(found, _Miss) else found
        entry, sources = match
        if not entry.capture.receivers:
            return match, None
        volatile = volatile_sources(sources, entry.capture.written)
        self.graph_plan = self._plan_forward(entry, invocation.geometry, volatile)
        return match, self.graph_plan

    def _find(self, invocation: Invocation) -> _Match | _Miss:
        geometry, entries = invocation.geometry, self._entries
        changes, earlier = [], []
        for entry in sorted(entries, key=lambda entry: geometry not in entry.plans):
            sources = entry.capture.guard.sources(invocation)
            if isinstance(sources, str):
                changes.append(sources)
            elif geometry in entry.plans or entry.capture.shapes.match(geometry):
                entries.insert(0, entries.pop(entries.index(entry)))
                return _Match(entry, sources)
            else:
                earlier.append(entry.capture.shapes)
        if earlier:
            newest = max(earlier, key=lambda shapes: len(shapes.examples))
            return _Miss("an input's shape or strides", newest)
        return _Miss(next(iter(changes), ""), None)

    def _capture(self, invocation: Invocation, miss: _Miss) -> _Match:
        change, earlier = miss
        most = max(self._captures.values(), default=0)
        cards.check_may_plan()
        with progress.shown():
            is_first = self.plan is None
            careful = self.live.may_change and not _is_abstract(self.module)
            captured, sources = capture_call(
                self.module, invocation, earlier, is_first, careful, self.planner.outputs
            )
            entry = _Entry(captured, captured.outcome.expected, weights_among(sources, invocation))
            if captured.receivers:
                self._captures[captured.answers] += 1
                if careful and not captured.abstract:
                    self._check_staying(entry, invocation, sources, change)
                volatile = volatile_sources(sources, captured.written)
                plan = self._plan_forward(entry, invocation.geometry, volatile, counts=False)
                if captured.shapes.symbols:
                    self._compile_ahead(plan.solution)
        self._entries = [entry, *self._entries][:_MOST_CAPTURES]
        if change and (not captured.answers or self._captures[captured.answers] > most):
            self._count_replan(change)
        return _Match(entry, sources)

    def _check_staying(
        self, entry: _Entry, invocation: Invocation, sources: list[Tensor], change: str
    ) -> None:
        """Raise `_GoneLive` if this capture is not to be used."""
        step = partial(self._first_step, entry, invocation, sources)
        if doubt := entry.capture.finding:
            self.live.replace_graph(doubt, *step())
            raise _GoneLive
        cause = f"it kept being captured again, last since {change} changed"
        count = self._captures[entry.capture.answers]
        if count == _CAPTURES_BEFORE_LIVE and self.live.prefers_live(cause, *step()):
            raise _GoneLive

    def _compile_ahead(self, plan: Solution) -> None:
        """So that no later size waits for the code of a schedule that is already known."""
        prepared = plan.prepared
        known = [result.schedule for result in self.planner.in_hand.of(prepared)]
        for schedule in (tuple(range(len(prepared.step.calls))), *known):
            prepared.executable(schedule, plan.restrided, plan.roomy)

    def _plan_forward(
        self, entry: _Entry, geometry: Geometry, volatile: frozenset[int], counts: bool = True
    ) -> Plan:
        """Reruns that rewind the shared generator could give another thread numbers twice. They
        need `mode="graph"`, and that nothing else fits, or nothing else that is exact."""
        variant, rewinding = ((entry.pattern, volatile, each) for each in (entry.rewinds, True))
        if variant in entry.plans.get(geometry, ()):
            return entry.plans[geometry][variant]
        attempts = [(variant, True)]
        if not entry.rewinds and entry.could_rewind(variant):
            if self.planner.mode != "graph":
                return self._plan_without_rewinding(entry, geometry, variant, counts)
            exact = [(variant, False), (rewinding, False)] * self.planner.prefers_exact
            attempts = [*exact, (variant, True), (rewinding, True)]
        for place, (chosen, may_tile) in enumerate(attempts, start=1):
            try:
                plan = self._plan(entry, geometry, chosen, counts, may_tile)
                break
            except (BudgetError, InputError):  # the latter from a stored plan that rewinds
                if place == len(attempts):
                    raise
        if chosen == variant:
            return plan
        entry.rewinds = True
        warnings.warn(
            "checkmate_py: this budget needs fused attention to be rerun with its dropout, which"
            " rewinds the card's generator for a moment. Give any other thread that draws on that"
            " card a generator of its own, or it may get numbers twice.",
            stacklevel=2,
        )
        return plan

    def _plan_without_rewinding(
        self, entry: _Entry, geometry: Geometry, variant: _Variant, counts: bool
    ) -> Plan:
        advice = (
            'mode="graph" lets fused attention be rerun with its dropout, which needs less memory.'
            " No other thread may then draw from the card's generator."
        )
        try:
            return self._plan(entry, geometry, variant, counts)
        except BudgetError as error:
            found = error.smallest_found, error.proved_impossible
            raise BudgetError(f"{error} {advice}", *found) from None
        except InputError:  # it comes again unless the given plan is one that rewinds
            if self.planner.given_mode is None:
                raise
            self._plan(entry, geometry, (*variant[:2], True), counts)
        warnings.warn(f"checkmate_py replaces the given plan. {advice}", stacklevel=2)
        return self._plan_without_rewinding(entry, geometry, variant, counts)

    def _plan(
        self,
        entry: _Entry,
        geometry: Geometry,
        variant: _Variant,
        counts: bool = True,
        may_tile: bool = True,
    ) -> Plan:
        plans = entry.plans.get(geometry, {})
        if variant not in plans:
            cards.check_may_plan()
            searches = self.planner.searches
            with progress.shown():
                step = self._step(entry, geometry, variant)
                plans[variant] = Plan(self.planner.plan(*step, may_tile))
            _put(entry.plans, geometry, plans, _MOST_GEOMETRIES)
            if counts and self.planner.searches > searches:
                self._count_replan("an input's shape")
        return plans[variant]

    def _step(self, entry: _Entry, geometry: Geometry, variant: _Variant) -> tuple[Prepared, Any]:
        prepared, sizes = entry.prepared(variant), entry.capture.shapes.match(geometry)
        prepared.offload = self.planner.offload
        if sizes is None:
            self._entries = [each for each in self._entries if each is not entry]
            raise refusal(
                "the backward of an output that was not planned for does not hold at these sizes",
                "Call the module again, and it is captured anew.",
            )
        return prepared, sizes

    def _solution_for(
        self, entry: _Entry, geometry: Geometry, step: Step, pattern: Pattern
    ) -> Solution:
        """Called from backward, which is too late to refuse a budget: the results come first."""
        variant = pattern, step.volatile, step.rewinds
        with self._lock:
            try:
                plan = self._plan(entry, geometry, variant, counts=False)
            except BudgetError:
                has_tiles = bool(self.planner.tilings)
                plan = Plan(self.planner.lowest(*self._step(entry, geometry, variant), has_tiles))
                entry.plans.setdefault(geometry, {})[variant] = plan
                warnings.warn(
                    "checkmate_py: backward brought gradients for other outputs than planned, and"
                    f" that step needs {format_bytes(plan.peak_bytes)}, which is over the budget",
                    stacklevel=2,
                )
            else:
                _warn_of_second_forward(plan.solution)
            entry.pattern, self.graph_plan = pattern, plan
            return plan.solution

    def _count_replan(self, change: str) -> None:
        self._replans += 1
        if self._replans == _REPLANS_BEFORE_WARNING:
            warnings.warn(
                f"checkmate_py has planned this module again {self._replans} times, last because"
                f" {change} changed. Keep that fixed, or make a changing number a tensor.",
                stacklevel=2,
            )


def _warn_of_second_forward(plan: Solution) -> None:
    """It runs beside the outputs of the first, and the gradients that have come for them."""
    step, table = plan.prepared.step, plan.prepared.table
    beside = {*(ref.buffer for ref in step.outputs), *step.tangents.values()} & table.index.keys()
    history, sizes = History(plan), plan.prices.buffer_bytes
    peak = max(history.memory[: history.turn], default=0)
    peak += sum(sizes[table.index[each]] for each in beside)
    if peak > plan.budget_bytes:
        warnings.warn(
            "checkmate_py: backward brought gradients for other outputs than planned, so forward"
            f" runs again. This step may take {format_bytes(peak)}, which is over the budget."
            " Later steps with the same outputs will not.",
            stacklevel=2,
        )


def is_planned_call(args: tuple[Any, ...]) -> bool:
    """Under another limit, that one governs."""
    return torch.is_grad_enabled() and not (capturing() or _being_traced(args) or is_live())


def _is_abstract(module: nn.Module) -> bool:
    return any(each.is_meta or isinstance(each, _torch.FakeTensor) for each in module.parameters())


def _being_traced(args: tuple[Any, ...]) -> bool:
    """Exporters and tracers want the module's own forward."""
    return (
        _torch.tracing()
        or torch.compiler.is_exporting()
        or bool(args and isinstance(args[0], torch.fx.Proxy))
    )
