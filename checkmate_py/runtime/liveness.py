"""Whether a planned module runs its own forward, and the limit that it then runs under."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..budget import Budget
from ..capture.trace import EffectsError
from ..capture.trial import try_step
from ..errors import BudgetError, UnsupportedError
from ..ir.sizes import Sizes
from ..live.limit import Limit
from ..planning.forecast import Forecast
from ..planning.planner import Planner
from ..planning.prepared import Prepared
from ..planning.tile_planner import is_in_reach
from . import fusing
from .methods import accounted
from .plan import Plan, Shown

_ASKED = 'mode="live" was given'


class Liveness:
    """Attributes:
    reason: Why every call runs live, or None while calls use a graph.
    may_change: Whether `mode="auto"` is still free to go live.
    running: How many live forwards are under way.
    was_last: Whether the last call ran live.
    """

    def __init__(self, module: nn.Module, planner: Planner) -> None:
        self._module, self._planner, self.limit = module, planner, Limit(planner, module)
        is_auto, given = planner.mode == "auto", planner.given_mode
        self.may_change = is_auto and not isinstance(module, torch.fx.GraphModule)
        self.reason = _ASKED if planner.mode == "live" else None
        if is_auto and given == "live":
            self.reason = "the given plan is a live one"
        self.was_last, self._last_reason = self.reason is not None, self.reason
        self._wants_graph = self._was_given_graph = given == "graph"
        self._has_graph = self._has_warned = self._has_warned_of_fusion = False
        self._unfit: BudgetError | None = None  # what sent a live module back to its graph
        self._forecast: Plan | None = None
        self._shown, self.running = Shown(), 0

    @property
    def plan(self) -> Plan | None:
        return (
            self._shown.plan(self.limit.adviser.solution, self._stated(self._last_reason))
            or self._forecast
        )

    @property
    def is_careful(self) -> bool:
        """Whether capture must stop before a side effect, since the real forward would follow."""
        return self.may_change and not self._wants_graph

    def reason_now(self) -> str | None:
        """Why the call that is about to be made must run live, if it must."""
        if self._has_graph and self.limit.adviser.refusal:
            self._unfit = self.limit.adviser.refusal
            self.reason, self._has_graph, self._wants_graph = None, False, True
            self.limit.adviser.on_overflow = "raise"
        if self.reason or not self.may_change:
            return self.reason
        if _torch.under_transform():
            return "torch.func or forward-mode differentiation is at work"
        if _has_fsdp_hooks(self._module):
            self.turn_on("the module uses FSDP")
        return self.reason

    def take_after(self, other: "Liveness") -> None:
        """Begin with what `other` has learnt."""
        self.reason, self._wants_graph = other.reason, other._wants_graph
        self._has_warned, self.limit.adviser.guides = True, other.limit.adviser.guides

    def turn_on(self, reason: str) -> None:
        self.reason = self._last_reason = reason
        self.was_last = True

    def after_refusal(self, error: UnsupportedError) -> str:
        """Hooks on all modules, such as a FLOP counter's, may be gone by the next call."""
        if self._unfit is not None:  # the graph was the last hope
            unfit, self._unfit, self._wants_graph = self._unfit, None, False
            self.turn_on(str(self._last_reason))
            raise type(unfit)(str(unfit), unfit.smallest_found, unfit.proved_impossible) from error
        reason = error.cause or str(error).partition(". ")[0]
        if not _torch.global_module_hooks():
            self.turn_on(reason)
        if isinstance(error, EffectsError):
            self._has_graph, self.limit.adviser.on_overflow = True, "warn"
        return reason

    def applied(self, reason: str) -> AbstractContextManager[None]:
        self.was_last, self._last_reason = True, reason
        self.say_if_unfused()
        return self.limit.applied()

    def _stated(self, reason: str | None) -> str | None:
        return f"{reason}; live mode does not fuse" if reason and self._planner.fuse else reason

    def say_if_unfused(self) -> None:
        if self.reason and self._planner.fuse and not self._has_warned_of_fusion:
            self._has_warned_of_fusion = True
            fusing.warn_of_live(self.reason)

    def run(self, reason: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.running += 1
        try:
            with accounted(), self.applied(reason):
                return forward(*args, **kwargs)
        finally:
            self.running -= 1

    def too_late(self, graph_bytes: int) -> AbstractContextManager[None]:
        """For the second forward of a graph, which still holds up to `graph_bytes`."""
        self.turn_on("backward was called with create_graph=True")
        return self.limit.applied(beside_bytes=graph_bytes)

    def replaces_graph(self, doubt: str, prepared: Prepared, sizes: Sizes) -> bool:
        """Go live because of `doubt`, unless it is likely that only the graph meets the budget."""
        size = self._planner.budget.size
        may_fit = not self._wants_graph and (size is None or is_in_reach(prepared, sizes, size))
        if may_fit and self._foresee(Forecast(prepared), sizes, has_margin=True):
            self.turn_on(doubt)
            self._forecast = self._forecast and Plan(self._forecast.solution, self._stated(doubt))
            self._has_graph, self.limit.adviser.on_overflow = True, "warn"
        return self.reason is not None

    def foresee(self, prepared: Prepared, sizes: Sizes) -> None:
        """Say what a live step will come to before there has been one."""
        self._foresee(Forecast(prepared), sizes, has_margin=False)

    def try_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan from a real step on an example, if that can be undone. Else the first step says."""
        adviser = self.limit.adviser
        if self._planner.budget.auto or self._planner.given_mode or _has_fsdp_hooks(self._module):
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "checkmate_py: this (first )?step has taken")
            try_step(self._module, args, kwargs, self.limit.applied)
        if adviser.refusal and not self._has_graph:
            raise adviser.refusal
        adviser.expect_a_first_step()

    def _foresee(self, forecast: Forecast, sizes: Sizes, has_margin: bool) -> bool:
        planner = self._planner
        if planner.budget.auto or planner.given_mode:
            return True
        trial = copy.copy(planner)
        solver = "marks" if planner.options.solver == "marks" else "anneal"
        trial.options = replace(planner.options, solver=solver, costs="estimate", cache_dir=None)
        try:
            solution = trial.plan(forecast, sizes)
        except BudgetError as error:
            if error.proved_impossible and not has_margin:
                raise
            return False
        is_sure = not has_margin or planner.budget == Budget()
        margin = forecast.margin_bytes(sizes)
        is_tight = not is_sure and solution.peak_bytes + margin > solution.budget_bytes
        if is_tight and trial.tighter(solution, margin) is None:
            return False
        planner.budget, self._forecast = trial.budget, Plan(solution, self._stated(self.reason))
        return True

    def warn_of_graph(self, doubt: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            is_given = self._was_given_graph and self._unfit is None
            why = "the given plan is a graph's" if is_given else "only that fits the budget"
            warnings.warn(
                f"checkmate_py runs a captured graph in place of forward, since {why}. But {doubt},"
                " which it cannot watch, so results will be wrong if that changes. To run forward"
                ' itself, give mode="live" and a budget that it can meet.',
                stacklevel=2,
            )


def _has_fsdp_hooks(module: nn.Module) -> bool:
    hooks = vars(module)[_torch.FORWARD_PRE_HOOKS]
    return bool(hooks) and any(
        ".fsdp." in str(getattr(h, "__module__", "")) for h in hooks.values()
    )
