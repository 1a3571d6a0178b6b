"""Run each call of a planned module the way that its router says."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..budget import format_bytes
from ..capture.trial import try_step
from ..costs import threads
from ..errors import BudgetError, BudgetWarning
from ..guards.overlap import check_copied_inputs
from ..live.limit import Limit
from ..notices import Notice
from ..planning import progress
from ..planning.plans import Planner
from ..planning.request import Request
from ..planning.search import tighter
from ..planning.solution import Miss, Solution
from ..tracing.cleanup import call_inside
from ..tracing.results import only
from ..tracing.tree import flatten
from . import cards, free_memory
from .chain import Execution, Pattern
from .claim import Claim
from .graphs import Graphs, Match, Slot
from .methods import accounted
from .pending import Pending
from .plan import Plan, Shown
from .replay import Replay
from .routing import Router, State, Way, is_traced, why_plain, with_cause

_FOR_CUBLAS = (
    "cuBLAS's workspace, on a new stream or thread",
    "call solve on that stream and thread, with the module on its card",
)
_FOR_CAPTURE = (
    "the constants of a new capture",
    "give example_inputs, or raise the budget that much",
)

_log = logging.getLogger("checkmate_py")


class Runner:
    """All that stands behind one planned module.

    Attributes:
        graphs: Those of the module's own forward. A forward that is assigned later has others.
        limit: What its live steps run under.
        graph_plan: The plan of the last call that was a graph.
    """

    def __init__(self, module: nn.Module, request: Request) -> None:
        self.module, self.planner = module, Planner(request)
        self.router = Router(module, self.planner)
        self.graphs = Graphs(module, self.planner, request.outputs)
        self.limit, self._shown = Limit(self.planner, module), Shown()
        self.graph_plan: Plan | None = None
        self._last_reason: str | None = None  # why the last call ran live, if it did
        self._thread = threading.local()  # each has steps of its own

    @property
    def plan(self) -> Plan | None:
        if (reason := self.router.reason or self._last_reason) is None:
            return self.graph_plan
        return self._shown.plan(self.limit.adviser, reason)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], graphs: Graphs) -> Any:
        taken_bytes = threads.taken_bytes()
        if not why_plain(args):
            self._look_at_state()
        with accounted():
            way, reason, graph, plan = self.router.route(args, kwargs, graphs)
            if way is Way.LIVE:
                if self.plan is None:  # the module may have been moved to a GPU since `solve`
                    cards.warm_up_for(self.module)
                return self.run_live(reason, self.forward, (graphs, args, kwargs), {})
            if graph is not None and plan is not None:
                self.graph_plan, self._last_reason = plan, None
                if way is Way.GRAPH:
                    return self._run_graph(graphs, graph, plan, taken_bytes, (args, kwargs))
        return self.forward(graphs, args, kwargs)

    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], are_made_up: bool = False
    ) -> None:
        """Plan for this call without making it. Inputs that `are_made_up` have no values yet."""
        with torch.inference_mode(False), torch.enable_grad():
            self._look_at_state()
            if self.planner.request.mode == "live":
                self.router.check_example(args, kwargs, self.graphs)
            way, reason, _, plan = self.router.route(args, kwargs, self.graphs)
            if plan is not None:
                self.graph_plan = plan
                cards.reserve_host(plan.solution)
            elif way is Way.LIVE and self.router.state is State.LIVE:
                if are_made_up:
                    for each in flatten((args, kwargs))[0]:
                        each.detach().zero_()
                try:
                    self._try_step(reason, args, kwargs)
                except (RuntimeError, ValueError, LookupError) as error:
                    if not are_made_up:
                        raise
                    _log.info("the first call makes the plan, since zeros fail: %s", error)

    def _look_at_state(self) -> None:
        self.planner.read_optimizer()
        if self.router.placement is not None:
            self.router.placement.prepare()

    def run_live(self, reason: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._last_reason = reason
        with accounted(), self._naming(reason):
            return call_inside(self.limit.applied(), forward, *args, **kwargs)

    def forward(self, graphs: Graphs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With no plan."""
        result = graphs.module.forward(*args, **kwargs)
        if graphs is not self.graphs or not torch.is_grad_enabled() or is_traced(args):
            return result
        return only(result, self.planner.request.outputs)

    def _run_graph(
        self, graphs: Graphs, graph: Match, plan: Plan, taken_bytes: int, call: Any
    ) -> Any:
        solution, captured, sources = plan.solution, graph.capture, graph.sources
        check_copied_inputs(solution.prepared.eager, sources, captured.copied_inputs)
        if solution.prepared.table.cards:
            cards.ready_for_step(solution)
            taken_bytes, cause = threads.taken_bytes() - taken_bytes, _FOR_CUBLAS
        else:
            taken_bytes, cause = 0 if graph.change is None else captured.held_bytes, _FOR_CAPTURE
        if taken_bytes:
            solution = self._leaving_room(graphs, graph, solution, taken_bytes, cause)
        claim = Claim(solution, sources, self.module.training, partial(graphs.ladder, graph.slot))
        pending = self._pending(claim)
        pending.admit(claim, max(plan.budget_bytes - taken_bytes, solution.peak_bytes))
        if claim.solution is not solution and solution.prepared.table.cards:
            cards.ready_for_step(claim.solution)
        cards.reserve_host(claim.solution)
        replay = None
        if self.router.state is not State.GRAPH_ONLY:
            replay = Replay(graphs.module, graph.invocation, self._second_forward)
        in_backward = partial(self._plan_in_backward, graphs, graph.slot)
        execution = Execution(claim, pending, sources, in_backward, replay)
        if plan.solution.room:
            free_memory.admit(
                execution, claim.solution, plan.solution, sources, self.planner.warner
            )
        outputs = execution.start(captured, graph.invocation.switches)
        return captured.outcome.deliver(outputs, sources, solution.sizes, call)

    def _pending(self, claim: Claim) -> Pending:
        """A forward under saved-tensor hooks has the budget to itself. They say where its tensors
        go, and may run it again and count on the same plan, as a checkpoint does."""
        if claim.is_packed:
            return Pending(self.planner.request.budget)
        if not hasattr(self._thread, "pending"):
            self._thread.pending = Pending(self.planner.request.budget)
        return self._thread.pending

    def _leaving_room(
        self, graphs: Graphs, graph: Match, plan: Solution, taken_bytes: int, cause: tuple[str, str]
    ) -> Solution:
        """The plan for a step in which `taken_bytes` have gone, for good, to something else."""
        needed, request = plan.peak_bytes + taken_bytes, self.planner.request
        if needed <= plan.budget_bytes:
            return plan
        if request.budget.is_min:  # that is the least that the step can do with
            self.graph_plan = graphs.put(graph.slot, replace(plan, budget_bytes=needed))
            return self.graph_plan.solution
        with progress.shown(), self.planner.warner.in_charge():
            if isinstance(found := tighter(plan, taken_bytes, request.effort), Solution):
                return found
        message = (
            f"checkmate_py: this step also takes {format_bytes(taken_bytes)} for {cause[0]}, and so"
            f" may be over the budget. Later steps will not. To avoid it, {cause[1]}."
        )
        self.planner.warner.warn(Notice(BudgetWarning, cause[0], message, needed))
        return plan

    def _plan_in_backward(
        self, graphs: Graphs, slot: Slot, pattern: Pattern, must_fit: bool
    ) -> Solution:
        self.graph_plan = plan = graphs.plan_in_backward(slot, pattern, must_fit)
        return plan.solution

    def _second_forward(self, reason: str, held_bytes: int) -> Any:
        """A graph's backward needs eager's autograd, and still holds up to `held_bytes`."""
        self.router.go_live(reason)
        return self.limit.applied(beside_bytes=held_bytes)

    def _try_step(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan from a real step on an example, if that can be undone. Else the first step says."""
        request, adviser = self.planner.request, self.limit.adviser
        if request.budget.auto or request.given or _torch.has_fsdp_hooks(self.module):
            return
        if request.known.needs_tiles or request.fuse:  # a trial audits code, and so runs no graph
            return
        with self._naming(reason), adviser.on_trial():
            try_step(self.module, args, kwargs, self.limit.applied, request.outputs)

    @contextlib.contextmanager
    def _naming(self, reason: str) -> Iterator[None]:
        try:
            yield
        except BudgetError as error:
            miss = Miss(str(error), error.smallest_found, error.proved_impossible)
            if self.router.placement is not None and self.router.placement.make_room():
                miss = miss.advising("Frozen weights wait on the host from now on, so try again.")
            elif self.router.could_be_a_graph:
                miss = with_cause(miss, reason)
            else:
                raise
            raise miss.error().with_traceback(error.__traceback__) from None
