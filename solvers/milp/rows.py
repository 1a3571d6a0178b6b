"""A program over zero-one variables as plain sparse rows, and what a back end makes of it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import CheckmateError
from ..search import Search

# A literal is a column's index, or one of these constants.
FALSE, TRUE = -1, -2


@dataclass(frozen=True)
class Rows:
    """An integer program as a back end takes it. Minimize `costs · x`. Row r says `weights[s:e] ·
    x[columns[s:e]] ≤ limits[r]`, where s and e are `starts[r]` and `starts[r + 1]`.

    `cost_unit` times the objective is at most the true cost. `rounded_costs` says whether it can
    be less.
    """

    costs: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    limits: np.ndarray
    cost_unit: int
    rounded_costs: bool

    @property
    def row_indices(self) -> np.ndarray:
        """For each weight, its row."""
        return np.repeat(np.arange(len(self.limits)), np.diff(self.starts))


@dataclass(frozen=True)
class Answer:
    """The best solution found, and a bound on the objective: infinite if there is no solution.

    `effort` is what the search spent, in the units of `Settings`.
    """

    values: np.ndarray | None
    bound: float
    effort: float = 0.0


@dataclass(frozen=True)
class Settings:
    """How a back end should search.

    Only objectives under `cutoff` are of interest, and a gap of `tolerance` is closed enough.
    `effort` is a repeatable amount of work, of very roughly a second to the unit.
    """

    search: Search
    effort: float
    cutoff: int | None = None
    tolerance: int = 0
    hint: np.ndarray | None = None


@dataclass(frozen=True)
class Backend:
    """An integer solver, and the largest weight and sum of costs that it can be trusted with."""

    name: str
    solve: Callable[[Rows, Settings], Answer]
    max_weight: int
    max_cost: int


class SolverError(CheckmateError):
    """A back end is missing or has crashed."""


class RowBuilder:
    """Collects rows over literals, in exact integers."""

    def __init__(self) -> None:
        self.costs: list[int] = []
        self.contradicted = False
        self._starts = [0]
        self._columns: list[int] = []
        self._weights: list[int] = []
        self._limits: list[int] = []
        self._knapsacks: list[tuple[dict[int, int], int]] = []

    def variable(self, cost: int = 0) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def implies(self, premise: int, *options: int) -> None:
        """If `premise` holds, so does one of `options`."""
        if premise == FALSE or TRUE in options:
            return
        columns = [option for option in options if option != FALSE]
        weights = [-1] * len(columns)
        if premise != TRUE:
            columns.append(premise)
            weights.append(1)
        if not columns:
            self.contradicted = True
            return
        self._columns += columns
        self._weights += weights
        self._starts.append(len(self._columns))
        self._limits.append(-1 if premise == TRUE else 0)

    def at_most(self, terms: Iterable[tuple[int, int]], limit: int) -> None:
        """The weights of the literals that hold sum to at most `limit`."""
        weights: dict[int, int] = {}
        for literal, weight in terms:
            if literal == TRUE:
                limit -= weight
            elif literal != FALSE and weight:
                weights[literal] = weights.get(literal, 0) + weight
        if limit < 0:
            self.contradicted = True
        elif sum(weights.values()) > limit:
            self._knapsacks.append((weights, limit))

    def linear(self, weights: dict[int, int], limit: int) -> None:
        """Like `at_most`, for small weights of either sign, on variables. It is never rounded."""
        weights = {column: weight for column, weight in weights.items() if weight}
        if sum(weight for weight in weights.values() if weight > 0) > limit:
            self._columns += weights
            self._weights += weights.values()
            self._starts.append(len(self._columns))
            self._limits.append(limit)

    def exclude_overflows(self, values: np.ndarray) -> bool:
        """Rule out each choice in `values` that breaks a memory row, and say if there was one."""
        found = False
        for row, limit in self._knapsacks.copy():
            chosen = sorted((column for column in row if values[column]), key=row.__getitem__)
            excess = sum(row[column] for column in chosen) - limit
            if excess > 0:
                while row[chosen[0]] < excess:
                    excess -= row[chosen.pop(0)]
                self.at_most(((column, 1) for column in chosen), len(chosen) - 1)
                found = True
        return found

    def scaled(
        self, max_weight: int, max_cost: int, cost_cap: int | None = None, cautious: bool = False
    ) -> Rows:
        """The rows in numbers of a limited size.

        Weights are rounded down, which keeps every solution and so gives valid bounds. If
        `cautious` they are rounded up, so that every solution is a true one. Costs are always
        rounded down, after being cut to `cost_cap`.
        """
        starts, columns = self._starts.copy(), self._columns.copy()
        weights, limits = self._weights.copy(), self._limits.copy()
        for row, limit in self._knapsacks:
            unit = _unit([weight for weight in row.values() if weight <= limit], limit, max_weight)
            for column, weight in row.items():
                quotient, rest = divmod(weight, unit) if weight <= limit else (limit // unit + 1, 0)
                columns.append(column)
                weights.append(quotient + (cautious and rest > 0))
            starts.append(len(columns))
            limits.append(limit // unit)
        costs = self.costs if cost_cap is None else [min(cost, cost_cap) for cost in self.costs]
        unit = _unit(costs, sum(costs), max_cost)
        parts = ([cost // unit for cost in costs], starts, columns, weights, limits)
        cost_array, start_array, column_array, weight_array, limit_array = (
            np.array(part, np.int64) for part in parts
        )
        rounded = any(cost % unit for cost in costs)
        return Rows(cost_array, start_array, column_array, weight_array, limit_array, unit, rounded)


def _unit(values: Sequence[int], largest: int, allowed: int) -> int:
    """The values' common divisor, or a multiple of it that brings `largest` down to `allowed`."""
    divisor = math.gcd(*values) or max(1, largest)
    return divisor * max(1, -(-largest // (divisor * allowed)))
