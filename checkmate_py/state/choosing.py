"""Choose what waits on the host, for the least predicted time of an update."""

import math
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

_RERUN_ROOMS = 1.3, 1.8, 2.6, 4, 8  # over the least that the step could do with
_NEVER_HIDDEN = 0.02  # of a copy's time, since it takes the host's calls and the device's bandwidth


class Kind(Enum):
    """What may wait on the host."""

    STATE = auto()
    GRADIENT = auto()
    FROZEN = auto()


@dataclass(frozen=True)
class Item:
    """The state or the gradient of one weight, or one layer's frozen weights. `owner` is the id of
    that weight or layer, and `copy_ns` what a copy of it takes."""

    kind: Kind
    owner: int
    nbytes: int
    copy_ns: int


Moved = frozenset[Item]


def total(items: Iterable[Item], kind: Kind | None = None) -> int:
    return sum(each.nbytes for each in items if kind in (None, each.kind))


@dataclass(frozen=True)
class Pattern:
    """How an update goes: so many steps, each of which takes `step_ns` without its copies."""

    steps: int = 1
    step_ns: int = 0

    def fetches(self, kind: Kind) -> int:
        return {Kind.STATE: 1, Kind.GRADIENT: self.steps, Kind.FROZEN: 2 * self.steps}[kind]

    def stores(self, kind: Kind) -> int:
        return {Kind.STATE: 1, Kind.GRADIENT: self.steps, Kind.FROZEN: 0}[kind]

    def beside(self, kind: Kind) -> int:
        """How many of those can run beside a step."""
        return self.fetches(kind) if kind is Kind.FROZEN else self.steps * (kind is Kind.GRADIENT)

    def hidden_share(self, moved: Iterable[Item]) -> float:
        """Backward, in which gradients leave, is about two thirds of a step."""
        items = list(moved)
        copy_ns = sum(each.copy_ns * self.beside(each.kind) for each in items)
        share = 1 if total(items, Kind.FROZEN) else 2 / 3
        return min(share * self.steps * self.step_ns / max(copy_ns, 1), 1 - _NEVER_HIDDEN)

    def waits_ns(self, item: Item, hidden_share: float) -> float:
        copies = self.fetches(item.kind) + self.stores(item.kind)
        return item.copy_ns * (copies - hidden_share * self.beside(item.kind))

    def unhidden_ns(self, moved: Set[Item]) -> int:
        share = self.hidden_share(moved)
        return int(sum(self.waits_ns(each, share) for each in moved))


@dataclass(frozen=True)
class Space:
    """A device and its host.

    Attributes:
        free_bytes: What the device has for the `items` and the step.
        window_bytes: What gradients take of that on their way out.
        update_bytes: What the update of one weight can take at the most.
        dense_share: How much of its room a step can fill, for the allocator's fragments.
        slack_bytes: What it leaves besides while it can, so that the allocator never has to give
            its cache back, for which the host would wait.
    """

    free_bytes: int
    host_bytes: int
    items: tuple[Item, ...]
    window_bytes: int
    update_bytes: int
    dense_share: float = 1
    slack_bytes: int = 0

    def step_bytes(self, moved: Set[Item]) -> int:
        """A gradient that stays is counted as accumulated, and one that moves is fetched to be
        added to."""
        largest = max((each.nbytes for each in moved if each.kind is Kind.GRADIENT), default=0)
        spare_bytes = largest + self.window_bytes if largest else 0
        left_bytes = self.free_bytes - (total(self.items) - total(moved)) - spare_bytes
        slack_bytes = self.slack_bytes if moved else 0
        return min(int(self.dense_share * left_bytes), left_bytes) - slack_bytes

    def with_slack(self, floor_bytes: int) -> "Space":
        """Fragments come from what one layer makes and frees, which a step's floor shows."""
        most = self.fitting(math.inf, Pattern())
        for_step = self.room_bytes(most) - int(_RERUN_ROOMS[1] * floor_bytes)
        for_update = self.step_bytes(most) - self.update_bytes
        return replace(self, slack_bytes=max(min(floor_bytes // 2, for_step, for_update), 0))

    def room_bytes(self, moved: Set[Item]) -> int:
        """What the step has beside the new gradients that stay."""
        staying = total(self.items, Kind.GRADIENT) - total(moved, Kind.GRADIENT)
        return self.step_bytes(moved) - staying

    def fitting(self, room_bytes: float, pattern: Pattern, moved: Moved = frozenset()) -> Moved:
        """Move more, what costs least for its room first, until there is that much room or the host
        has none left."""
        share, found = pattern.hidden_share(self.items), set(moved)

        def price(item: Item) -> float:
            gained_bytes = item.nbytes * (2 if item.kind is Kind.GRADIENT else 1)
            return pattern.waits_ns(item, share) / gained_bytes

        left_bytes, short_bytes = self.host_bytes - total(moved), 0.0
        for item in sorted((each for each in self.items if each not in moved), key=price):
            if short_bytes <= 0:  # the true sum is dearer, so it is taken only where it may decide
                for_step = room_bytes - self.room_bytes(found)
                if (short_bytes := max(for_step, self.update_bytes - self.step_bytes(found))) <= 0:
                    break
            if item.nbytes <= left_bytes:
                found.add(item)
                left_bytes, short_bytes = left_bytes - item.nbytes, short_bytes - 2 * item.nbytes
        return frozenset(found)


def best(
    space: Space, pattern: Pattern, floor_bytes: int, time_within: Callable[[int], Any]
) -> Moved:
    """`time_within` gives the time of a step that has so much room beside its new gradients, or
    None if it cannot fit. Nothing moves if the step fits without."""
    nothing, most = frozenset[Item](), space.fitting(math.inf, pattern)
    may_stay = space.step_bytes(nothing) >= space.update_bytes
    if may_stay and time_within(space.room_bytes(nothing)) is not None:
        return nothing
    times = {}
    for moved in dict.fromkeys(space.fitting(each * floor_bytes, pattern) for each in _RERUN_ROOMS):
        if (step_ns := time_within(space.room_bytes(moved))) is not None:
            unhidden_ns = Pattern(pattern.steps, step_ns).unhidden_ns(moved)
            times[moved] = pattern.steps * step_ns + unhidden_ns
    return min(times, key=times.__getitem__, default=most)
