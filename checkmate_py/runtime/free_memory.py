"""What a step under an "auto" budget must watch for, since it has all of the free memory."""

import weakref

import torch
from torch import Tensor

from .. import _torch
from ..errors import BudgetWarning
from ..notices import Notice, Warner
from ..planning.room import Room
from ..planning.solution import Solution
from .chain import Execution

_MOST_CLEARINGS = 256  # in case no optimizer ever steps
_SECOND_FORWARD = Notice(
    BudgetWarning,
    "second forward",
    'checkmate_py: "auto" gave one step all the free memory, and this forward begins while'
    " another awaits its backward under a budget of its own, so it may run out. Make both"
    " calls in one module's forward and plan that, or give each a size.",
)

_waiting: weakref.WeakKeyDictionary[Execution, int] = weakref.WeakKeyDictionary()  # their peaks
# The weights' versions when a room was first used, and how many steps have cleared the cache since.
_clearings: weakref.WeakKeyDictionary[Room, tuple[int, int]] = weakref.WeakKeyDictionary()


def admit(
    execution: Execution, solution: Solution, plan: Solution, sources: list[Tensor], warner: Warner
) -> None:
    """`execution` runs by `solution`, and `plan` is the one that was made for the whole room."""
    room = plan.room
    assert room is not None
    others = (peak for each, peak in list(_waiting.items()) if each.competes_with(execution))
    if (beside := sum(others)) and beside + solution.peak_bytes > plan.budget_bytes:
        warner.warn(_SECOND_FORWARD)
    _waiting[execution] = solution.peak_bytes
    # The optimizer's state comes at its first step, and stays. In a large cached segment it would
    # keep the whole segment from ever being given back, so until then backward leaves none cached.
    first, count = _clearings.get(room, (None, 0))
    if execution.device.type == "cuda" and count < _MOST_CLEARINGS:
        now = sum(_torch.versions([sources[each] for each in solution.prepared.step.trained]))
        has_stepped = first not in (None, now) or torch.cuda.is_current_stream_capturing()
        _clearings[room] = now, _MOST_CLEARINGS if has_stepped else count + 1
        execution.after_backward = None if has_stepped else torch.cuda.empty_cache
