"""Hold all the forwards of a module that come before one backward to one budget.

Nothing says how many are coming, so one that finds too little room makes the earlier ones give up
what they saved. Their backward then begins with a second forward, by a plan for the room that it
has. Once a step has shown how many there are, each takes an equal part if that is quicker.
"""

import weakref
from collections import deque
from operator import attrgetter
from typing import NamedTuple

from ..budget import Budget, format_bytes
from ..errors import BudgetError
from ..planning.holdings import Holdings
from ..planning.ladder import Ladder, Need
from ..planning.solution import Solution
from . import retaining
from .claim import Claim

_STEPS_REMEMBERED = 2  # those of a GAN's discriminator take turns
_PEAK: Need = attrgetter("peak_bytes")


class Turn(NamedTuple):
    """The plan for one backward, the bytes it may take, and whether what forward saved must go."""

    solution: Solution
    room_bytes: int
    frees_saved: bool


class Pending:
    """The forwards of one module, on one thread, that await their backward.

    A step is the forwards since the last backward. What an earlier one saved counts too, since that
    can be given up. Under "min" each keeps its own plan, and gives up all that is worth it. A share
    is for each forward, so none makes room for another.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget, self._budget_bytes = budget, 0
        self._claims: list[weakref.ref[Claim]] = []  # the oldest comes first
        self._turned = 0  # how many have had a backward since the last forward
        self._counts = deque([1], maxlen=_STEPS_REMEMBERED)  # of forwards, in the last steps
        self._has_retained = False

    def admit(self, claim: Claim, budget_bytes: int) -> None:
        """Choose the plan for a forward and make room for it. If it raises, nothing is given up."""
        self._budget_bytes = budget_bytes
        if self._has_retained and claim.obstacle:
            claim.take(retaining.plan_keeping(claim, budget_bytes) or claim.holdings)
        if self._budget.share is not None:
            return
        earlier, count = self._of_this_step(), max(self._counts)
        if count > 1 and not self._budget.is_min:
            claim.take(self._for_each_of(count, claim))
        if earlier and not self._budget.is_min:
            self._join(claim, earlier)
        if self._claims:
            self._make_room(claim, self._left_beside(claim))
        self._claims.append(weakref.ref(claim))

    def before_backward(self, claim: Claim, retains: bool) -> None:
        """A forward from before the step joins it now, and may have to give up what it saved."""
        if not (claim.is_counted or self._budget.is_min):
            claim.room_bytes = None
            if others := [each for each in self._alive() if each.is_counted]:
                self._divide([claim, *others])
            if claim not in self._alive():
                self._claims.insert(0, weakref.ref(claim))
            claim.is_counted = True
        self._turned += not claim.has_turned
        claim.has_turned = True
        claim.is_retained |= retains

    def must_fit(self, claim: Claim) -> bool:
        """Whether a backward that runs forward again is refused if it cannot keep to the budget."""
        if self._budget.is_min or claim.is_packed:
            return False
        return claim.is_retained or claim.room_bytes is not None

    def turn(self, claim: Claim, retains: bool) -> Turn:
        """Make room for a backward from what forward saved."""
        room_bytes = self._room(claim)
        if len(self._claims) > 1 or not claim.is_counted:
            room_bytes -= self._make_room(claim, self._left_beside(claim))
        if not retains or claim.is_packed:
            return Turn(claim.solution, room_bytes, False)
        if self._budget.is_min:
            fits = retaining.peak_bytes_retained(claim.holdings) <= room_bytes
            return Turn(claim.solution, room_bytes, not (fits or claim.obstacle))
        self._has_retained = True
        keeps = retaining.may_keep_saved(claim, room_bytes, self._budget_bytes)
        return Turn(claim.solution, room_bytes, not keeps)

    def turn_again(self, claim: Claim, plan: Solution) -> Turn:
        """Make room for a backward that runs forward again, by `plan` or by a tighter one."""
        room_bytes = self._room(claim)
        if claim.room_bytes is not None:
            rung = self._fitting(claim.ladder_for(plan), room_bytes, claim.need_again, claim)
            kept_bytes = self._make_room(claim, room_bytes - claim.need_again(rung))
            return Turn(rung.solution, room_bytes - kept_bytes, True)
        room_bytes -= self._make_room(claim, 0)
        if self.must_fit(claim):
            rung = retaining.plan_again(claim, claim.ladder_for(plan), self._budget_bytes)
            taken_bytes = claim.need_again_alone(rung) + claim.accumulated_bytes
            claim.gradients_left |= rung.gradient_bytes
            return Turn(rung.solution, room_bytes, taken_bytes + claim.saved_bytes > room_bytes)
        if plan is claim.plan and not self._budget.is_min:  # it is too late to refuse this one
            ladder, need = claim.ladder, claim.need_again_alone
            plan = (ladder.fitting(room_bytes, need, is_needed=False) or ladder.top).solution
        return Turn(plan, room_bytes, self._budget.is_min and not claim.is_packed)

    def _alive(self) -> list[Claim]:
        return [claim for each in self._claims if (claim := each()) is not None and claim.has_run]

    def _of_this_step(self) -> list[Claim]:
        """A backward since the last forward has ended the step before."""
        claims = self._alive()
        if self._turned:
            self._counts.append(self._turned)
            self._turned = 0
            for each in claims:
                each.is_counted = False
        if not claims:
            self._claims = []
            return []
        claims = [each for each in claims if each.is_counted or each.spare_bytes]
        self._claims = list(map(weakref.ref, claims))
        return [each for each in claims if each.is_counted]

    def _for_each_of(self, count: int, claim: Claim) -> Holdings:
        """The plan for each of so many forwards: one that all can keep to, if that is quicker."""
        ladder, top = claim.ladder, claim.ladder.top
        room_bytes = self._budget_bytes - sum(top.gradient_bytes.values())
        least_bytes = sum(top.output_bytes.values()) + top.lasting_bytes
        if top.peak_bytes + (count - 1) * (least_bytes + top.saved_bytes) <= room_bytes:
            return top
        equal = ladder.fitting(room_bytes // count, _PEAK, is_needed=claim.obstacle is not None)
        again = ladder.in_hand(room_bytes - (count - 1) * least_bytes, _peak_bytes_again)
        if equal is None or again is None or claim.obstacle:
            return equal or top
        overhead = again.solution.overhead + again.forward_share * (count - 1) / count
        return equal if equal.solution.overhead < overhead else top

    def _join(self, claim: Claim, earlier: list[Claim]) -> None:
        """A forward in eval mode seldom has a backward, so it is no reason to refuse another."""
        chosen = claim.holdings
        try:
            self._divide([*earlier, claim], new=claim)
        except BudgetError:
            training = [each for each in earlier if each.is_training]
            if len(training) == len(earlier):
                if claim.obstacle:  # so that the next try begins with room for them all
                    self._counts.append(len(earlier) + 1)
                raise
            for each in earlier:
                each.is_counted = each.is_training
            claim.take(chosen)
            if training:
                self._join(claim, training)

    def _divide(self, claims: list[Claim], new: Claim | None = None) -> None:
        """Give each its room, and see that its backward fits in whatever order they come."""
        gradients: dict[int, int] = {}
        for each in claims:
            gradients |= each.gradient_bytes
        least = {each: each.least_bytes for each in claims}
        free_bytes = self._budget_bytes - sum(gradients.values()) - sum(least.values())
        if new is not None and new.holdings.peak_bytes > (room_bytes := free_bytes + least[new]):
            need = _PEAK if new.obstacle else _peak_bytes_again
            new.take(self._fitting(new.ladder, room_bytes, need, new, len(claims)))
            least[new] = new.least_bytes
            free_bytes = room_bytes - least[new]
        rooms = {each: free_bytes + least[each] for each in claims}
        self._check(rooms)
        for each, room_bytes in rooms.items():
            each.room_bytes = room_bytes
            if each.holdings.peak_bytes > room_bytes and not each.obstacle:
                each.give_up_saved()

    def _check(self, rooms: dict[Claim, int]) -> None:
        """Unless all can keep what they saved, any may have to give it up, and so needs a plan."""
        waiting = {each: room for each, room in rooms.items() if not each.has_turned}
        spare_bytes = sum(each.spare_bytes for each in {*self._alive(), *rooms})
        all_can_keep = all(
            each.holds_saved and each.holdings.peak_bytes + spare_bytes - each.spare_bytes <= room
            for each, room in waiting.items()
        )
        for each, room_bytes in waiting.items():
            if each.obstacle and each.holdings.peak_bytes > room_bytes:
                raise self._error(each.holdings.peak_bytes - room_bytes, each, len(rooms))
            if not (each.obstacle or all_can_keep):
                self._fitting(each.ladder, room_bytes, each.need_again, each, len(rooms))

    def _room(self, claim: Claim) -> int:
        return self._budget_bytes if claim.room_bytes is None else claim.room_bytes

    def _left_beside(self, claim: Claim) -> int:
        return 0 if self._budget.is_min else self._room(claim) - claim.peak_bytes

    def _make_room(self, claim: Claim, left_bytes: int) -> int:
        """Have the others give up what they saved beyond `left_bytes`. Returns what they keep."""
        others = {each: each.spare_bytes for each in self._alive() if each is not claim}
        kept_bytes = sum(others.values())
        for each, spare_bytes in others.items():
            if spare_bytes and kept_bytes > left_bytes and self._gains_by_giving_up(each):
                each.give_up_saved()
                kept_bytes -= spare_bytes
        return kept_bytes

    def _gains_by_giving_up(self, claim: Claim) -> bool:
        """A second forward has its own cost, which may be more than the little that "min" saves."""
        own = claim.holdings
        return not self._budget.is_min or claim.need_again(own) < own.peak_bytes + own.saved_bytes

    def _fitting(
        self, ladder: Ladder, room_bytes: int, need: Need, claim: Claim, count: int | None = None
    ) -> Holdings:
        if (rung := ladder.fitting(room_bytes, need)) is None:
            count = count or sum(each.is_counted for each in self._alive())
            raise self._error(ladder.least_bytes(need) - room_bytes, claim, count)
        return rung

    def _error(self, missing_bytes: int, claim: Claim, count: int) -> BudgetError:
        needed = self._budget_bytes + missing_bytes
        message = (
            f"the budget of {format_bytes(self._budget_bytes)} covers all the forwards that come"
            f" before one backward, and these {count} need {format_bytes(needed)} ({needed} bytes)."
        )
        if claim.obstacle:
            message += (
                f" One cannot give up what it saved, since {claim.obstacle}. If the step is run"
                " again, each is planned for its part."
            )
        message += (
            " Raise the budget, or give a share, which is for each forward. Put a forward that has"
            " no backward under torch.no_grad()."
        )
        return BudgetError(message, needed, False)


def _peak_bytes_again(rung: Holdings) -> int:
    return rung.peak_bytes_again(rung.pieces)
