"""The candidates that take a stored plan: the one that was given, and those in the cache."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..budget import format_bytes
from ..capture.known import Branch
from ..errors import InputError, StoredPlanWarning
from ..notices import Notice
from ..passes.tiles import UnsuitedError
from ..stored import cache, planfile
from ..stored.planfile import StoredPlan
from .fused import fused
from .job import Job
from .prepared import Prepared
from .search import Priced
from .solution import Miss, Solution
from .tiled import suited

REWINDING_ADVICE = (
    'mode="graph" lets fused attention be rerun with its dropout, which needs less memory.'
    " No other thread may then draw from the card's generator."
)


@dataclass(frozen=True)
class _OtherStep(Miss):
    """The stored plan is sound, but is for other operators or shapes."""


def replaced(what: str, why: str) -> Notice:
    return Notice(StoredPlanWarning, f"replaces {what}", f"checkmate_py replaces {what}: {why}")


def given(job: Job) -> Solution | Miss:
    """A miss that has a peak is the last word. Raises if the plan was never one for this step."""
    stored, prepared = job.request.given, job.prepared
    assert stored is not None
    if not stored.result.schedule:
        return Miss("the given plan holds only a budget.")
    found = _adopt(stored, job)
    if isinstance(found, Solution):
        if job.request.mode == "graph" or not found.prepared.step.rewinds:
            return found
        return _replacing("the given plan", REWINDING_ADVICE)
    if prepared.mode == "live":  # the step has already run, so it is too late to refuse
        return _replacing("the given plan", found.reason)
    budget = job.request.wanted.resolve(stored.baseline_peak_bytes)
    if stored.may_be_stale and (budget == "min" or stored.result.peak <= budget):
        return _replacing("a plan from an earlier release", found.reason)
    if isinstance(found, _OtherStep) and isinstance(prepared.eager, Branch):
        why = "this model runs other operators for a padded batch than for a full one."
        return _replacing(stored.origin, why)
    if found.peak_bytes is None:
        raise InputError(found.reason)
    return found


def cached(job: Job) -> Solution | Miss:
    for path in (_entry(job, form) for form in job.whole_forms()):
        if os.path.exists(path):  # unlike Path.exists, it does not raise on an unreadable folder
            try:
                found = _adopt(planfile.read(path), job)
            except InputError as error:
                found = Miss(str(error))
            return _replacing("a cached plan", found.reason) if isinstance(found, Miss) else found
    return Miss("the cache has no plan for this step.")


def cache_plan(job: Job, plan: Solution) -> Solution:
    """Ranks that share the folder need no lock: each writes a whole, valid plan."""
    form = next(each for each in job.whole_forms() if each.eager is plan.prepared.eager)
    try:
        planfile.write(plan.stored(), _entry(job, form))
    except InputError as error:
        message = f"checkmate_py could not cache its plan: {error}"
        return plan.noting(Notice(StoredPlanWarning, "cannot cache", message))
    return plan


def _entry(job: Job, form: Prepared) -> Path:
    request, sizes, offload = job.request, job.sizes, form.offload
    assert request.cache_dir is not None
    host_bytes = None if offload is None else offload.capacity_bytes(form.table.device)
    key = cache.Key(
        form.fingerprint(sizes), form.table.kernels_hash(sizes), form.environment, request.wanted,
        request.solver, request.costs, request.time_limit, request.seed, job.may_tile,
        request.exact, job.fuses, host_bytes, job.may_rewind,
    )  # fmt: skip
    return request.cache_dir / key.file_name


def _replacing(what: str, why: str) -> Miss:
    return Miss(why, notices=(replaced(what, why),))


def _form_for(stored: StoredPlan, whole: Prepared, job: Job) -> Prepared | None:
    """`whole` with the stored plan's tiles and groups, if that is the step that it was made for."""
    form = whole
    if stored.tiling is not None and whole.mode == "graph":
        form = next(iter(suited(whole, [stored.tiling])), whole)
    if stored.fused is not None and whole.mode == "graph":
        with contextlib.suppress(UnsuitedError):  # the fingerprint then differs
            form = fused(form, job.sizes, stored.costs, stored.fused)
    return form if stored.fingerprint == form.fingerprint(job.sizes) else None


def _adopt(stored: StoredPlan, job: Job) -> Solution | Miss:
    """Simulate a stored plan again, with workspace measured anew unless it is sure to hold."""
    forms = (_form_for(stored, whole, job) for whole in job.whole_forms(even_if_barred=True))
    sizes, prepared = job.sizes, next(filter(None, forms), None)
    if prepared is None:
        return _OtherStep(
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
        return Miss(f"{stored.origin} is damaged: {error}")
    is_another_steps = stored.kernels and not same_kernels
    baseline = (
        max(prepared.baseline_memory(sizes)) if is_another_steps else stored.baseline_peak_bytes
    )
    budget = job.request.wanted.resolve(baseline)
    if budget != "min" and result.peak > budget:
        return Miss(
            f"the budget of {format_bytes(budget)} is not met by {stored.origin}, whose peak here"
            f" is {format_bytes(result.peak)} ({result.peak} bytes). Raise it, or plan again",
            result.peak,
        )
    if not priced.fits_the_host(result):
        return Miss(
            f"{stored.origin} offloads {format_bytes(result.host_peak)}, which is more than the"
            " host may take here. Give offload a larger size, or plan again"
        )
    if priced.prices == stored.prices and (budget == "min" or budget <= stored.budget_bytes):
        result = replace(result, lower_bound=min(stored.result.lower_bound, result.cost))
    plan = priced.solution(result, budget)
    return replace(plan, known_baseline=baseline) if is_as_stored else plan
