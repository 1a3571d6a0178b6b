"""Hold a backward with `retain_graph=True`, and those that follow it, to the budget.

What forward saved stays only if there is room for it. Otherwise the first backward frees it as it
goes, and each later one runs forward again. A later backward is like a later micro-batch: it may
come on top of the gradients that the earlier ones left, but only if no plan fits beside those.
"""

from ..budget import format_bytes
from ..errors import BudgetError
from ..planning.holdings import Holdings
from ..planning.ladder import Ladder
from .claim import Claim

_ADVICE = 'Raise the budget, sum the losses for one backward, or give mode="live".'


def may_keep_saved(claim: Claim, room_bytes: int, budget_bytes: int) -> bool:
    """For a backward from what forward saved. Raises if a later one could fit in neither way."""
    own, ladder = claim.holdings, claim.ladder
    claim.gradients_left |= own.gradient_bytes
    fits = claim.peak_bytes + own.retaining_bytes <= room_bytes
    if claim.obstacle:
        if not fits:
            raise _cannot_give_up(claim, budget_bytes)
        return True
    if claim.room_bytes is not None:
        if not fits and ladder.fitting(claim.room_bytes, claim.need_again) is None:
            missing_bytes = ladder.least_bytes(claim.need_again) - claim.room_bytes
            raise _error(budget_bytes, budget_bytes + missing_bytes, _ADVICE)
        return fits
    if not fits:
        plan_again(claim, ladder, budget_bytes)
        return False
    later_bytes = own.peak_bytes + own.retaining_bytes + claim.accumulated_bytes
    return later_bytes <= room_bytes or _beside_gradients(claim, ladder, budget_bytes) is None


def plan_again(claim: Claim, ladder: Ladder, budget_bytes: int) -> Holdings:
    """The plan for a step's only forward, where its backward begins by running it again."""
    rung = _beside_gradients(claim, ladder, budget_bytes)
    if rung := rung or ladder.fitting(budget_bytes, claim.need_again_alone):
        return rung
    raise _error(budget_bytes, ladder.least_bytes(claim.need_again_alone), _ADVICE)


def plan_keeping(claim: Claim, budget_bytes: int) -> Holdings | None:
    """The plan for a forward that cannot run again, and so keeps what it saved throughout."""
    left_bytes = 0 if claim.plan.room else sum(claim.holdings.gradient_bytes.values())
    rung = claim.ladder.fitting(budget_bytes - left_bytes, peak_bytes_retained)
    return rung or claim.ladder.fitting(budget_bytes, peak_bytes_retained)


def peak_bytes_retained(rung: Holdings) -> int:
    return rung.solution.peak_bytes + rung.retaining_bytes


def _beside_gradients(claim: Claim, ladder: Ladder, budget_bytes: int) -> Holdings | None:
    return ladder.fitting(budget_bytes - claim.accumulated_bytes, claim.need_again_alone)


def _cannot_give_up(claim: Claim, budget_bytes: int) -> BudgetError:
    why = f"Its forward must keep what it saved, since {claim.obstacle}."
    if claim.room_bytes is not None:
        missing_bytes = claim.peak_bytes + claim.holdings.retaining_bytes - claim.room_bytes
        return _error(budget_bytes, budget_bytes + missing_bytes, f"{why} {_ADVICE}")
    if claim.ladder.fitting(budget_bytes, peak_bytes_retained) is None:
        needed_bytes = claim.ladder.least_bytes(peak_bytes_retained)
        return _error(budget_bytes, needed_bytes, f"{why} {_ADVICE}")
    advice = f"{why} Run the step again, and it is planned for that."
    return _error(budget_bytes, peak_bytes_retained(claim.holdings), advice)


def _error(budget_bytes: int, needed_bytes: int, advice: str) -> BudgetError:
    message = (
        f"with retain_graph=True this step needs {format_bytes(needed_bytes)} ({needed_bytes}"
        f" bytes), which is over the budget of {format_bytes(budget_bytes)}. {advice}"
    )
    return BudgetError(message, needed_bytes, False)
