"""Choose a plan for a prepared step: a given one, one in hand, one on disk, or a new one."""

import hashlib
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from ..budget import Budget, format_bytes
from ..costs.optimizer import Needs
from ..errors import BudgetError, InputError
from ..ir.sizes import Sizes
from ..solvers.bounds import least_peak
from . import automatic, planfile
from .planfile import StoredPlan
from .prepared import Prepared
from .room import Room
from .schedules import Schedules
from .searching import SOLVERS, Options, Priced, search
from .solution import Solution

__all__ = ["SOLVERS", "Options", "Planner"]  # pickles name the last two here


class Planner:
    """Plans for one module. It holds plain data only, so it is copied and pickled with the module.

    `searches` counts the plans that took a solver. `optimizer` is what an "auto" budget leaves room
    for, if that is not Adam.
    """

    mode = "auto"
    optimizer: Needs | None = None
    _room: tuple[str, Room, int] | None = None  # a device, its room, the budget so far

    def __init__(self, budget: Budget, options: Options, given: StoredPlan | None = None) -> None:
        self.budget, self.options, self.searches = budget, options, 0
        self.always_recompute = False  # use a schedule in hand even where the plain one fits
        self._given = given
        self.in_hand = Schedules()

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds other memory free."""
        return vars(self) | {"_room": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = state.pop("_in_hand", ())  # as release 7d8214f pickled it
        vars(self).update(state, in_hand=Schedules(state.get("in_hand", earlier)))

    @property
    def given_mode(self) -> str | None:
        """That of the plan that was given, until it has been used."""
        return None if self._given is None else self._given.mode

    def settle_share(self) -> None:
        """A given plan says what a share comes to."""
        if self._given is not None and self.budget.share is not None:
            self.budget = Budget(size=int(self.budget.resolve(self._given.baseline_peak_bytes)))

    def plan(self, prepared: Prepared, sizes: Sizes) -> Solution:
        if self.budget.auto:
            plan = self._automatic(prepared, sizes)
        else:
            plan = self._within(self.budget, prepared, sizes)
        self._given = None
        if self.budget.share is not None:
            self.budget = Budget(size=plan.budget_bytes)
        return plan

    def lowest(self, prepared: Prepared, sizes: Sizes) -> Solution:
        return search(Priced.of(prepared, sizes, self.options.costs), "min", self.options)

    def tighter(self, plan: Solution, spare_bytes: int) -> Solution | None:
        """A plan for the same step that leaves `spare_bytes` of its budget unused, if one can."""
        priced = Priced.of(plan.prepared, plan.sizes, plan.costs, plan.prices)
        if (budget := plan.budget_bytes - spare_bytes) < least_peak(priced.problem):
            return None
        try:
            return search(priced, budget, self.options, plan.result if plan.overhead else None)
        except BudgetError:
            return None

    def _automatic(self, prepared: Prepared, sizes: Sizes) -> Solution:
        """Free memory is read before the optimizer's state has come to take its part, and again
        only on another device or when more weights are trained."""
        step, device, needs = prepared.step, str(prepared.table.device), self.optimizer
        known = self._room if self._room and self._room[0] == device else None
        trained = sum(sizes(step.sources[each].layout.nbytes) for each in step.trained)
        if known and trained > known[1].gradient_bytes:
            known = needs = None  # both were read while these weights were frozen
        is_first = known is None
        if known:
            _, room, budget = known
        else:
            if prepared.table.cards:  # CUDA loads each kernel's code into the card at its first run
                prepared.table.price(sizes, "estimate")
            room = Room.of(prepared, sizes, needs, self.budget.card)
            budget = room.first_budget
        is_open = is_first and self._given is None

        def plan_within(limit: int | Literal["min"]) -> Solution:
            if limit == "min" and self._given is None:
                return self.lowest(prepared, sizes)
            wanted = Budget(None if limit == "min" else limit)
            return self._within(wanted, prepared, sizes, reuses=not is_open)

        plan, doubt = automatic.fit_or_lowest(room, budget, plan_within, tries_higher=is_open)
        if is_first and prepared.table.cards:
            torch.cuda.empty_cache()  # the rehearsal began with none of what measuring has cached
        if doubt:
            warnings.warn(f"checkmate_py: {doubt}.", stacklevel=2)
        self._room = device, room, plan.budget_bytes
        return replace(plan, room=room)

    def _within(
        self, budget: Budget, prepared: Prepared, sizes: Sizes, reuses: bool = True
    ) -> Solution:
        """Unless it `reuses` them, schedules in hand are only where a search starts."""
        make = partial(self._make, budget, prepared, sizes, reuses)
        if self._given is not None:
            plan = self._adopt_given(self._given, budget, prepared, sizes) or make()
        elif self.options.cache_dir is not None and not sizes.symbols:
            plan = self._through_cache(budget, prepared, sizes, make)
        else:
            plan = make()
        self.in_hand.add(plan)
        return plan

    def _make(self, wanted: Budget, prepared: Prepared, sizes: Sizes, reuses: bool) -> Solution:
        priced = Priced.of(prepared, sizes, self.options.costs)
        shared = wanted.share is not None
        budget = wanted.resolve(max(prepared.baseline_memory(sizes)) if shared else 0)
        if self.options.solver == "marks":
            return search(priced, budget, self.options, asked=wanted)
        known = sorted(self.in_hand.of(prepared), key=lambda result: len(result.schedule))
        if not (known and (budget == "min" or self.always_recompute)):
            plain = priced.run(priced.problem.plain_schedule, "none")
            if budget != "min" and plain.peak <= budget:
                return priced.solution(plain, budget)
        for old in known if reuses else ():
            new = priced.run(old.schedule, old.solver)
            if budget == "min" or new.peak <= budget:
                unchanged = (new.peak, new.cost) == (old.peak, old.cost)
                return priced.solution(old if unchanged else new, budget)
        self.searches += 1
        start = known[-1] if known else None
        solve = partial(search, priced, budget, self.options, start, wanted)
        # At free sizes most plans cost nothing to make, so only the searched ones are cached.
        cached = self.options.cache_dir is not None and sizes.symbols
        return self._through_cache(wanted, prepared, sizes, solve) if cached else solve()

    def _adopt_given(
        self, stored: StoredPlan, wanted: Budget, prepared: Prepared, sizes: Sizes
    ) -> Solution | None:
        """None for a plan of format version 1 that a mended rewrite or price may have outdated.

        So it is for a live plan that does not suit the step, which has run by the time we know.
        """
        if stored.fingerprint.startswith(planfile.FORECAST):
            return None
        try:
            return _adopt(stored, wanted, prepared, sizes)
        except (InputError, BudgetError) as error:
            if prepared.mode == "live":
                warnings.warn(f"checkmate_py replaces the given plan: {error}", stacklevel=2)
                return None
            budget = wanted.resolve(stored.baseline_peak_bytes)
            if stored.kernels or (budget != "min" and stored.result.peak > budget):
                raise
            warnings.warn(
                f"checkmate_py replaces a plan from an earlier release: {error}",
                stacklevel=2,
            )
            return None

    def _through_cache(
        self, wanted: Budget, prepared: Prepared, sizes: Sizes, make: Callable[[], Solution]
    ) -> Solution:
        """Ranks that share the folder need no lock: each writes a whole, valid plan."""
        folder = self.options.cache_dir
        assert folder is not None
        options = replace(self.options, cache_dir=None, time_limit=float(self.options.time_limit))
        step = prepared.fingerprint(sizes), prepared.table.kernels_hash(sizes)
        key = *step, prepared.environment, wanted, options
        path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
        if os.path.exists(path):  # unlike Path.exists, it does not raise on an unreadable folder
            try:
                return _adopt(planfile.read(path), wanted, prepared, sizes)
            except (InputError, BudgetError) as error:
                warnings.warn(f"checkmate_py replaces a cached plan: {error}", stacklevel=2)
        plan = make()
        try:
            planfile.write(plan.stored(), path)
        except InputError as error:
            warnings.warn(f"checkmate_py could not cache its plan: {error}", stacklevel=2)
        return plan


def _adopt(stored: StoredPlan, wanted: Budget, prepared: Prepared, sizes: Sizes) -> Solution:
    """Simulate a stored plan again, with workspace measured anew unless it is sure to hold."""
    if stored.fingerprint != prepared.fingerprint(sizes):
        raise InputError(
            f"{stored.origin} is for another graph: the operators, shapes, dtypes or device"
            " differ. Use it with the model, mode and inputs that it was made for"
        )
    table, prices = prepared.table, stored.prices
    same_kernels = stored.kernels == table.kernels_hash(sizes)
    if not same_kernels or stored.environment != prepared.environment or table.chooses_by_trial():
        prices = replace(table.price(sizes, "estimate"), cost_ns=prices.cost_ns)
    try:
        priced = Priced.of(prepared, sizes, stored.costs, prices)
        result = priced.run(stored.result.schedule, stored.result.solver)
    except ValueError as error:
        raise InputError(f"{stored.origin} is damaged: {error}") from None
    is_another_steps = stored.kernels and not same_kernels
    baseline = (
        max(prepared.baseline_memory(sizes)) if is_another_steps else stored.baseline_peak_bytes
    )
    budget = wanted.resolve(baseline)
    if budget != "min" and result.peak > budget:
        raise BudgetError(
            f"the budget of {format_bytes(budget)} is not met by {stored.origin}, whose peak here"
            f" is {format_bytes(result.peak)} ({result.peak} bytes). Raise it, or plan again",
            result.peak,
        )
    if prices == stored.prices and (budget == "min" or budget <= stored.budget_bytes):
        result = replace(result, lower_bound=min(stored.result.lower_bound, result.cost))
    plan = priced.solution(result, budget)
    return replace(plan, known_baseline=baseline) if prices is stored.prices else plan
