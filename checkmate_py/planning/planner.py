"""Choose a plan for a prepared step: a given one, one in hand, one on disk, or a new one."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal

import torch

from ..budget import Budget
from ..capture.known import Branch
from ..costs.optimizer import Needs
from ..errors import BudgetError, InputError
from ..ir.sizes import Sizes
from ..offload.setting import Offload
from ..passes.tiles import Tiling
from ..solvers.bounds import least_peak
from ..stored import planfile
from ..stored.planfile import StoredPlan
from . import automatic, hopeless, resizing, tile_planner
from .adopting import OtherStepError, adopt
from .fused import fused
from .prepared import Prepared
from .room import Room
from .schedules import Schedules
from .searching import SOLVERS, Options, Priced, search
from .solution import Solution
from .tiled import suited

__all__ = ["SOLVERS", "Options", "Planner"]  # pickles name the last two here

_MOST_TILINGS = 4


class Planner:
    """Plans for one module. It holds plain data only, so it is copied and pickled with the module.

    `searches` counts the plans that took a solver. `optimizer` is what an "auto" budget leaves room
    for, if that is not Adam. `exact`, `fuse` and `outputs` are those of `solve`. `tilings` are
    those that plans have had, the newest first, each with the structure of the step that it is for.
    """

    mode = "auto"
    optimizer: Needs | None = None
    exact: bool | None = None
    fuse = False
    offload: Offload | None = None
    outputs: tuple[str | int, ...] | None = None
    tilings: tuple[tuple[str, Tiling], ...] = ()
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

    @property
    def given_tiles(self) -> bool:
        return self._given is not None and self._given.tiling is not None

    @property
    def given_fusion(self) -> bool:
        return self._given is not None and self._given.fused is not None

    def settle_share(self) -> None:
        """A given plan says what a share comes to."""
        if self._given is not None and self.budget.share is not None:
            self.budget = Budget(size=int(self.budget.resolve(self._given.baseline_peak_bytes)))

    def drop_given(self) -> None:
        """Go on without the given plan, at the budget that it stood for."""
        self.settle_share()
        self._given = None

    def plan(self, prepared: Prepared, sizes: Sizes, may_tile: bool = True) -> Solution:
        """Unless it `may_tile`, a step that is far over the budget is refused with no search."""
        tiles = not (self.exact or prepared.mode == "live" or self.options.solver == "marks")
        if tiles and not may_tile and not self.budget.auto and self.budget.size:
            tile_planner.check_reach(prepared, sizes, self.budget.size)
        tiles &= may_tile
        if self.budget.auto:
            plan = self._automatic(prepared, sizes, tiles)
        else:
            tiles = tiles and (self.exact is False or self.budget != Budget())
            plan = self._within(self.budget, prepared, sizes, tiles)
        if self._fuses(plan.prepared):
            is_given = self._given is not None
            why = "the given plan is not fused" if is_given else "no quicker fused step was found"
            warnings.warn(f"checkmate_py runs this step unfused, since {why}.", stacklevel=2)
        self._given = None
        if self.budget.share is not None:
            self.budget = Budget(size=plan.budget_bytes)
        return plan

    @property
    def prefers_exact(self) -> bool:
        """Whether tiles are a last resort, to which it has not yet come."""
        return self.exact is None and not self.tilings

    def lowest(self, prepared: Prepared, sizes: Sizes, tiles: bool = False) -> Solution:
        def exact() -> Solution:
            return search(self._priced(prepared, sizes), "min", self.options)

        if not tiles:
            return exact()
        plan = tile_planner.choose(prepared, sizes, "min", self.options, None, False, exact)
        return self._with_groups(prepared, plan, "min")

    def _fuses(self, prepared: Prepared) -> bool:
        return self.fuse and prepared.mode == "graph" and prepared.fusion is None

    def _as_run(self, prepared: Prepared, sizes: Sizes) -> Prepared:
        return fused(prepared, sizes, self.options.costs) if self._fuses(prepared) else prepared

    def _priced(self, prepared: Prepared, sizes: Sizes) -> Priced:
        return Priced.of(self._as_run(prepared, sizes), sizes, self.options.costs)

    def _with_groups(
        self, whole: Prepared, plan: Solution, budget: int | Literal["min"]
    ) -> Solution:
        """Tiles are chosen unfused, since each trial would have to be compiled. They fill the
        budget, so where the groups go over it, smaller tiles are tried, and then the lowest."""
        if not self._fuses(plan.prepared):
            return plan
        sizes, options = plan.sizes, self.options
        try:
            return search(self._priced(plan.prepared, sizes), budget, options)
        except BudgetError as error:
            if budget == "min":
                return plan
            less = plan.peak_bytes * budget // max(error.smallest_found, budget)
        aims: tuple[int, Literal["min"]] = less, "min"
        for tiled in filter(None, (tile_planner.step_for(whole, sizes, a, options) for a in aims)):
            with contextlib.suppress(BudgetError):
                found = search(self._priced(tiled, sizes), budget, options)
                return min(found, plan, key=lambda each: each.result.cost)
        return plan

    def tighter(self, plan: Solution, spare_bytes: int) -> Solution | None:
        """A plan for the same step that leaves `spare_bytes` of its budget unused, if one can."""
        priced = Priced.of(plan.prepared, plan.sizes, plan.costs, plan.prices)
        if (budget := plan.budget_bytes - spare_bytes) < least_peak(priced.problem):
            return None
        try:
            return search(priced, budget, self.options, plan.result if plan.saves_memory else None)
        except BudgetError:
            return None

    def _automatic(self, prepared: Prepared, sizes: Sizes, tiles: bool) -> Solution:
        """Free memory is read before the optimizer's state has come to take its part, and again
        only on another device or when more weights are trained."""
        step, device, needs = prepared.step, str(prepared.table.device), self.optimizer
        known = self._room if self._room and self._room[0] == device else None
        trained = sum(sizes(step.sources[each].layout.nbytes) for each in step.trained)
        if known and trained > known[1].gradient_bytes:
            known = needs = None  # both were read while these weights were frozen
        is_first = known is None
        room = known[1] if known else Room.of(prepared, sizes, needs, self.budget.card)
        hopeless.check_results(room, prepared, sizes)
        if prepared.mode == "graph" and not self.fuse:
            hopeless.check_operators(room, prepared, sizes, tiles)
        is_near = cache(partial(tile_planner.is_in_reach, prepared, sizes, room.free.total_bytes))
        if is_first and prepared.table.cards and (not tiles or is_near()):
            # CUDA loads each kernel's code into the card at its first run.
            with _unless_it_cannot_run(tiles):
                self._as_run(prepared, sizes).table.price(sizes, "estimate")
            room = Room.of(prepared, sizes, needs, self.budget.card)
        budget = known[2] if known else room.first_budget
        is_open = is_first and self._given is None

        def fitted(tiles: bool) -> tuple[Solution, str | None]:
            def plan_within(limit: int | Literal["min"]) -> Solution:
                if limit == "min" and self._given is None:
                    return self.lowest(prepared, sizes, tiles)
                wanted = Budget(None if limit == "min" else limit)
                return self._within(wanted, prepared, sizes, tiles, reuses=not is_open)

            return automatic.fit_or_lowest(room, budget, plan_within, tries_higher=is_open)

        if tiles and self.exact is None and not self._variants(prepared) and is_near():
            plan, doubt = automatic.exact_or_tiled(room, fitted)
        else:
            plan, doubt = fitted(tiles)
        if is_first and prepared.table.cards:
            torch.cuda.empty_cache()  # the rehearsal began with none of what measuring has cached
        if doubt:
            warnings.warn(f"checkmate_py: {doubt}.", stacklevel=2)
        self._room = device, room, plan.budget_bytes
        return replace(plan, room=room)

    def _within(
        self, budget: Budget, prepared: Prepared, sizes: Sizes, tiles: bool, reuses: bool = True
    ) -> Solution:
        """Unless it `reuses` them, schedules in hand are only where a search starts."""
        make = partial(self._make, budget, prepared, sizes, tiles, reuses)
        if self._given is not None:
            try:
                plan = self._adopt_given(self._given, budget, prepared, sizes) or make()
            except OtherStepError:
                if not isinstance(prepared.eager, Branch):
                    raise
                plan = make()
                warnings.warn(
                    f"checkmate_py replaces {self._given.origin}, which is for other operators or"
                    " shapes. This model runs others for a padded batch than for a full one.",
                    stacklevel=2,
                )
        elif self.options.cache_dir is not None and not sizes.symbols:
            plan = self._through_cache(budget, prepared, sizes, tiles, make)
        else:
            plan = make()
        self.in_hand.add(plan)
        if plan.prepared.tiling is not None:
            newest = prepared.structure, plan.prepared.tiling
            self.tilings = tuple(dict.fromkeys((newest, *self.tilings)))[:_MOST_TILINGS]
        return plan

    def _make(
        self, wanted: Budget, prepared: Prepared, sizes: Sizes, tiles: bool, reuses: bool
    ) -> Solution:
        """Once there are tiles in hand, they serve wherever an exact plan would take a search."""
        shared, options = wanted.share is not None, self.options
        baseline = max(prepared.baseline_memory(sizes)) if shared else 0
        budget = wanted.resolve(baseline)
        price = cache(lambda each: self._priced(each, sizes))
        if options.solver == "marks":
            return search(price(prepared), budget, options, asked=wanted)
        variants = self._variants(prepared) if tiles else []
        if not tiles:
            tried = [prepared]
        elif budget == "min":  # the last search has said which kind goes lower
            tried = variants or [prepared] * bool(self.in_hand.of(prepared.fused or prepared))
        elif variants and self.always_recompute:
            tried = variants
        else:
            # At free sizes `may_serve` rules out a step that is out of reach, once it is as run.
            is_judged = sizes.symbols and (prepared.fused or not self._fuses(prepared))
            is_near = is_judged or tile_planner.is_in_reach(prepared, sizes, budget)
            tried = [prepared, *variants] if is_near else variants
        for each in tried:
            with _unless_it_cannot_run(tiles):
                if not self.in_hand.may_serve(as_run := self._as_run(each, sizes), sizes, budget):
                    continue
                priced = (
                    resizing.priced(as_run, sizes, options.costs) if sizes.symbols else price(each)
                )
                if plan := self.in_hand.serving(priced, budget, reuses, self.always_recompute):
                    return plan
        self.searches += 1

        def search_on(each: Prepared) -> Solution:
            start = self.in_hand.longest(price(each).prepared)
            try:
                return search(price(each), budget, options, start, wanted)
            except BudgetError as error:
                return self._without_groups(each, sizes, wanted, budget, error)

        def with_tiles() -> Solution:
            if variants and budget != "min":
                with contextlib.suppress(BudgetError):  # other tiles may do
                    if least_peak(price(variants[0]).problem) <= budget:
                        return search_on(variants[0])
            exact, is_preferred = partial(search_on, prepared), self.exact is None
            plan = tile_planner.choose(
                prepared, sizes, budget, options, wanted, is_preferred, exact
            )
            if plan.prepared.tiling is not None:
                plan = self._with_groups(prepared, plan, budget)
            return replace(plan, known_baseline=baseline or None)

        solve = with_tiles if tiles else partial(search_on, prepared)
        # At free sizes most plans cost nothing to make, so only the searched ones are cached.
        cached = options.cache_dir is not None and sizes.symbols
        return self._through_cache(wanted, prepared, sizes, tiles, solve) if cached else solve()

    def _without_groups(
        self,
        prepared: Prepared,
        sizes: Sizes,
        wanted: Budget,
        budget: int | Literal["min"],
        refusal: BudgetError,
    ) -> Solution:
        """A group holds all its inputs and results at once, so its calls alone may go lower."""
        if not self._fuses(prepared) or budget == "min" or prepared.floor_bytes(sizes) > budget:
            raise refusal
        priced = Priced.of(prepared, sizes, self.options.costs)
        if plan := self.in_hand.serving(priced, budget, True, self.always_recompute):
            return plan
        try:
            return search(priced, budget, self.options, self.in_hand.longest(prepared), wanted)
        except BudgetError as error:
            raise min(refusal, error, key=lambda each: each.smallest_found) from None

    def _variants(self, prepared: Prepared) -> list[Prepared]:
        return suited(prepared, (t for kind, t in self.tilings if kind == prepared.structure))

    def _adopt_given(
        self, stored: StoredPlan, wanted: Budget, prepared: Prepared, sizes: Sizes
    ) -> Solution | None:
        """None for a plan of format version 1 that a mended rewrite or price may have outdated.

        So it is for a live plan that does not suit the step, which has run by the time we know.
        """
        if stored.fingerprint.startswith(planfile.FORECAST):
            return None
        try:
            return adopt(stored, wanted, prepared, sizes)
        except (InputError, BudgetError) as error:
            if prepared.mode == "live":
                warnings.warn(f"checkmate_py replaces the given plan: {error}", stacklevel=2)
                return None
            budget = wanted.resolve(stored.baseline_peak_bytes)
            if not stored.may_be_stale or (budget != "min" and stored.result.peak > budget):
                raise
            warnings.warn(
                f"checkmate_py replaces a plan from an earlier release: {error}",
                stacklevel=2,
            )
            return None

    def _through_cache(
        self,
        wanted: Budget,
        prepared: Prepared,
        sizes: Sizes,
        tiles: bool,
        make: Callable[[], Solution],
    ) -> Solution:
        """Ranks that share the folder need no lock: each writes a whole, valid plan."""
        folder = self.options.cache_dir
        assert folder is not None
        options = replace(self.options, cache_dir=None, time_limit=float(self.options.time_limit))
        step = prepared.fingerprint(sizes), prepared.table.kernels_hash(sizes)
        key = *step, prepared.environment, wanted, options, *[self.exact] * tiles
        key += ("fused",) * self._fuses(prepared)
        if prepared.offload is not None:
            key += (f"offload {prepared.offload.capacity_bytes(prepared.table.device)}",)
        path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
        if os.path.exists(path):  # unlike Path.exists, it does not raise on an unreadable folder
            try:
                return adopt(planfile.read(path), wanted, prepared, sizes)
            except (InputError, BudgetError) as error:
                warnings.warn(f"checkmate_py replaces a cached plan: {error}", stacklevel=2)
        plan = make()
        try:
            planfile.write(plan.stored(), path)
        except InputError as error:
            warnings.warn(f"checkmate_py could not cache its plan: {error}", stacklevel=2)
        return plan


def _unless_it_cannot_run(tiles: bool) -> contextlib.AbstractContextManager[None]:
    """An operator that does not fit the device even alone is no reason not to try `tiles`. If they
    do not help, the search meets that error again."""
    return contextlib.suppress(BudgetError) if tiles else contextlib.nullcontext()
