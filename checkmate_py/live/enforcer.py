"""Hold a step to its budget: make room before each call, and say so when there is none."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from .. import _torch
from ..budget import format_above, format_bytes
from ..costs import available, store
from ..errors import BudgetError, BudgetWarning
from ..notices import Notice, Warner
from ..offload.setting import Offload
from ..tracing.refusal import users_line
from . import similar
from .demands import Demand, FirstCall
from .devices import Cards
from .eviction import Evictor
from .ledger import Ledger
from .offloading import Offloading
from .traits import Traits
from .values import Value

Function = Callable[..., Any]
Key = tuple[Any, ...]

_CPU = torch.device("cpu")
_LITTLE = 1 / 16  # of the aim
_OF_WHAT_IS_FREE = 0.8  # the most that a first step aims at, which leaves room for fragments
_OWN_FRAGMENTS = 1.25  # what a large call may reserve, over what it holds
_SIMILAR = 1.25  # a step that needs no more than this times its aim is not taken for a larger one


@dataclass(frozen=True)
class Ceiling:
    """What a step is held to. It may not pass `most_bytes`. Until that is known, it aims at a
    `share` of what eager would hold, or without one at the least that it can do with, but not below
    `aim_bytes`. It then also stays within `total_bytes`, of which a CPU has `held_bytes` in use,
    and leaves the `coming_bytes` of the optimizer's state, as later steps will have to.

    `relieve` takes what a step lacks, and gives a higher ceiling if it could make room elsewhere.
    That is at most `relieved_bytes`.
    """

    most_bytes: float = math.inf
    share: float | None = None
    aim_bytes: int = 0
    on_overflow: Literal["raise", "warn"] = "raise"
    total_bytes: float = math.inf
    held_bytes: int = 0
    coming_bytes: int = 0
    relieve: Callable[[int], int | None] | None = None
    relieved_bytes: int = 0
    remark: str = ""  # for an error


@dataclass
class StepUsage:
    """What one step has come to.

    Attributes:
        floor_bytes: The most that it held with nothing left to drop.
        saved_bytes: All that autograd has saved, dropped or not.
        overrun: Why it first passed the budget, and at which line, if it did.
        is_strained: It dropped something that the nearest plan keeps.
        error: Makes the error that it raised, if it did.
    """

    peak_bytes: int = 0
    floor_bytes: int = 0
    saved_bytes: int = 0
    largest_bytes: int = 0
    overrun: tuple[str, str] | None = None
    is_strained: bool = False
    error: Callable[[], BudgetError] | None = None


@dataclass(eq=False)
class Mark:
    """Where the measuring of a stretch began, and the most that it had reached at any later one."""

    start_bytes: int
    top_bytes: int = 0


class Enforcer:
    """Holds one tape's steps to their ceiling, by dropping values before each call.

    `now` is the number of the value that the step has come to. While it `is_timing`, each kernel's
    best time is noted.
    """

    def __init__(
        self, cards: set[torch.device], values: Callable[[], Iterable[Value]], warner: Warner
    ) -> None:
        self.cards, self.ledger, self.evictor = Cards(cards), Ledger(bool(cards)), Evictor(values)
        self.offloading, self._values = Offloading(self.ledger), values
        self.warner, self.now, self.in_backward, self._top_bytes = warner, 0, False, 0
        self._marks: weakref.WeakSet[Mark] = weakref.WeakSet()
        self.restart(Ceiling())

    def restart(self, ceiling: Ceiling) -> None:
        self.ceiling, self.usage = ceiling, StepUsage()
        self._free_bytes = self._share_of(ceiling.total_bytes - ceiling.held_bytes)
        self.is_timing, self._aim = False, self._aim_now()

    def offload_to(self, offload: Offload | None) -> None:
        self.offloading.offload = offload
        self.evictor.before_drop = None if offload is None else self.offloading.spill

    def call(
        self, traits: Traits, key: Key, call: Function, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Demand]:
        demand = store.entries.get(key)
        if demand is None or not demand.is_sure:
            return self._first_call(traits, key, call, args, kwargs)
        self.make_room(self.counted(demand.total_bytes, demand.device))
        if not self.is_timing:
            return call(*args, **kwargs), demand
        start = time.perf_counter_ns()
        result = call(*args, **kwargs)
        demand.time_ns = min(demand.time_ns, time.perf_counter_ns() - start)
        return result, demand

    def counted(self, nbytes: int, device: torch.device) -> int:
        if device == _CPU:
            return 0 if self.ledger.on_card else nbytes
        if device not in self.cards.ready:
            self.turn_to(device)
        return nbytes

    def turn_to(self, card: torch.device) -> None:
        """cuBLAS's workspace for a new thread or stream comes out of this step's budget."""
        if not self.ledger.on_card:
            self.ledger.write_off(set())
            self.ledger.on_card = True
        if not self.in_backward:
            self.ledger.take(self.cards.warm_up(card))
            if self.ceiling.most_bytes == math.inf and not self.ceiling.aim_bytes:
                whole_bytes = available.on(card).whole_bytes
                left_bytes = self.ceiling.total_bytes - torch.cuda.memory_reserved(card)
                free_bytes = self.ledger.held_bytes + min(whole_bytes, left_bytes)
                self._free_bytes = min(self._free_bytes, self._share_of(free_bytes))

    def _share_of(self, free_bytes: float) -> float:
        """State that could not fit at all is the planner's to refuse, or to move."""
        coming_bytes = self.ceiling.coming_bytes if self.ceiling.coming_bytes < free_bytes else 0
        return _OF_WHAT_IS_FREE * (free_bytes - coming_bytes)

    def _first_call(
        self, traits: Traits, key: Key, call: Function, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Demand]:
        likeness = similar.Likeness.of(traits, key) if self.ledger.on_card else None
        if likeness and not self.is_timing and (demand := self._borrowed(likeness)):
            return call(*args, **kwargs), demand
        with _torch.modes_off():
            first = FirstCall(traits, args, kwargs)
        device = first.device
        least = self.counted(first.least_bytes, device)
        self.make_room(least, hoped := self.counted(first.safe_bytes, device))
        held = self.ledger.held_bytes
        may_copy = held + first.least_bytes + 2 * first.trial_bytes <= self.ceiling.most_bytes
        result, demand = first.run(partial(call, *args, **kwargs), may_copy)
        store.put(key, demand)
        if likeness and demand.is_sure:
            similar.note(likeness, demand)
        needed = self.counted(demand.total_bytes + (first.trial_bytes if may_copy else 0), device)
        if first.trial_bytes and not may_copy:  # it was not measured, so it has shown nothing
            needed = min(needed, hoped)
        if held + hoped > self._aim:
            self._reach_floor(held + needed)
        else:
            self.notice(held + needed, f"{traits.op} took far more than its like")
        return result, demand

    def _borrowed(self, likeness: similar.Likeness) -> Demand | None:
        """That of a larger call, if there is room for it with little or nothing dropped."""
        if (demand := similar.larger(likeness)) is None:
            return None
        needed_bytes = self.counted(demand.total_bytes, demand.device)
        self.make_room(0, needed_bytes if needed_bytes <= _LITTLE * self._aim else 0)
        if self.ledger.held_bytes + needed_bytes > self._aim:
            return None
        self._reach(self.ledger.held_bytes + needed_bytes)
        return demand

    def make_room(self, needed_bytes: int, hoped_bytes: int = 0) -> None:
        ledger, wanted = self.ledger, max(needed_bytes, hoped_bytes)
        if ledger.held_bytes + ledger.doubt_bytes + wanted > self._aim:
            ledger.read_allocator()
        if ledger.held_bytes + wanted > self._aim:
            self._aim = self._aim_now()
            if not self._free(wanted, partial(self._free_some, wanted)):
                self._reach_floor(ledger.held_bytes + needed_bytes)
        if wanted > _LITTLE * self._aim and self.cards.is_nearly_filled_by(self._aim):
            has_room = partial(self.cards.have_room, int(_OWN_FRAGMENTS * wanted))
            self._free_until(has_room, partial(self._free_some, 0))
        self._reach(ledger.held_bytes + needed_bytes)

    def _reach(self, held_bytes: int) -> None:
        ledger, usage = self.ledger, self.usage
        if held_bytes > usage.peak_bytes:
            usage.peak_bytes = held_bytes
        if held_bytes + ledger.shifted_bytes > self._top_bytes:
            self._top_bytes = held_bytes + ledger.shifted_bytes

    def room_bytes(self) -> float:
        """All that the step may take: its budget, or until that is known what the GPU has."""
        return min(self.ceiling.most_bytes, self._free_bytes)

    def most_room_bytes(self) -> float:
        """The same, if all the training state that can were to wait on the host."""
        return max(self.room_bytes(), self.ceiling.relieved_bytes)

    def has_room(self, nbytes: int) -> bool:
        """With nothing more dropped."""
        self.ledger.read_allocator()
        return self.ledger.held_bytes + nbytes <= self._aim

    def may_take(self, nbytes: int) -> bool:
        """Make what room can be made for a bound, and say whether that is within the budget."""
        self.make_room(0, nbytes)
        if fits := self.ledger.held_bytes + nbytes <= self.ceiling.most_bytes:
            held_bytes = self.ledger.held_bytes + nbytes
            (self._reach_floor if held_bytes > self._aim else self._reach)(held_bytes)
        return fits

    def drop_bundles(self, wanted_bytes: float = math.inf) -> bool:
        """Drop only what blocks have saved. Returns whether that has made this much room."""
        self.ledger.read_allocator()
        self._aim = self._aim_now()
        return self._free(wanted_bytes, partial(self.evictor.drop_bundle, self.now, True))

    def _free(self, wanted_bytes: float, free_some: Callable[[], bool]) -> bool:
        return self._free_until(
            lambda: self.ledger.held_bytes + wanted_bytes <= self._aim, free_some
        )

    def _free_until(self, has_room: Callable[[], bool], free_some: Callable[[], bool]) -> bool:
        ledger = self.ledger
        while not has_room():
            held_bytes = ledger.held_bytes
            if not free_some():
                return False
            ledger.read_allocator()
            ledger.shifted_bytes += held_bytes - ledger.held_bytes
        return True

    def _free_some(self, wanted_bytes: int) -> bool:
        if self.offloading.finish_store() or self.evictor.drop_bundle(self.now, False):
            return True
        if (dropped := self.evictor.drop_one(self.now)) is not None:
            self.usage.is_strained |= not (dropped.is_spare or dropped.is_bundle)
            return True
        is_needed = self.ledger.held_bytes + wanted_bytes > self.ceiling.most_bytes
        if is_needed and self.offloading.free_some(self._values()):
            self.usage.is_strained = True
            return True
        return False

    def mark(self) -> Mark:
        """Begin to measure a stretch of the step, as if nothing were dropped or made again."""
        self.ledger.read_allocator()
        for each in self._marks:
            each.top_bytes = max(each.top_bytes, self._top_bytes)
        self._top_bytes = self.ledger.held_bytes + self.ledger.shifted_bytes
        self._marks.add(mark := Mark(self._top_bytes))
        return mark

    def rise_since(self, mark: Mark) -> int:
        now_bytes = self.ledger.held_bytes + self.ledger.shifted_bytes
        return max(mark.top_bytes, self._top_bytes, now_bytes) - mark.start_bytes

    @contextlib.contextmanager
    def unmeasured(self) -> Iterator[None]:
        """For a rerun, which is no part of the stretch that is being measured."""
        ledger, top_bytes = self.ledger, self._top_bytes
        total_bytes = ledger.held_bytes + ledger.shifted_bytes
        yield
        ledger.shifted_bytes, self._top_bytes = total_bytes - ledger.held_bytes, top_bytes

    def undroppable_bytes(self) -> int:
        return self.ledger.held_bytes - self.evictor.droppable_bytes()

    def fixed_bytes(self) -> int:
        """What could not be dropped even if the user's Python let go of all that it holds."""
        self.ledger.read_allocator()
        return self.ledger.held_bytes - self.evictor.remakable_bytes()

    def notice(self, held_bytes: int, cause: str) -> None:
        """Memory has been taken with no room made for it."""
        usage = self.usage
        usage.peak_bytes = max(usage.peak_bytes, held_bytes)
        self._top_bytes = max(self._top_bytes, held_bytes + self.ledger.shifted_bytes)
        if held_bytes > self.ceiling.most_bytes and usage.overrun is None:
            usage.overrun = cause, users_line()

    def after_unwatched(self, name: str) -> None:
        self.ledger.read_allocator()
        self.notice(self.ledger.held_bytes, f"{name} took more than it had before")

    def warn_if_over(self) -> None:
        """Call it as forward or backward ends: by then the peak is known, and the thread is the
        user's own."""
        if self.usage.overrun is not None:
            (cause, line), peak = self.usage.overrun, self.usage.peak_bytes
            most = self.ceiling.most_bytes
            message = (
                f"checkmate_py: this step has taken {format_above(peak, most)}, which is over the"
                f" budget of {format_bytes(most)}: {cause}{line}."
            )
            self.warner.warn(Notice(BudgetWarning, f"over budget: {cause}", message, peak))

    def _reach_floor(self, held_bytes: int) -> None:
        if held_bytes > self.ceiling.most_bytes and self.ceiling.relieve is not None:
            held_bytes -= self._relieve(held_bytes - int(self.ceiling.most_bytes))
        usage, most = self.usage, self.ceiling.most_bytes
        usage.floor_bytes = max(usage.floor_bytes, held_bytes)
        if held_bytes > most and not self.in_backward and self.ceiling.on_overflow == "raise":
            host = ""
            if (offload := self.offloading.offload) is not None:
                share = format_bytes(offload.size) if offload.size is not None else "its share"
                host = f" and the host holding what it can of {share}"
            usage.error = partial(
                BudgetError,
                f"the budget of {format_bytes(most)} is too small: forward needs"
                f" {format_above(held_bytes, most)} ({held_bytes} bytes) with all dropped that can"
                f" be recomputed{host}{users_line()}. Backward may need more. Raise the budget,"
                f' use a smaller batch, or give "min" to learn what would do.{self.ceiling.remark}',
                held_bytes,
            )
            raise usage.error()
        self.notice(held_bytes, "nothing that can be recomputed was left to drop")

    def _relieve(self, lacking_bytes: int) -> int:
        """Gives how much the step itself holds less."""
        ledger, relieve = self.ledger, self.ceiling.relieve
        assert relieve is not None
        with _torch.modes_off(), _torch.function_modes_off(), ledger.beside_the_step():
            held_bytes, most_bytes = ledger.held_bytes, relieve(lacking_bytes)
        if most_bytes is not None:
            self.ceiling = replace(
                self.ceiling, most_bytes=max(most_bytes, self.ceiling.most_bytes)
            )
            self._aim = self._aim_now()
        return held_bytes - ledger.held_bytes

    def _aim_now(self) -> float:
        ceiling, usage = self.ceiling, self.usage
        if ceiling.most_bytes < math.inf:
            return ceiling.most_bytes
        if ceiling.share is not None:  # eager holds at least all that it saves
            return max(min(ceiling.share * usage.saved_bytes, self._free_bytes), usage.floor_bytes)
        if usage.floor_bytes <= _SIMILAR * ceiling.aim_bytes:
            return max(ceiling.aim_bytes, usage.floor_bytes)
        # Without room for about sqrt(n) values, the reruns would grow with the square of n.
        room = math.sqrt(usage.saved_bytes * usage.largest_bytes)
        return max(min(usage.floor_bytes + room, self._free_bytes), usage.floor_bytes)
