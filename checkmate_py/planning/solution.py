"""What planning answers: a `Solution` that fits, or a `Miss` that says why there is none."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, ParamSpec, TypeVar

from ..costs import rates
from ..costs.link import Link
from ..costs.table import Costs, Prices
from ..errors import BudgetError
from ..ir.sizes import Sizes
from ..lowering.arrival import arrival
from ..lowering.codegen import Executable
from ..notices import Notice
from ..offload.calls import calls_of
from ..offload.pool import Pool
from ..solvers import Result, simulate
from ..stored.planfile import StoredPlan
from .hosted import Hosted
from .pace import Pace
from .prepared import Prepared
from .room import Room

P = ParamSpec("P")
T = TypeVar("T")


class Besides(NamedTuple):
    """What exists before the step, and so is outside its budget."""

    weight_bytes: int
    input_bytes: int
    adam_bytes: int


@dataclass(frozen=True, eq=False)
class Solution:
    """A schedule for one step at one size, and what it costs. `Plan` shows it to users.

    Attributes:
        restrided: The buffers that are copied to their captured strides, as in `Prices`.
        kept_prices: None at free sizes, where there are too many solutions to keep them for each.
        known_baseline: Eager's peak, if it need not be simulated.
        room: What an "auto" budget was taken from.
        hosted: The training state that waits on the host beside it.
        link: The one that its copies were priced by, if it could offload.
        derive: Gives its prices, if they follow from those at another size with little measuring.
        searches: How many times a solver was called on to make it.
        notices: What the user should be warned of.
        asked: The solver that the user named, unless the plan was given.
    """

    prepared: Prepared
    sizes: Sizes
    costs: Costs
    result: Result
    budget_bytes: int
    overhead: float
    restrided: frozenset[int]
    kept_prices: Prices | None
    known_baseline: int | None = None
    room: Room | None = None
    link: Link | None = None
    derive: Callable[[], Prices] | None = None
    searches: int = 0
    notices: tuple[Notice, ...] = ()
    hosted: Hosted | None = None
    asked: str = ""

    @property
    def peak_bytes(self) -> int:
        return self.result.peak

    def noting(self, *notices: Notice) -> "Solution":
        return replace(self, notices=(*self.notices, *notices))

    @cached_property
    def baseline_peak_bytes(self) -> int:
        return self.known_baseline or max(self.prepared.baseline_memory(self.sizes))

    @property
    def least_overhead(self) -> float:
        """The lower bound, in the units of `overhead`."""
        gap = self.result.gap
        return max((1 + self.overhead) * (1 - gap) - 1, 0.0) if gap else self.overhead

    @property
    def besides(self) -> Besides:
        step = self.prepared.step
        sizes = [self.sizes(source.layout.nbytes) for source in step.sources]
        trained = sum(sizes[source] for source in step.trained)
        weights = sum(size for source, size in enumerate(sizes) if step.is_weight(source))
        return Besides(weights, sum(sizes) - weights, 2 * trained)

    @property
    def prices(self) -> Prices:
        if self.derive is not None:
            return self.derive()
        table = self.prepared.table
        return self.kept_prices or replace(table.price(self.sizes, self.costs), link=self.link)

    @property
    def pace(self) -> Pace:
        table = self.prepared.table
        return Pace.of(table, self.sizes, self.costs, table.problem(self.prices))

    @property
    def pool(self) -> Pool | None:
        """Where it offloads to, if it does."""
        offload = self.prepared.offload if self.result.host_peak else None
        return None if offload is None else offload.pool(self.prepared.table.device)

    @property
    def saves_memory(self) -> bool:
        """Whether it reruns, tiles or offloads anything. Copies that are hidden take no time."""
        return self.overhead > 0 or self.result.host_peak > 0

    @cached_property
    def roomy(self) -> frozenset[int]:
        """The runs that stay under the peak without overwriting an input.

        None are counted on at free sizes, where one executable serves them all.
        """
        if self.kept_prices is None:
            return frozenset()
        problem, schedule = self.prepared.table.problem(self.kept_prices), self.result.schedule
        reused = (sum(problem.sizes[b] for b in problem.step(i).overwrites) for i in schedule)
        runs = enumerate(zip(simulate(problem, schedule).memory, reused, strict=True))
        return frozenset(at for at, (held, more) in runs if held + more <= self.peak_bytes)

    @cached_property
    def bytes_for_other_strides(self) -> int:
        """What the step holds with the copies that kernels make of an incoming gradient which is
        not laid out as its output is. They are at most two, in float32."""
        step, schedule = self.prepared.step, self.result.schedule
        tangents, _, copying = arrival(step)
        layouts = [self.sizes.layout(each.layout) for each in tangents]
        extra = 2 * sum(math.prod(each.shape) * max(each.dtype.itemsize, 4) for each in layouts)
        memory = simulate(self.prepared.table.problem(self.prices), schedule).memory
        calls = calls_of(self.prepared.table, schedule)
        during = (held for held, call in zip(memory, calls, strict=True) if call in copying)
        return max((held + extra for held in during), default=0)

    @property
    def executable(self) -> Executable:
        return self.prepared.executable(self.result.schedule, self.restrided, self.roomy)

    def stored(self) -> StoredPlan:
        prepared, sizes = self.prepared, self.sizes
        costs = "estimate" if rates.is_a_card(self.costs) else self.costs
        result, pace = self.result, self.pace
        # A file has only the card's times, so it keeps no bound that rests on other host's times
        # than any reader will estimate.
        is_estimated = pace == Pace.of(prepared.table, sizes, "estimate", pace.problem)
        if not is_estimated and pace.times(result.schedule).host_ns > pace.plain.card_ns:
            result = replace(result, lower_bound=pace.plain.card_ns)
        return StoredPlan(
            prepared.fingerprint(sizes), prepared.environment, costs, self.prices, result,
            self.budget_bytes, self.baseline_peak_bytes, kernels=prepared.table.kernels_hash(sizes),
            tiling=prepared.tiling, fused=prepared.fusion,
        )  # fmt: skip


@dataclass(frozen=True)
class Miss:
    """Why there is no plan. Only the outermost call turns one into an error.

    Attributes:
        peak_bytes: The least that the step was found to need. None if nothing was learnt of that,
            as when the cache has no entry.
        is_proved: Whether no schedule of Checkmate's form can fit.
        lowest: The schedule with that peak, if one was found.
        notices: What the user should be warned of if another candidate fits.
    """

    reason: str
    peak_bytes: int | None = None
    is_proved: bool = False
    lowest: Solution | None = None
    notices: tuple[Notice, ...] = ()

    def advising(self, advice: str) -> "Miss":
        return replace(self, reason=f"{self.reason} {advice}")

    def error(self) -> BudgetError:
        return BudgetError(self.reason, self.peak_bytes or 0, self.is_proved)


def or_miss(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | Miss:
    """Call what measures kernels. It is a miss if one does not fit the device even alone."""
    try:
        return function(*args, **kwargs)
    except BudgetError as error:
        return Miss(str(error), error.smallest_found)


def or_raise(found: Solution | Miss) -> Solution:
    if isinstance(found, Miss):
        raise found.error()
    return found
