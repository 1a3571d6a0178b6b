"""One step on a tape, from its first operator to the end of a backward, and the plan it follows."""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from . import remaking
from .enforcer import Enforcer
from .guide import Guide
from .offloading import PlannedStores
from .profiles import Profile
from .record import Record
from .scopes import ModulePosition
from .thinning import Thinning
from .values import Value


class LiveStep:
    """Numbers one step's values, and decides which of them to keep. While it is the very step that
    a guide was made for, it does as that says. Otherwise it keeps all that fits, and the nearest
    guide only says what to drop first.

    Attributes:
        base: The number of its first value.
        match: The guide for which it has been the same step so far.
        opening: Dies when autograd lets go of the first forward. None until something is saved.
        drops_spare: Drop what the nearest guide drops even if it fits, as `verify` wants.
        follows: Whether it does just what `match` says.
        to_store: The values that are yet to be stored.
        visits: How often each block has been called.
        profiles: Those that it has measured.
        spares_the_host: Those may let blocks leave the tape.
        has_met_a_change: A block has been unlike its profile, so the rest may be too.
        stretches: Where its backward is to measure layers that are not yet blocks.
        on_tape: Why each call that could not be a block could not, by name.
        no_graph: Why each kind of layer could not be a graph.
        uncompiled: The key and the lengths of each large call that it has run uncompiled.
        kept_graph_bytes: The most that one of its compiled graphs took that cannot be rerun.
        layer_bytes: The most that eager would hold for one of its layers that has a graph.
        is_exact: Nothing in it has run in tiles, fused, or on picked rows.
        kept_bytes: What its blocks hold that cannot be rerun.
        forward_end: The number of the first value that was made after its turn.
    """

    def __init__(
        self, base: int, guides: Sequence[Guide], record: Record | None, may_follow: bool = True
    ) -> None:
        self._may_follow = may_follow
        self.base, self.record, self._guides = base, record, guides
        self.values: list[weakref.ref[Value]] = []
        self.to_store: PlannedStores = {}
        self.trail: list[int] = []
        self.signature = self.backward = 0
        self.has_turned = self.has_inner_backward = self.drops_spare = False
        self.opening: weakref.ref[Any] | None = None
        self._set_match(next(iter(guides), None))
        advice = next((each for each in guides if each.solution.saves_memory), None)
        self._keeps_by_position = {} if advice is None else advice.keeps_by_position
        self._levels_by_position = {} if advice is None else advice.levels_by_position
        self._stages, self._node_number = 0, -1
        self.visits: Counter[Hashable] = Counter()
        self.profiles: list[Profile] = []
        self.spares_the_host = self.has_met_a_change = False
        self.stretches: list[Any] = []
        self.on_tape: dict[str, str] = {}
        self.no_graph: dict[str, str] = {}
        self.uncompiled: list[tuple[Hashable, tuple[int, ...]]] = []
        self.kept_graph_bytes = self.layer_bytes = 0
        self.is_exact = True
        self.kept_bytes, self.has_left_the_tape, self.forward_end = 0, False, 0

    def place(self) -> tuple[int, int, Guide | None]:
        return len(self.values), len(self.trail), self.match

    def go_back(self, place: tuple[int, int, Guide | None]) -> None:
        """Forget the values and the events that have come since."""
        count, events, match = place
        del self.values[count:], self.trail[events:]
        self.signature = self.trail[-1] if self.trail else 0
        self._set_match(match)

    def _set_match(self, guide: Guide | None) -> None:
        self.match, self.follows = guide, guide is not None and guide.fits and self._may_follow

    def note(self, event: Hashable) -> None:
        place, match = len(self.trail), self.match
        self.signature = signature = hash((self.signature, event))
        self.trail.append(signature)
        if match is not None and (place >= len(match.trail) or match.trail[place] != signature):
            same = (each for each in self._guides if each.trail[place : place + 1] == [signature])
            self._set_match(next(same, None))

    def add(self, value: Value, position: ModulePosition) -> None:
        if self.follows:
            assert self.match is not None
            value.is_kept = value.number - self.base in self.match.kept
            if value.number - self.base in self.match.stored:  # it is held until it has gone
                self.to_store[value.number] = weakref.ref(value), value.is_kept
                value.is_kept = True
            value.is_spare = not value.is_kept
        elif (keeps := self._keeps_by_position.get(position)) is not None:
            value.is_kept, value.is_spare = keeps, not keeps
        self.values.append(weakref.ref(value))

    def thin(self, bundle: Value, thinning: Thinning, position: ModulePosition) -> None:
        """A layer has saved this bundle."""
        bundle.thinning, match = thinning, self.match
        levels = match.levels_by_position if match and self.follows else self._levels_by_position
        thinning.planned = levels.get(position, 0)
        if self.record is not None:
            self.record.has_tiers(bundle, thinning.sized)
        if (self.follows or self.drops_spare) and bundle.storage is not None:
            thinning.thin(bundle.storage, thinning.planned)

    def holds(self, value: Value) -> bool:
        """Whether to hold a value that autograd has saved."""
        drops = self.follows or self.drops_spare
        return value.producer is None or not (drops and value.is_spare)

    def alive(self) -> list[Value]:
        return [value for each in self.values if (value := each()) is not None]

    def check_forward(self) -> None:
        """Refuse a step that is known not to fit, before its backward begins."""
        guide = self.match
        if guide is not None and guide.refusal and len(guide.trail) == len(self.trail):
            raise guide.refusal.error()

    def turn(self, backward: int) -> None:
        self.backward, self.has_turned, earlier = backward, True, self.match
        self.forward_end = self.base + len(self.values)
        same = (
            each
            for each in self._guides
            if each.backward == backward and each.trail[-1:] == self.trail[-1:]
        )
        self._set_match(next(same, None))
        if self.follows and self.match is not earlier:
            assert self.match is not None
            for value in self.alive():
                if value.number - self.base not in self.match.kept:
                    value.let_go()

    def enters(self, node_number: int) -> bool:
        """Whether this is another autograd node than the one that last asked for a value."""
        last, self._node_number = self._node_number, node_number
        return last != node_number

    def begin_stage(self, first: Value, enforcer: Enforcer) -> None:
        if not self.follows:
            return
        assert self.match is not None
        stages, index = self.match.stages, self._stages
        self._stages += 1
        if index >= len(stages) or stages[index].first != first.number - self.base:
            self.follows = False
            return
        for wanted, dying, coming in stages[index].moves:
            for offloaded in filter(None, (self.values[each]() for each in coming)):
                enforcer.offloading.prefetch(offloaded, enforcer.make_room)
            missing = (v for each in wanted if (v := self.values[each]()) and v.find() is None)
            if (value := next(missing, None)) and not (
                value.producer and value.producer.only_in_turn
            ):
                operations = remaking.missing_operations(value)
                if isinstance(operations, list):  # FSDP may not have gathered the weights yet
                    spent = {self.base + each for each in dying}
                    remaking.remake(value, operations, enforcer.ledger, enforcer.make_room, spent)
                del operations
            for each in dying:
                if value := self.values[each]():
                    value.let_go()
