"""The program's linear relaxation, with a bound that does not rest on the solver's tolerances."""

import math
import sys
from typing import Any

import numpy as np

from ..search import Search
from . import highs
from .processes import run_process, working_folder
from .rows import Answer, Rows, SolverError

MAX_WEIGHT, MAX_COST = 2**20, 2**50
_IN_PROCESS_NONZEROS = 25_000  # these take a fraction of a second, less than starting a process
_OPTIMAL, _OUT_OF_TIME, _INFEASIBLE = range(3)


def relax(rows: Rows, search: Search) -> Answer:
    """Fractional values, or none if there are none or the time runs out."""
    if not len(rows.costs) or not len(rows.limits):
        return Answer(np.zeros(len(rows.costs)), 0)
    model: dict[str, Any] = vars(rows) | {"seconds": search.seconds_left}
    if len(rows.columns) <= _IN_PROCESS_NONZEROS:
        answer = highs.solve_arrays(model)
    else:
        answer = _solve_in_child(model, search)
    if answer["status"] in (_OUT_OF_TIME, _INFEASIBLE):
        return Answer(None, 0)
    if answer["status"] != _OPTIMAL:
        raise SolverError(f"HiGHS failed ({answer['message']})")
    return Answer(answer["values"], _dual_bound(rows, np.maximum(answer["prices"], 0)))


def _solve_in_child(model: dict[str, Any], search: Search) -> dict[str, Any]:
    with working_folder("HiGHS") as folder:
        np.savez(folder / "model.npz", **{k: v for k, v in model.items() if k != "cost_unit"})
        if run_process("HiGHS", [sys.executable, "-P", highs.__file__], folder, search) is None:
            return {"status": _OUT_OF_TIME}
        with np.load(folder / "answer.npz") as answer:
            return dict(answer)


def _dual_bound(rows: Rows, prices: np.ndarray) -> int:
    """Any prices that are not negative give a bound. The margin covers the sums' own rounding."""
    charges = prices[rows.row_indices] * rows.weights
    reduced = rows.costs + np.bincount(rows.columns, charges, len(rows.costs))
    bound = np.minimum(reduced, 0).sum() - prices @ rows.limits
    margin = 1e-10 * (np.abs(charges).sum() + prices @ np.abs(rows.limits))
    return max(0, math.ceil(bound - margin))
