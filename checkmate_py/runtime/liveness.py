"""Whether a planned module runs its own forward, and the limit that it then runs under."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from .. import _torch
from ..budget import Budget, format_bytes
from ..capture.trace import EffectsError
from ..capture.trial import try_step
from ..errors import BudgetError, UnsupportedError
from ..ir.sizes import Sizes
from ..live.limit import Limit
from ..planning.forecast import Forecast
from ..planning.planner import Planner
from ..planning.prepared import Prepared
from ..planning.tile_planner import is_in_reach
from ..tracing.cleanup import call_inside
from . import fusing
from .methods import accounted
from .plan import Plan, Shown

_ASKED = 'mode="live" was given'


class Liveness:
    """Attributes:
    reason: Why every call runs live, or None while calls use a graph.
    may_change: Whether `mode="auto"` is free to go live. Capture must then stop before a side
        effect, since the real forward would follow.
    running: How many live forwards are under way.
    was_last: Whether the last call ran live.
    """

    def __init__(self, module: nn.Module, planner: Planner) -> None:
        self._module, self._planner, self.limit = module, planner, Limit(planner, module)
        is_auto, given = planner.mode == "auto", planner.given_mode
        self.may_change = is_auto
        self.reason = _ASKED if planner.mode == "live" else None
        if is_auto and given == "live":
            self.reason = "the given plan is a live one"
        self.was_last, self._last_reason = self.reason is not None, self.reason
        self._could_be_a_graph = self._has_warned_of_fusion = False
        self._forecast: Plan | None = None
        self._shown, self.running = Shown(), 0

    @property
    def plan(self) -> Plan | None:
        return (
            self._shown.plan(self.limit.adviser.solution, self._stated(self._last_reason))
            or self._forecast
        )

    def reason_now(self) -> str | None:
        """Why the call that is about to be made must run live, if it must."""
        if self.reason or not self.may_change:
            return self.reason
        if _torch.under_transform():
            return "torch.func or forward-mode differentiation is at work"
        if _torch.has_fsdp_hooks(self._module):
            self.turn_on("the module uses FSDP")
        return self.reason

    def take_after(self, other: "Liveness") -> None:
        """Begin with what `other` has learnt."""
        self.reason, self.limit.adviser.guides = other.reason, other.limit.adviser.guides

    def turn_on(self, reason: str) -> None:
        self._drop_graph_plan(reason)
        self.reason = self._last_reason = reason
        self.was_last = True

    def _drop_graph_plan(self, reason: str) -> None:
        if self._planner.given_mode == "graph":
            self._planner.drop_given()
            warnings.warn(
                "checkmate_py replaces the given plan, which is a graph's. The step is planned"
                f' again, live, because {reason}. To use the given plan, add mode="graph".',
                stacklevel=2,
            )

    def after_refusal(self, error: UnsupportedError) -> str:
        """Hooks on all modules, such as a FLOP counter's, may be gone by the next call."""
        reason = error.cause or str(error).partition(". ")[0]
        if not _torch.global_module_hooks():
            self.turn_on(reason)
        self._could_be_a_graph = isinstance(error, EffectsError)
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
            with accounted(), self._naming(reason):
                return call_inside(self.applied(reason), forward, *args, **kwargs)
        finally:
            self.running -= 1

    @contextmanager
    def _naming(self, reason: str | None) -> Iterator[None]:
        """A graph's rewrites and tiles reach lower, so a refusal says what kept the step live."""
        try:
            yield
        except BudgetError as error:
            if not self._could_be_a_graph:
                raise
            raise BudgetError(
                f"{error} The step runs live, with no tiles, because {reason}. If that is the same"
                ' in every step, give mode="graph", which can meet a lower budget.',
                error.smallest_found,
                error.proved_impossible,
            ).with_traceback(error.__traceback__) from None

    def too_late(self, reason: str, graph_bytes: int) -> AbstractContextManager[None]:
        """For the second forward of a graph, which still holds up to `graph_bytes`."""
        self.turn_on(reason)
        return self.limit.applied(beside_bytes=graph_bytes)

    def replace_graph(self, doubt: str, prepared: Prepared, sizes: Sizes) -> None:
        """Go live because of `doubt`, or raise if the capture shows that a live step cannot fit."""
        self._drop_graph_plan(doubt)
        self._could_be_a_graph = True
        with self._naming(doubt):
            self._foresee(Forecast(prepared), sizes, doubt)
        self.turn_on(doubt)

    def prefers_live(self, cause: str, prepared: Prepared, sizes: Sizes) -> bool:
        """Leave a graph that is right but slow to come by, if a live step is sure to fit."""
        forecast = Forecast(prepared)
        try:
            self._foresee(forecast, sizes, cause, forecast.margin_bytes)
        except BudgetError:
            return False
        self.turn_on(cause)
        return True

    def foresee(self, prepared: Prepared, sizes: Sizes) -> None:
        """Say what a live step will come to before there has been one."""
        try:
            self._foresee(Forecast(prepared), sizes, self.reason)
        except BudgetError as error:
            if error.proved_impossible:
                raise

    def try_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan from a real step on an example, if that can be undone. Else the first step says."""
        adviser = self.limit.adviser
        if (
            self._planner.budget.auto
            or self._planner.given_mode
            or _torch.has_fsdp_hooks(self._module)
        ):
            return
        with warnings.catch_warnings(), self._naming(self.reason):
            warnings.filterwarnings("ignore", "checkmate_py: this (first )?step has taken")
            try_step(self._module, args, kwargs, self.limit.applied)
            if adviser.refusal:
                raise adviser.refusal
        adviser.expect_a_first_step()

    def _foresee(
        self,
        forecast: Forecast,
        sizes: Sizes,
        reason: str | None,
        spare: Callable[[Sizes], int] | None = None,
    ) -> None:
        """Raises `BudgetError` if no plan is found that leaves `spare` bytes of the budget."""
        planner, size = self._planner, self._planner.budget.size
        if planner.budget.auto or planner.given_mode:
            return
        if size is not None and not is_in_reach(forecast, sizes, size):
            floor = forecast.floor_bytes(sizes)
            raise BudgetError(
                f"the budget of {format_bytes(size)} is proved impossible for a live step, which"
                f" needs at least {format_bytes(floor)} ({floor} bytes).",
                floor,
                proved_impossible=True,
            )
        trial = copy.copy(planner)
        solver = "marks" if planner.options.solver == "marks" else "anneal"
        trial.options = replace(planner.options, solver=solver, costs="estimate", cache_dir=None)
        solution = trial.plan(forecast, sizes)
        if spare is not None and planner.budget != Budget():
            needed = solution.peak_bytes + spare(sizes)
            if needed > solution.budget_bytes and trial.tighter(solution, spare(sizes)) is None:
                raise BudgetError("a live step may not fit.", needed)
        planner.budget, self._forecast = trial.budget, Plan(solution, self._stated(reason))
