"""Decide which live steps to plan for, plan them, and keep the guides that result."""

import contextlib
import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..budget import format_above, format_bytes
from ..costs.optimizer import Needs
from ..errors import BudgetWarning
from ..ir.sizes import Sizes
from ..notices import Notice
from ..offload.setting import Offload
from ..planning.plans import Planner
from ..planning.solution import Miss, Solution, or_raise
from ..stored.planfile import LIVE_IN_TILES, LIVE_WITH_BLOCKS
from .enforcer import Ceiling, Enforcer, StepUsage
from .guide import Guide
from .profiles import Profiles
from .step import LiveStep

_MOST_GUIDES = 16
_RECENT_STEPS = 64
_OFTEN = 4  # a step with blocks is planned if it was twice among so many
_PLANS_WITHOUT_WAITING = 3
_ALIKE = 1.05  # the most by which eager's peaks differ in two records of one step
_WATCHING_NS = 150_000  # what an operator gains by leaving a CPU's tape, rewrites included
_MOST_TRIES = 5  # for a share's size, on the tape, with blocks, without them, and with tiles


class Adviser:
    """Decides which of a limit's steps to plan for, and keeps the guides that result.

    The first step is planned for, and so is one that comes again or that no guide suits. After
    a few plans, each waits twice as many steps as the one before.

    Attributes:
        guides: The last used comes first.
        solution: The one last made or followed.
        warner: Gives the warnings of the limit's steps.
        steps: How many have ended since this was last set to zero.
        was_exact: The last step gave eager's bits. It may have followed no plan.
        relieve: As in `Ceiling`.
        has_only_tried: The last step was a trial, so the next has yet to measure its layers.
    """

    def __init__(self, planner: Planner) -> None:
        self.planner, self.warner, self.wants_record = planner, planner.warner, True
        request = planner.request
        has_blocks = request.given is None or request.given.fingerprint.startswith(LIVE_WITH_BLOCKS)
        if request.given is not None and request.given.fingerprint.startswith(LIVE_IN_TILES):
            planner.request = request.with_tiles()
        self.profiles = Profiles(planner, has_blocks)
        self.guides: list[Guide] = []
        self.solution: Solution | None = None
        self._on_tape: Solution | None = None  # of the last planned step that stayed there
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_STEPS)
        self._plans, self._steps_to_wait, self._is_first = 0, 0, True
        self._has_left = self.has_only_tried = False
        self._lock, self.steps, self.was_exact = threading.RLock(), 0, True
        self.relieve: Callable[[int], int | None] | None = None

    def plan_again(self) -> None:
        """The budget has changed."""
        with self._lock:
            self.guides, self._plans, self._steps_to_wait, self.steps = [], 0, 0, 0
            self._on_tape = None
            self.wants_record = self._is_first = True
            self.profiles.fit_to(self.ceiling().most_bytes)

    def forget_blocks(self) -> None:
        """Their modules get their weights in another way from now on."""
        self.profiles.forget_all()
        self._has_left = False

    def ceiling(self) -> Ceiling:
        if self.relieve is None:
            return self._ceiling()
        hosted = self.planner.request.hosted
        most_bytes = hosted.most_step_bytes if hosted else 0
        return replace(
            self._ceiling(),
            relieve=self.relieve,
            relieved_bytes=most_bytes,
            remark=f" {hosted.remark}" if hosted else "",
        )

    def _ceiling(self) -> Ceiling:
        budget, last = self.planner.request.wanted, self.solution
        if budget.size is not None:
            return Ceiling(budget.size)
        if budget.share is not None:
            return Ceiling(share=float(budget.share))
        if budget.auto and last is not None:  # it has headroom, so a step may still get through
            return Ceiling(last.budget_bytes, on_overflow="raise" if budget.total else "warn")
        if budget.auto:
            needs = self.planner.request.optimizer or Needs("", (), ())
            return Ceiling(
                total_bytes=budget.total or math.inf,
                held_bytes=self.planner.request.weight_bytes + needs.held_bytes,
                coming_bytes=sum(needs.state),
            )
        lowest = (min(each.solution.peak_bytes, each.solution.budget_bytes) for each in self.guides)
        return Ceiling(aim_bytes=max(lowest, default=0))

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """The step inside will be undone. So it raises if it cannot fit, and warns of no excess.
        Its own audit would stop the capture of a layer."""
        takes_graphs, self.profiles.for_graphs = self.profiles.for_graphs, False
        try:
            with self._excusing():
                yield
        finally:
            self.wants_record = self._is_first = True
            self.profiles.for_graphs = takes_graphs
            self.has_only_tried = self.profiles.for_speed
        self._raise_if_refused()

    def try_out(self, step: Callable[[], None]) -> None:
        """Run a `step` that undoes itself, until it has the plan that later ones would follow. If
        it cannot fit, this raises and keeps no plan."""
        try:
            with self._excusing():
                for _ in range(_MOST_TRIES):
                    was_a_share = self.planner.request.wanted.share is not None
                    step()
                    if was_a_share and self.guides and self.guides[0].refusal:
                        self.plan_again()  # only with a size can a wide result be put off
                    if not self.wants_record:
                        break
            self._raise_if_refused()
        except BaseException:
            self.solution = None
            self.plan_again()
            raise
        self.steps = 0

    @contextlib.contextmanager
    def _excusing(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "checkmate_py: this (first )?step has taken")
                yield
        finally:
            self.warner.forget(BudgetWarning)

    def _raise_if_refused(self) -> None:
        if self.guides and (refusal := self.guides[0].refusal):
            raise refusal.error()

    def learn(self, step: LiveStep, enforcer: Enforcer) -> None:
        """A step has ended."""
        usage = enforcer.usage
        with self._lock:
            guide, signature = step.match, (step.signature, step.backward)
            self._steps_to_wait, self.has_only_tried = self._steps_to_wait - 1, False
            self.steps, self.was_exact = self.steps + 1, step.is_exact
            if guide is None:
                comes_again = signature in self._recent
                if step.has_left_the_tape:  # another step's plan serves it about as well
                    comes_again = [*self._recent][-_OFTEN:].count(signature) > 1
                is_wanted = self._is_first or comes_again or usage.is_strained
                self._recent.append(signature)
                self.wants_record = is_wanted and self._steps_to_wait <= 0
                if self.wants_record and step.record is not None:
                    guide = self._plan(step, usage, enforcer.offloading.offload)
                    if guide and not enforcer.ledger.on_card:
                        self._weigh_the_graphs(step, guide)
            if guide is not None:
                others = (each for each in self.guides if each is not guide)
                self.guides, self.solution = [guide, *others][:_MOST_GUIDES], guide.solution
                self.wants_record = self._is_first = bool(guide.refusal) and (
                    self._breaks_up(step) or self._turns_to_tiles(step, usage)
                )
            if self._is_ready(step):
                self.wants_record = self._is_first = self._has_left = True
            last = self.solution
            if last and self.planner.request.budget.is_min and usage.peak_bytes > last.budget_bytes:
                # "min" is the least that the step could do with.
                self.solution = replace(last, budget_bytes=usage.peak_bytes)

    def _is_ready(self, step: LiveStep) -> bool:
        """Whether the next step is the first that may leave the tape, and so needs its own plan."""
        most_bytes = self.ceiling().most_bytes  # a share has only now become bytes
        for each in step.profiles:
            each.fits &= each.needed_bytes <= most_bytes
        is_ready = any(each.fits and each.is_steady and each.after_bytes for each in step.profiles)
        return is_ready and step.spares_the_host and not self._has_left

    def _weigh_the_graphs(self, step: LiveStep, guide: Guide) -> None:
        """Layers go back on a CPU's tape if its finer plan gains more than watching them costs."""
        coarse = guide.solution
        if not step.has_left_the_tape:
            self._on_tape = coarse if guide.fits else None
        elif (fine := self._on_tape) is not None and step.is_exact:
            sizes = fine.baseline_peak_bytes, coarse.baseline_peak_bytes
            calls = len(fine.prepared.step.calls) - len(coarse.prepared.step.calls)
            gain_ns = (coarse.overhead - fine.overhead) * fine.result.cost / (1 + fine.overhead)
            if max(sizes) <= _ALIKE * min(sizes) and gain_ns > max(calls, 1) * _WATCHING_NS:
                self.profiles.no_exact_graphs = "the tape's finer plan is faster"

    def _breaks_up(self, step: LiveStep) -> bool:
        """The step has passed the budget with these blocks, as any plan would. Put those back on
        the tape that can be. Gives whether that changes anything: a layer that was only measured
        has been on the tape already."""
        needless = [each for each in step.profiles if not each.is_opaque]
        for each in needless:
            each.fits = False
        return not {each.profile for each in step.stretches}.issuperset(needless)

    def _turns_to_tiles(self, step: LiveStep, usage: StepUsage) -> bool:
        """No exact plan has fitted. Give tiles to the larger layers, if they could gain enough."""
        request, over_bytes = self.planner.request, usage.peak_bytes - self.ceiling().most_bytes
        if request.exact or request.known.needs_tiles or step.layer_bytes <= over_bytes:
            return False
        self.planner.request = request.with_tiles()
        return True

    def _plan(self, step: LiveStep, usage: StepUsage, offload: Offload | None) -> Guide | None:
        planner, record, sizes = self.planner, step.record, Sizes()
        assert record is not None
        unread = [each for each in step.alive() if each.saves]
        needs_tiles = planner.request.known.needs_tiles
        recorded = record.finish(unread, offload, step.on_tape, step.no_graph, needs_tiles)
        given = planner.request.given
        if given and self._is_ready(step) and given.fingerprint != recorded.fingerprint(sizes):
            return None  # it may be that of the next step, whose blocks are off the tape
        hosted, layouts = planner.request.hosted, recorded.step.sources
        trained_bytes = sum(sizes(layouts[each].layout.nbytes) for each in recorded.step.trained)
        self.profiles.gradient_bytes = max(
            trained_bytes - (hosted.gradient_bytes if hosted else 0), 0
        )
        self._plans += 1
        self._steps_to_wait = 2 ** max(self._plans - _PLANS_WITHOUT_WAITING, 0) - 1
        if was_a_share := planner.request.wanted.share is not None:
            planner.request = planner.request.with_baseline(max(recorded.baseline_memory(sizes)))
        miss = None
        if isinstance(solution := planner.plan(recorded, sizes), Miss):
            miss, lowest = replace(solution, lowest=None), or_raise(planner.lowest(recorded, sizes))
            least_bytes = min(lowest.peak_bytes, usage.peak_bytes)  # the step has run in that
            solution = replace(lowest, budget_bytes=planner.request.wanted.size or least_bytes)
        is_over = usage.peak_bytes > solution.budget_bytes
        if was_a_share and is_over:
            may_tile = not planner.request.exact and step.layer_bytes > solution.budget_bytes
            outlook = "Later steps try tiles" if may_tile else "No plan meets it"
            taken = format_above(usage.peak_bytes, solution.budget_bytes)
            message = (
                f"checkmate_py: this first step has taken {taken}, and"
                f" shows that the budget comes to {format_bytes(solution.budget_bytes)}, so it was"
                f" over it. {outlook if miss else 'Later steps will not be'}."
            )
            self.warner.warn(Notice(BudgetWarning, "first step", message))
        # A plan reruns only in backward, so a forward that takes gradients may go lower with none.
        may_go_lower = step.has_inner_backward and planner.request.budget.is_min
        if is_beaten := may_go_lower and usage.peak_bytes < solution.peak_bytes:
            solution = replace(solution, budget_bytes=usage.floor_bytes or usage.peak_bytes)
        guide = Guide.of(solution, record, step.base, step.trail, step.backward)
        if miss is not None and hosted is not None:
            miss = miss.advising(hosted.remark)
        guide.fits, guide.refusal = miss is None and not is_beaten, miss if is_over else None
        return guide
