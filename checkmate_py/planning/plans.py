"""`plan`, which every entry point calls, and a `Planner` that calls it step after step."""

from dataclasses import replace

from ..errors import BehaviorWarning, SpeedWarning
from ..ir.sizes import Sizes
from ..notices import Notice, Warner
from . import automatic, progress
from .adopting import REWINDING_ADVICE
from .candidates import walk
from .job import Job
from .prepared import Prepared
from .request import Request
from .solution import Miss, Solution

_REWINDS = Notice(
    BehaviorWarning,
    "rewinds",
    "checkmate_py: this budget needs fused attention to be rerun with its dropout, which rewinds"
    " the card's generator for a moment. Give any other thread that draws on that card a generator"
    " of its own, or it may get numbers twice.",
)


def plan(prepared: Prepared, sizes: Sizes, request: Request) -> Solution | Miss:
    """Plan one step. It changes none of its arguments, and a warning is part of its answer.

    It only remembers work: measurements, rehearsals, compiled forms, and the cache's plans.
    """
    job = Job(prepared, sizes, request)
    found = automatic.plan(job) if request.wanted.auto else walk(job)
    if isinstance(found, Miss):
        could_rewind = request.mode != "graph" and prepared.can_rewind
        return found.advising(REWINDING_ADVICE) if could_rewind else found
    if found.prepared.step.rewinds:
        found = found.noting(_REWINDS)
    if request.fuse and not found.prepared.is_fused:
        why = "the given plan is not fused" if request.given else "no quicker fused step was found"
        why = why if job.fuses else "it runs live, and none of its layers has a graph that fits"
        message = f"checkmate_py runs this step unfused, since {why}."
        found = found.noting(Notice(SpeedWarning, "unfused", message))
    return found if request.given else replace(found, asked=request.solver)


class Planner:
    """Plans the steps of one module or limit, and hands on what each plan shows to the next.

    Its `request` is replaced after each plan, and never changed.
    """

    def __init__(self, request: Request, optimizer: object = None) -> None:
        self.request, self.warner = request.with_optimizer(optimizer), Warner()
        self.unread_optimizer, self.has_planned = optimizer, False

    def read_optimizer(self) -> None:
        """Call it before each step. Until the first, a checkpoint may give that its state."""
        if (optimizer := self.unread_optimizer) is not None:
            self.request, self.unread_optimizer = self.request.with_optimizer(optimizer), None

    def plan(self, prepared: Prepared, sizes: Sizes) -> Solution | Miss:
        with progress.shown(), self.warner.in_charge():
            found = plan(prepared, sizes, self.request)
        if isinstance(found, Solution):
            for notice in found.notices:
                self.warner.warn(notice)
            self.request, self.has_planned = self.request.after(prepared, found), True
        return found

    def lowest(self, prepared: Prepared, sizes: Sizes) -> Solution | Miss:
        """For a step that has begun, and so must go on although it misses the budget."""
        request = self.request.for_lowest(tiles=bool(self.request.known.tilings))
        with progress.shown(), self.warner.in_charge():
            return plan(prepared, sizes, request)
