"""Say how a call of a planned module runs, and why.

In `GRAPH_IF_SURE` the first rule that holds decides. `GRAPH_ONLY` has no audit and no last capture,
and refuses where a rule says live. So does a module on `meta`, which is planned and then runs
plainly.

- Gradients are off, a tracer is at work, or another limit governs: plain, in every state.
- `torch.func` is at work: live, this once.
- The module has FSDP's hooks: it goes live.
- A capture's guards hold: a graph.
- A new capture or its pricing is refused: it goes live, or only this once for global hooks.
- The audit has a finding: it goes live, or raises if `_miss_if_live` finds that it cannot fit.
- It is the sixth capture, and `_miss_if_live` finds room to spare: it goes live.
- No plan fits, and wide results are a good part of the peak: it goes live.
- Otherwise a graph, or plain if nothing needs a gradient.

A backward that needs eager's autograd shows only once a call has begun, and calls `go_live` itself.

A new reason to go live belongs in `without_capture` if it can be seen at a glance, and else in
`_why_leave`. Set `could_be_a_graph` if `mode="graph"` would do, and give it a rule here and a case
in `tests/runtime/test_routing.py`.
"""

import contextlib
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _torch
from ..capture.sandbox import capturing
from ..capture.trace import EffectsError
from ..errors import UnsupportedError
from ..guards.guard import Invocation
from ..live.layers import is_layer
from ..live.watching import is_live
from ..planning.adopting import replaced
from ..planning.as_live import could_get_tiles, has_wide_results, miss_if_live
from ..planning.job import Job
from ..planning.plans import Planner
from ..planning.solution import Miss, or_miss
from ..state.placement import Placement
from ..tracing.refusal import refusal
from .graphs import Change, Graphs, Match
from .plan import Plan

_CAPTURES_BEFORE_LIVE = 6
_HOSTED = "its training state does not all fit on the device"


class Way(Enum):
    """How one call runs."""

    PLAIN = auto()  # the module's own forward, with no plan
    GRAPH = auto()  # a captured graph in place of forward
    LIVE = auto()  # the module's own forward, on the tape


class State(Enum):
    """Which ways a module may still take. It moves only down this list."""

    GRAPH_ONLY = auto()  # mode="graph": what cannot be captured is refused
    GRAPH_IF_SURE = auto()  # mode="auto"
    LIVE = auto()


class Route(NamedTuple):
    """The way that one call runs and the reason, with the graph and its plan if it has them."""

    way: Way
    reason: str
    graph: Match | None = None
    plan: Plan | None = None


class Router:
    """Holds a planned module's state.

    Attributes:
        reason: Why every call runs live, once they do.
        could_be_a_graph: Whether `mode="graph"` would have run what now runs live.
        placement: What may send training state to the host.
    """

    def __init__(self, module: nn.Module, planner: Planner) -> None:
        self._module, self._planner, request = module, planner, planner.request
        self.state = State.GRAPH_ONLY if request.mode == "graph" else State.GRAPH_IF_SURE
        self.reason: str | None = None
        self.could_be_a_graph = False
        self.placement: Placement | None = None
        if request.mode == "live":
            self.go_live('mode="live" was given')
        elif request.given is not None and request.given.mode == "live":
            self.go_live("the given plan is a live one")

    def route(self, args: tuple[Any, ...], kwargs: dict[str, Any], graphs: Graphs) -> Route:
        """Decide for one call. It may capture and plan, and raises if the budget cannot be met."""
        if route := self.without_capture(args):
            return route
        try:
            with graphs.lock:
                invocation = Invocation.of(args, kwargs)
                return self._by_capture(graphs, invocation, graphs.find(invocation))
        except UnsupportedError as error:
            if not self._may_go_live(graphs):
                raise
            reason = error.cause or str(error).partition(". ")[0]
            self.could_be_a_graph = isinstance(error, EffectsError)
        if _torch.global_module_hooks():  # such as a FLOP counter's, which may be gone next time
            return Route(Way.LIVE, reason)
        return self.go_live(reason)

    def without_capture(self, args: tuple[Any, ...]) -> Route | None:
        """The reasons that can be seen at a glance. None if the call may be a graph."""
        if reason := why_plain(args):
            return Route(Way.PLAIN, reason)
        if self.reason is not None:
            return Route(Way.LIVE, self.reason)
        if self.state is State.GRAPH_ONLY:
            return None
        if self._planner.request.hosted is not None:
            return self.go_live(_HOSTED)
        if _torch.under_transform():
            return Route(Way.LIVE, "torch.func or forward-mode differentiation is at work")
        if _torch.has_fsdp_hooks(self._module):
            return self.go_live("the module uses FSDP")
        return None

    def check_example(self, args: tuple[Any, ...], kwargs: dict[str, Any], graphs: Graphs) -> None:
        """Under `mode="live"` a capture, if one can be made, still tells bad inputs and a hopeless
        budget before any real step does."""
        with contextlib.suppress(UnsupportedError):
            graph = graphs.capture(Invocation.of(args, kwargs), Change(), audits=True)
            if (miss := self._miss_if_live(graphs, graph, surely=False)) and miss.is_proved:
                raise miss.error()

    def audit_from_now_on(self) -> None:
        """`mode="graph"` speaks for the module's own forward, and not for one that is assigned."""
        if self.state is State.GRAPH_ONLY:
            self.state = State.GRAPH_IF_SURE

    def go_live(self, reason: str) -> Route:
        """Every call runs live from now on."""
        assert self.state is not State.GRAPH_ONLY
        self._drop_graph_plan(reason)
        self.state, self.reason = State.LIVE, reason
        return Route(Way.LIVE, reason)

    def _by_capture(self, graphs: Graphs, invocation: Invocation, found: Match | Change) -> Route:
        if self.state is State.GRAPH_ONLY and _torch.under_transform():
            raise refusal(
                "torch.func and forward-mode differentiation cannot pass through a plan",
                "Call the original module there.",
            )
        graph = found
        if isinstance(graph, Change):
            graph = graphs.capture(invocation, graph, audits := self._may_go_live(graphs))
            if audits and (reason := self._why_leave(graphs, graph)):
                return self.go_live(reason)
        if isinstance(plan := graphs.plan(graph), Miss):
            if graph.capture.shapes.symbols and self._planner.request.known.tilings:
                # Some tiles, as behind `x[:, -100:]`, can be shown to be right only at one size.
                return self._by_capture(graphs, invocation, Change("an input's shape"))
            if self._may_go_live(graphs) and self._could_defer_results(graphs, graph, plan):
                return self.go_live("its results do not fit, and only a live step can put them off")
            if self.placement is not None and self.placement.make_room():
                return self.go_live(_HOSTED)
            raise plan.error()
        if plan is None:
            return Route(Way.PLAIN, "no output needs a gradient")
        if graph.capture.abstract:
            return Route(Way.PLAIN, "the module has no real tensors", graph, plan)
        return Route(Way.GRAPH, "a capture serves it", graph, plan)

    def _why_leave(self, graphs: Graphs, graph: Match) -> str | None:
        """The reasons not to use a new capture. Raises if the step cannot fit live either."""
        if not graph.capture.receivers or graph.capture.abstract:
            return None
        if finding := graph.capture.finding:
            self._drop_graph_plan(finding)
            self.could_be_a_graph = True
            if miss := self._miss_if_live(graphs, graph, surely=False):
                raise with_cause(miss, finding).error()
            return finding
        is_slow = graphs.times_captured(graph) == _CAPTURES_BEFORE_LIVE
        if is_slow and graph.change and not self._miss_if_live(graphs, graph, surely=True):
            self.could_be_a_graph = True
            return f"it kept being captured again, last since {graph.change.what} changed"
        return None

    def _could_defer_results(self, graphs: Graphs, graph: Match, miss: Miss) -> bool:
        """Whether a graph has missed the budget for its logits, which a live step need not make."""
        (prepared, sizes), request = graphs.step(graph.slot), self._planner.request
        if request.exact or request.given or miss.peak_bytes is None:
            return False
        if not has_wide_results(prepared, sizes, miss.peak_bytes):
            return False
        if self._miss_if_live(graphs, graph, surely=False):
            return False
        self._planner.request = self._planner.request.with_tiles()
        return True

    def _miss_if_live(self, graphs: Graphs, graph: Match, surely: bool) -> Miss | None:
        """The capture also says what a share comes to, so that holds in the first live step."""
        (prepared, sizes), planner = graphs.step(graph.slot), self._planner
        miss = or_miss(miss_if_live, prepared, sizes, planner.request, surely)
        if miss is not None and not (surely or planner.request.exact):
            layers = {name for name, each in graphs.module.named_modules() if is_layer(each)}
            budget = Job(prepared, sizes, planner.request).budget
            if budget != "min" and could_get_tiles(
                prepared, sizes, planner.request, budget, layers
            ):
                miss, planner.request = None, planner.request.with_tiles()
        if miss is None and planner.request.wanted.share is not None:
            planner.request = planner.request.with_baseline(max(prepared.baseline_memory(sizes)))
        return miss

    def _may_go_live(self, graphs: Graphs) -> bool:
        """If so, capture must stop before a side effect, since the real forward would follow."""
        weights = graphs.module.parameters()
        is_abstract = any(each.is_meta or isinstance(each, _torch.FakeTensor) for each in weights)
        return self.state is not State.GRAPH_ONLY and not is_abstract

    def _drop_graph_plan(self, reason: str) -> None:
        planner, given = self._planner, self._planner.request.given
        if given is not None and given.mode == "graph":
            planner.request = planner.request.without_given()
            why = (
                f"it is a graph's. The step is planned again, live, because {reason}. To use the"
                ' given plan, add mode="graph".'
            )
            planner.warner.warn(replaced("the given plan", why))


def with_cause(miss: Miss, reason: str) -> Miss:
    """A whole graph reaches lower, so a refusal says what kept the step live."""
    return miss.advising(
        f"The step runs live, because {reason}. If that is the same in every step,"
        ' give mode="graph", which can meet a lower budget.'
    )


def why_plain(args: tuple[Any, ...]) -> str | None:
    """Why a call is no training step of this module's, if it is not."""
    if not torch.is_grad_enabled():
        return "gradients are off"
    if capturing() or is_traced(args):
        return "it is being traced"
    return "another limit governs it" if is_live() else None


def is_traced(args: tuple[Any, ...]) -> bool:
    """Exporters and tracers want the module's own forward."""
    return (
        _torch.tracing()
        or torch.compiler.is_exporting()
        or bool(args and isinstance(args[0], torch.fx.Proxy))
    )
