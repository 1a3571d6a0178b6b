"""The integer program on OR-Tools' CP-SAT (Perron, Didier and Gay, CP 2023).

CP-SAT works in integers, but gets small ones: with weights near 2**40 it now and then calls a wrong
answer optimal. It runs on one worker, which makes it repeatable and leaves it without its
neighbourhood searches: the annealer does that job.
"""

import math
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import numpy as np

from .rows import Answer, Backend, Rows, Settings, SolverError

_POLL_SECONDS = 0.05


def _solve(rows: Rows, settings: Settings) -> Answer:
    try:
        from ortools.sat.python import cp_model
    except ImportError as error:
        raise SolverError(f"OR-Tools cannot be loaded ({error})") from error
    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    _write(model.proto, rows, settings)
    if not settings.search.seconds_left:
        return Answer(None, 0)
    _configure(solver.parameters, settings)
    status = _run(solver, model, settings)
    response = solver.response_proto
    spent = response.deterministic_time
    if status == cp_model.INFEASIBLE:
        return Answer(None, math.inf if settings.cutoff is None else settings.cutoff, spent)
    if status == cp_model.MODEL_INVALID:
        raise SolverError(f"CP-SAT rejected the model: {model.validate()}")
    values = None if status == cp_model.UNKNOWN else np.array(list(response.solution))
    return Answer(values, max(0, response.inner_objective_lower_bound), spent)


def _write(proto: Any, rows: Rows, settings: Settings) -> None:
    for _ in rows.costs:
        proto.variables.add().domain.extend((0, 1))
    columns, weights = rows.columns.tolist(), rows.weights.tolist()
    for (start, stop), limit in zip(
        pairwise(rows.starts.tolist()), rows.limits.tolist(), strict=True
    ):
        linear = proto.constraints.add().linear
        linear.vars.extend(columns[start:stop])
        linear.coeffs.extend(weights[start:stop])
        least = sum(weight for weight in weights[start:stop] if weight < 0)
        linear.domain.extend((min(start - stop, least), limit))
    costly = np.flatnonzero(rows.costs)
    proto.objective.vars.extend(costly.tolist())
    proto.objective.coeffs.extend(rows.costs[costly].tolist())
    if settings.cutoff is not None and len(costly):
        proto.objective.domain.extend((0, settings.cutoff))  # inclusive, to admit the hint
    if settings.hint is not None:
        proto.solution_hint.vars.extend(range(len(rows.costs)))
        proto.solution_hint.values.extend(settings.hint.tolist())


def _configure(parameters: Any, settings: Settings) -> None:
    parameters.num_workers = 1
    parameters.random_seed = settings.search.seed % 2**31
    parameters.max_time_in_seconds = settings.search.seconds_left
    parameters.max_deterministic_time = settings.effort
    parameters.absolute_gap_limit = settings.tolerance
    parameters.catch_sigint_signal = False
    # The bound comes from the LP, so it gets every row from the start, and leads the search.
    parameters.linearization_level = 2
    parameters.add_lp_constraints_lazily = False
    parameters.search_branching = parameters.LP_SEARCH


def _run(solver: Any, model: Any, settings: Settings) -> Any:
    """Solve in another thread, so that this one can report, and can stop it on Ctrl-C."""
    with ThreadPoolExecutor(1, "checkmate-cpsat") as pool:
        future = pool.submit(solver.solve, model)
        try:
            while not wait([future], _POLL_SECONDS).done:
                settings.search.report("CP-SAT")
        finally:
            while not future.done():  # a request to stop is lost if the search has yet to start
                solver.stop_search()
                wait([future], _POLL_SECONDS)
    if error := future.exception():
        raise SolverError(f"CP-SAT crashed ({error!r})") from error
    return future.result()


CPSAT = Backend("cpsat", _solve, max_weight=2**22, max_cost=2**40)
