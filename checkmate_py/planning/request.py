"""`Request`: all that a plan depends on, besides the step and its sizes."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from .. import solvers
from ..budget import Budget
from ..costs import optimizer as optimizers
from ..costs import rates
from ..costs.optimizer import Needs
from ..costs.table import Costs
from ..errors import InputError
from ..offload.setting import Offload
from ..solvers.api import OFFLOADING_SOLVERS
from ..stored.planfile import StoredPlan
from .hosted import Hosted
from .known import Known
from .pace import Effort
from .prepared import Prepared
from .solution import Solution

SOLVERS = (*solvers.SOLVERS, "marks")


@dataclass(frozen=True)
class Request:
    """What the user asked for, and what earlier plans have shown. Most fields are `solve`'s.

    Attributes:
        optimizer: What an "auto" budget leaves room for, if that is not Adam.
        given: The plan that was passed in, until it has been used.
        reuses: If not, a known schedule is only where a search starts.
        always_recompute: Take a known schedule even where the step fits with no reruns.
        weight_bytes: Of the weights and buffers that were known at the start, for a total on a CPU.
        may_move: Training state can go to the host, so "auto" misses where it would only warn.
        hosted: What has been chosen to wait there, which says what the budget comes to.
    """

    budget: Budget
    solver: str = "cpsat"
    costs: Costs = "profile"
    time_limit: float = 30
    seed: int = 0
    mode: Literal["auto", "graph", "live"] = "auto"
    exact: bool | None = None
    fuse: bool = False
    outputs: tuple[str | int, ...] | None = None
    offload: Offload | None = None
    optimizer: Needs | None = None
    cache_dir: Path | None = None
    given: StoredPlan | None = None
    reuses: bool = True
    always_recompute: bool = False
    weight_bytes: int = 0
    may_move: bool = False
    hosted: Hosted | None = None
    known: Known = field(default_factory=Known)

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise InputError(f"unknown solver {self.solver!r}: choose one of {', '.join(SOLVERS)}")
        rates.check(self.costs)
        if not isinstance(self.time_limit, numbers.Real) or not 0 < self.time_limit < math.inf:
            raise InputError(f"time_limit must be seconds above zero, not {self.time_limit!r}")
        if not isinstance(self.seed, numbers.Integral):
            raise InputError(f"seed must be a whole number, not {self.seed!r}")
        if self.mode not in ("auto", "graph", "live"):
            raise InputError(f'unknown mode {self.mode!r}: choose "auto", "graph" or "live"')
        if not isinstance(self.exact, bool | None):
            raise InputError(f"exact must be True, False or None, not {self.exact!r:.100}")
        if not isinstance(self.fuse, bool):
            raise InputError(f"fuse must be True or False, not {self.fuse!r}")
        if self.exact and self.fuse:
            raise InputError("a fused step differs from eager's by rounding: leave exact=True out")
        if self.offload is not None and self.solver not in OFFLOADING_SOLVERS:
            choices = ", ".join(OFFLOADING_SOLVERS)
            raise InputError(f"solver={self.solver!r} cannot offload: choose one of {choices}")
        if self.given is not None and self.mode not in ("auto", self.given.mode):
            raise InputError(
                f'{self.given.origin} was made with mode="{self.given.mode}", and cannot serve a'
                f' step with mode="{self.mode}": plan again'
            )

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> "Request":
        known = {each.name: values[each.name] for each in fields(Known) if each.name in values}
        return cls(**{name: values[name] for name in values.keys() - known}, known=Known(**known))

    def as_fields(self) -> dict[str, Any]:
        """Its own fields and those of `known`, from which `stored/pickles.py` takes its pick."""
        return vars(self) | vars(self.known)

    @property
    def effort(self) -> Effort:
        return Effort(self.solver, self.time_limit, self.seed)

    @property
    def wanted(self) -> Budget:
        """The budget, with a share in bytes once those are known. A given live plan says them."""
        if self.hosted is not None:
            return Budget(self.hosted.step_bytes)
        if self.budget.share is None:
            return self.budget
        if self.known.budget_bytes is not None:
            return Budget(self.known.budget_bytes)
        if self.given is not None and self.given.mode == "live":
            return Budget(int(self.budget.resolve(self.given.baseline_peak_bytes)))
        return self.budget

    def with_baseline(self, peak_bytes: int) -> "Request":
        """With its share, unless that is in bytes already, taken of this peak of eager's."""
        if self.wanted.share is None:
            return self
        size = int(self.budget.resolve(peak_bytes))
        return replace(self, known=replace(self.known, budget_bytes=size))

    def with_optimizer(self, optimizer: object) -> "Request":
        """With what that has yet to take, where the budget depends on it."""
        if optimizer is None or not self.budget.auto:
            return self
        request = replace(self, optimizer=optimizers.of(optimizer))
        if self.budget.total is None:
            return request
        groups = optimizers.innermost(optimizer).param_groups
        nbytes = sum(weight.nbytes for each in groups for weight in each["params"])
        return replace(request, weight_bytes=max(self.weight_bytes, nbytes))

    def with_tiles(self) -> "Request":
        """For live steps, of which one has been found not to fit with eager's bits."""
        return replace(self, known=replace(self.known, needs_tiles=True))

    def without_given(self) -> "Request":
        """To go on without the given plan, at the budget that it stood for."""
        assert self.given is not None
        return replace(self, given=None).with_baseline(self.given.baseline_peak_bytes)

    def after(self, prepared: Prepared, plan: Solution) -> "Request":
        """The request for the steps that follow `plan`."""
        known = self.known.after(prepared, plan)
        if self.budget.auto or self.budget.share is not None:
            known = replace(known, budget_bytes=plan.budget_bytes, room=plan.room)
        return replace(self, given=None, known=known)

    def for_lowest(self, tiles: bool) -> "Request":
        """For a new search for the lowest peak, with `tiles` or without."""
        fresh = replace(self, cache_dir=None, given=None, hosted=None, known=Known())
        exact = None if self.fuse and not tiles else not tiles  # "min" tiles only if told to
        return replace(fresh, budget=Budget(), exact=exact)
