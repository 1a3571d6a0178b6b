"""Annealing with a host pool: a fetch is one more way to make a buffer.

The moves work on outlines, in which copies hold no memory. They are charged for the stores that
the rest of forward is too short to hide, and a share of each fetch. `transfers.place` then starts
and ends the copies, and the simulator says what they really cost. Hiding a copy takes memory that
an outline does not show, so the rounds take turns at leaving room for that and at charging more.
"""

from itertools import accumulate, cycle

import numpy as np

from .. import transfers
from ..chen import kept_buffers, segmentations
from ..problem import FETCH, Schedule
from ..reruns import complete
from ..search import Found, Search
from . import timeline
from .anneal import Annealer, Cooling, Tables

# For each round: how many typical copies to leave room for, and the share of a fetch to charge.
_ROUNDS = ((1, 1 / 64), (0, 1 / 4), (2, 1 / 64), (0, 1 / 64), (1, 1 / 4), (0, 1.5))
_LINK_SHARE = 0.95  # of forward's time, that stores may count on
_NEARLY_FULL = 0.97
_LONGEST_LOAD = 2**50


class OffloadAnnealer(Annealer):
    """Anneals plans that may use a host pool. The tables' operators are the problem's, and then a
    fetch for each movable buffer."""

    def __init__(self, search: Search) -> None:
        problem = search.problem
        self._count, self._buffers = len(problem.operators), list(problem.movable)
        self._fetches = {
            problem.index_of(FETCH, b): self._count + i for i, b in enumerate(self._buffers)
        }
        self._settings, self._rent = cycle(_ROUNDS), 0.0
        super().__init__(search)

    def tabulate(self, unit: int) -> Tables:
        problem = self.search.problem
        assert problem.host is not None
        operators, ports, buffers = super().tabulate(unit)
        times = list(accumulate(each.cost for each in problem.operators[: problem.turn]))
        total = times[-1] if times else 0
        fetches = np.zeros(len(self._buffers), timeline.OPERATOR)
        fetches["ports"] = fetches["outputs"] = len(ports) + np.arange(len(fetches))
        fetches["end"], fetches["rerunnable"] = fetches["ports"] + 1, True
        fetches["host"] = fetches["rise"] = buffers["size"][self._buffers]
        fetches["load"] = [min(cost, _LONGEST_LOAD) for cost in problem.movable.values()]
        fetches["span"] = [
            times[problem.producers[b]] * timeline.SPANS // (total + 1) for b in self._buffers
        ]
        buffers["fetch"][self._buffers] = self._count + np.arange(len(fetches))
        left = 1 - (np.arange(timeline.SPANS) + 0.5) / timeline.SPANS
        self._rooms = left * min(total, _LONGEST_LOAD) * _LINK_SHARE
        self._capacity = min(problem.host.capacity // unit, int(fetches["host"].sum()))
        self._is_scarce = self._capacity < fetches["host"].sum()
        self._operators = np.concatenate([operators, fetches], dtype=timeline.OPERATOR)
        self._charge(_ROUNDS[0][1])
        made = np.array([(buffer, False) for buffer in self._buffers], timeline.PORT)
        return self._operators, np.concatenate([ports, made], dtype=timeline.PORT), buffers

    def _charge(self, share: float) -> None:
        own, fetches = self._operators[: self._count], self._operators[self._count :]
        fetches["cost"] = np.maximum(share * fetches["load"], own["cost"].min() / 64)

    def encode(self, plan: Found) -> Schedule:
        steps = transfers.outline(self.search.problem, plan.schedule)
        return tuple(self._fetches.get(index, index) for index in steps)

    def decode(self, runs: Schedule) -> Schedule:
        names = (*range(self._count), *self._fetches)
        schedule = tuple(names[each] for each in runs)
        return transfers.fitted(self.search.problem, schedule, self.search.budget)

    def before_sweep(self, line: timeline.Timeline, temperature: float) -> None:
        """A full pool charges rent, so that what gains little there makes way."""
        line.spans["room"], line.state["capacity"] = self._rooms, self._capacity
        if not (self._is_scarce and temperature):
            self._rent = 0.0
        elif line.state["host"][0] > _NEARLY_FULL * self._capacity:
            self._rent = max(1.5 * self._rent, temperature / max(self._capacity, 1))
        else:
            self._rent /= 1.5
        line.state["rent"] = self._rent

    def begin(self, hint: Found | None) -> None:
        """Reach the budget, from the best of the hint and of the plans that one writes by hand:
        checkpoints, or everything, on the host."""
        search, problem = self.search, self.search.problem
        if hint is not None:
            search.offer(transfers.fitted(problem, hint.schedule, search.budget), *hint.methods)
        if not (hint and search.fits):
            schedules = [problem.plain_schedule, search.best.schedule]
            if search.seconds_left:
                for ends in segmentations(problem, greedy=True):
                    schedules.append(complete(problem, kept_buffers(problem, ends)))
            for schedule in dict.fromkeys(schedules):
                steps = transfers.fetching_all(problem, schedule)
                search.offer(transfers.place(problem, steps, search.budget), "anneal")
        self.descend(search.best)
        if not search.fits:
            self.descend()

    def reheat(self, cooling: Cooling) -> None:
        search, (copies, share) = self.search, next(self._settings)
        self._charge(share)
        best = search.best
        fetched = (self._buffers[i - self._count] for i in self.encode(best) if i >= self._count)
        sizes = np.sort([float(search.problem.sizes[b]) for b in list(fetched) or self._buffers])
        # The typical copy is the one that the middle byte is in.
        typical = sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)] if len(sizes) else 0
        room = min(copies * int(typical), search.budget // 4)
        self.anneal(best, search.budget - room, cooling)
