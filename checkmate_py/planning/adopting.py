"""Turn a stored plan into a solution for the step at hand, or say why it does not serve."""

import contextlib
from dataclasses import replace

from ..budget import Budget, format_bytes
from ..errors import BudgetError, InputError
from ..ir.sizes import Sizes
from ..passes.tiles import UnsuitedError
from ..stored.planfile import StoredPlan
from .fused import fused
from .prepared import Prepared
from .searching import Priced
from .solution import Solution
from .tiled import suited


class OtherStepError(InputError):
    """The stored plan is sound, but is for other operators or shapes."""


def adopt(stored: StoredPlan, wanted: Budget, prepared: Prepared, sizes: Sizes) -> Solution:
    """Simulate a stored plan again, with workspace measured anew unless it is sure to hold."""
    if stored.tiling is not None and prepared.mode == "graph":
        prepared = next(iter(suited(prepared, [stored.tiling])), prepared)
    if stored.fused is not None and prepared.mode == "graph":
        with contextlib.suppress(UnsuitedError):  # the fingerprint then differs
            prepared = fused(prepared, sizes, stored.costs, stored.fused)
    if stored.fingerprint != prepared.fingerprint(sizes):
        raise OtherStepError(
            f"{stored.origin} is for another graph: the operators, shapes, dtypes or device"
            " differ. Use it with the model, mode and inputs that it was made for"
        )
    table, prices = prepared.table, stored.prices
    same_kernels = stored.kernels == table.kernels_hash(sizes)
    may_differ = stored.fused is not None or table.chooses_by_trial()
    if not same_kernels or stored.environment != prepared.environment or may_differ:
        prices = replace(table.price(sizes, "estimate"), cost_ns=prices.cost_ns)
    if (link := stored.prices.link) is not None:
        capacity = prepared.offload.capacity_bytes(table.device) if prepared.offload else 0
        link = link._replace(capacity_bytes=capacity)
    is_as_stored, prices = prices is stored.prices, replace(prices, link=link)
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
    if not priced.fits_the_host(result):
        raise InputError(
            f"{stored.origin} offloads {format_bytes(result.host_peak)}, which is more than the"
            " host may take here. Give offload a larger size, or plan again"
        )
    if priced.prices == stored.prices and (budget == "min" or budget <= stored.budget_bytes):
        result = replace(result, lower_bound=min(stored.result.lower_bound, result.cost))
    plan = priced.solution(result, budget)
    return replace(plan, known_baseline=baseline) if is_as_stored else plan
