"""Choose what to drop when a step is about to pass its budget.

This is the rule of Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021): drop the value
that is cheapest to make again, for its size and for how long it has been idle. It proves nothing.
It carries a first step and a changed one, and stands behind the plan in all others.
"""

import heapq
import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial

from .. import _torch
from .values import Operation, Value

_CHOICES_BEFORE_RANKING_AGAIN = 32

_Score = tuple[bool, float]


class Evictor:
    """Chooses which value to drop next, and drops it. `before_drop` is told of each value that
    goes, and how long it would take to make again."""

    def __init__(self, values: Callable[[], Iterable[Value]]) -> None:
        self._values, self._choices_left = values, 0
        self.bundles: weakref.WeakSet[Value] = weakref.WeakSet()
        self.before_drop: Callable[[Value, float], None] | None = None
        self._ranked: list[tuple[_Score, int, weakref.ref[Value]]] = []

    def drop_one(self, now: int) -> Value | None:
        """Return the value that was dropped or thinned. The step has come to the value `now`."""
        for ranks_again in self._choices_left <= 0, True:
            if ranks_again:
                held = filter(_may_drop, self._values())
                self._ranked = [(_score(v, now), v.number, weakref.ref(v)) for v in held]
                self._choices_left = _CHOICES_BEFORE_RANKING_AGAIN
                heapq.heapify(self._ranked)
            if value := self._next(now):
                self._choices_left -= 1
                if not value.is_bundle and self.before_drop is not None:
                    self.before_drop(value, _cost_ns(value))
                _drop_some_of(value)
                if value.storage is not None:
                    entry = _score(value, now), value.number, weakref.ref(value)
                    heapq.heappush(self._ranked, entry)
                return value
        return None

    def drop_bundle(self, now: int, of_any_block: bool) -> bool:
        """What the user's checkpoints have saved goes before anything else, as it would without
        us, and so does what a plan drops of a layer's."""
        bundles = (e for e in self.bundles if _may_drop(e) and (of_any_block or _goes_first(e)))
        if (value := min(bundles, key=partial(_score, now=now), default=None)) is not None:
            _drop_some_of(value)
        return value is not None

    def droppable_bytes(self) -> int:
        return sum(map(_held_bytes, filter(_may_drop, self._values())))

    def remakable_bytes(self) -> int:
        held = (each for each in self._values() if each.producer and each.find() is not None)
        return sum(map(_held_bytes, held))

    def _next(self, now: int) -> Value | None:
        """Dropping a value makes its neighbours dearer, so each is priced again in its turn."""
        while self._ranked:
            then, number, known = heapq.heappop(self._ranked)
            if (value := known()) is None or not _may_drop(value):
                continue
            if (score := _score(value, now)) > then:
                heapq.heappush(self._ranked, (score, number, known))
            elif score[1] < math.inf:
                return value
        return None


def _may_drop(value: Value) -> bool:
    return (
        value.storage is not None
        and value.producer is not None
        and not value.locks
        and value.block is not None
        and (value.block.nbytes > 0 or value.is_bundle)
        and not _torch.is_viewed(value.storage)
    )


def _goes_first(bundle: Value) -> bool:
    if (thinning := bundle.thinning) is None or bundle.is_spare:
        return True
    return bundle.storage is not None and thinning.level(bundle.storage) < thinning.planned


def _drop_some_of(value: Value) -> None:
    thinning, bundle = value.thinning, value.storage
    if thinning is None or bundle is None or _tier_price(value) is None:
        value.storage = None
    else:
        thinning.thin(bundle, max(thinning.level(bundle) + 1, thinning.planned))


def _held_bytes(value: Value) -> int:
    if value.thinning is None or value.storage is None:
        return value.size
    return max(value.size - value.thinning.missing_bytes(value.storage), 1)


def _tier_price(value: Value) -> float | None:
    """For each byte of a bundle's next tier, unless all of it is to go."""
    if value.thinning is None or value.storage is None or value.is_spare:
        return None
    return value.thinning.next_ns_per_byte(value.storage)


def _score(value: Value, now: int) -> _Score:
    idle = math.sqrt(abs(now - value.number) + 1)
    if (price := _tier_price(value)) is not None:
        assert value.thinning is not None and value.storage is not None
        return value.thinning.level(value.storage) >= value.thinning.planned, price / idle
    if (cost := _cost_ns(value)) == math.inf:
        return True, math.inf
    return not value.is_spare, cost / _held_bytes(value) / idle


def _cost_ns(value: Value) -> float:
    assert value.producer is not None
    operations: set[Operation] = {value.producer}
    pending = [value.producer]
    while pending:
        for each in pending.pop().inputs:
            if each.producer is None:
                if each.is_edited():
                    return math.inf
            elif each.producer not in operations and each.find() is None:
                operations.add(each.producer)
                pending.append(each.producer)
    needed = [each.producer for each in value.dependents()[0] if each.saves and each.producer]
    return sum(operation.demand.estimate_ns for operation in operations.union(needed))
