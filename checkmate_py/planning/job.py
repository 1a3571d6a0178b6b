"""`Job`: one step, its sizes and a request, with what the candidates all work out from those."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ..ir.sizes import Sizes
from . import footprint
from .fused import fused
from .prepared import Prepared
from .request import Request
from .search import Priced, search
from .solution import Miss, Solution
from .tiled import suited


@dataclass(frozen=True, eq=False)
class Job:
    """What a candidate is given. `prepared` is the step's exact form.

    Each answer is worked out when it is first needed, since a stored plan needs almost none.
    """

    prepared: Prepared
    sizes: Sizes
    request: Request
    _priced: dict[Prepared, Priced] = field(default_factory=dict, init=False)

    @cached_property
    def baseline(self) -> int | None:
        """Eager's peak, if the budget is a share of it."""
        is_share = self.request.wanted.share is not None
        return max(self.prepared.baseline_memory(self.sizes)) if is_share else None

    @cached_property
    def budget(self) -> int | Literal["min"]:
        return self.request.wanted.resolve(self.baseline or 0)

    @cached_property
    def exact_comes_first(self) -> bool:
        """If tiles may serve, a step that is far over the budget is not even measured whole."""
        if self.budget == "min":
            return False
        return not self.may_tile or footprint.is_in_reach(self.prepared, self.sizes, self.budget)

    @property
    def may_tile(self) -> bool:
        """By default tiles serve only to meet a budget, so "min" has none."""
        request = self.request
        if request.exact or request.solver == "marks" or self.prepared.mode == "live":
            return False
        return request.exact is False or not request.budget.is_min

    @property
    def may_rewind(self) -> bool:
        """Reruns that rewind the shared generator could give another thread numbers twice."""
        request = self.request
        return request.mode == "graph" and not request.budget.is_min and self.prepared.can_rewind

    @property
    def fuses(self) -> bool:
        return self.request.fuse and self.prepared.mode == "graph"

    def whole_forms(self, even_if_barred: bool = False) -> Iterator[Prepared]:
        """The forms without tiles or groups that it may take. Known and stored plans are looked
        for among these, each of which has an `eager` step of its own."""
        yield self.prepared
        if self.may_rewind or (even_if_barred and self.prepared.can_rewind):
            yield self.prepared.rewinding

    def known_tiles(self, whole: Prepared) -> list[Prepared]:
        """`whole` with each tiling that an earlier plan has had, the newest first."""
        return suited(whole, self.request.known.tilings_of(self.prepared)) if self.may_tile else []

    def as_run(self, form: Prepared) -> Prepared:
        return fused(form, self.sizes, self.request.costs) if self.fuses else form

    def priced(self, form: Prepared) -> Priced:
        if form not in self._priced:
            self._priced[form] = Priced.of(form, self.sizes, self.request.costs)
        return self._priced[form]

    def serving(self, priced: Priced) -> Solution | None:
        request = self.request
        return request.known.serving(priced, self.budget, request.reuses, request.always_recompute)

    def search(self, form: Prepared) -> Solution | Miss:
        """Run the solver on one form, from the longest schedule that is known for it."""
        request = self.request
        start = request.known.longest(form)
        return search(self.priced(form), self.budget, request.effort, start, request.wanted)
