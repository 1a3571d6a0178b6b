"""What all the methods of one search share: the clock, the best plan and the best bound."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .problem import Problem, Schedule
from .simulator import simulate

SMALL_GAP = 0.005
_REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class Found:
    """A valid schedule as the simulator priced it, and the methods that made it."""

    schedule: Schedule
    peak: int
    cost: int
    methods: tuple[str, ...]
    host_peak: int = 0


class Search:
    """Collects the schedules and bounds that the methods offer.

    `best` is the cheapest plan within the budget or, until there is one, the plan of lowest peak.
    The clock only ever cuts a search short: how much work a method does is counted in moves,
    nodes or iterations, so that one seed gives one plan. Once the clock has cut any method short,
    the search is `hurried`, and goes on to its limit.
    """

    def __init__(
        self,
        problem: Problem,
        budget: int,
        time_limit: float = 30.0,
        seed: int = 0,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        self.problem, self.budget, self.seed = problem, budget, seed
        self.time_limit = time_limit
        self.deadline = time.monotonic() + time_limit
        self.lower_bound, self.bounded_by = problem.base_cost, ""
        self.impossible = self.hurried = False
        self.effort_spent = 0.0
        self._progress, self._next_report = progress, 0.0
        self.plain = self.best = self.price(problem.plain_schedule)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    @property
    def fits(self) -> bool:
        return self.best.peak <= self.budget

    @property
    def extra_cost(self) -> int | None:
        """What the reruns of the best plan cost, if it fits."""
        return self.best.cost - self.problem.base_cost if self.fits else None

    @property
    def gap(self) -> float:
        if not self.fits:
            return 1.0
        return max(0, self.best.cost - self.lower_bound) / max(1, self.best.cost)

    @property
    def finished(self) -> bool:
        return self.gap == 0 or not self.seconds_left

    @property
    def close_enough(self) -> bool:
        return self.gap <= SMALL_GAP

    @contextmanager
    def portion(self, share: float) -> Iterator[None]:
        """Allow a method only a share of the time that is left."""
        reserve = (1 - share) * self.seconds_left
        self.deadline -= reserve
        try:
            yield
        finally:
            self.hurried = self.hurried or not self.seconds_left
            self.deadline += reserve

    @contextmanager
    def off_the_clock(self, activity: str) -> Iterator[None]:
        """Set-up that a process does once must not decide which plan is found."""
        start = time.monotonic()
        if self._progress is not None:
            self._progress(activity)
        yield
        self.deadline += time.monotonic() - start

    def branch(self, problem: Problem, budget: int) -> "Search":
        """A search on the same clock, whose plans and proofs stay its own."""
        other = Search(problem, budget, self.time_limit, self.seed, self._progress)
        other.deadline = self.deadline
        return other

    def restart_clock(self) -> None:
        self.deadline, self.hurried = time.monotonic() + self.time_limit, False

    def settle_for_best_peak(self) -> None:
        """Raise the budget to the peak reached. What was proved of the old one no longer holds."""
        if not self.fits:
            self.budget, self.impossible = self.best.peak, False
            self.lower_bound, self.bounded_by = self.problem.base_cost, ""

    def price(self, schedule: Schedule, *methods: str) -> Found:
        found, credit = simulate(self.problem, schedule), tuple(dict.fromkeys(methods))
        return Found(schedule, found.peak, found.cost, credit, found.host_peak)

    def offer(self, schedule: Schedule, *methods: str) -> Found:
        plan = self.price(schedule, *methods)
        capacity = self.problem.host.capacity if self.problem.host else 0
        if plan.host_peak <= capacity and self._rank(plan) < self._rank(self.best):
            self.best = plan
        return plan

    def bound(self, extra_cost: int, method: str) -> None:
        """Record a proof that the reruns of any plan cost at least `extra_cost`."""
        if self.problem.reorder:  # the proofs cover only first runs in order
            return
        if self.problem.base_cost + extra_cost > self.lower_bound:
            self.lower_bound, self.bounded_by = self.problem.base_cost + extra_cost, method

    def report(self, activity: str) -> None:
        if self._progress is None or time.monotonic() < self._next_report:
            return
        self._next_report = time.monotonic() + _REPORT_SECONDS
        if self.fits:
            extra = self.best.cost / max(1, self.problem.base_cost) - 1
            self._progress(f"{activity}: {extra:+.1%} cost, gap {self.gap:.1%}")
        else:
            self._progress(f"{activity}: peak at {self.best.peak / self.plain.peak:.0%}")

    def _rank(self, plan: Found) -> tuple[int, int, int]:
        return max(plan.peak, self.budget), plan.cost, plan.host_peak
