"""What each block took when it last ran on the tape, which says whether it may run off it."""

import operator
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .demands import Demand

_MOST_KEYS, _MOST_SIZES = 4096, 8


@dataclass(eq=False)
class Profile:
    """One measured run of a block. Its bytes are above what the step held at that point.

    Attributes:
        lengths: As in `Signature`.
        modules, weights: The modules that it called, and the weights and buffers that it read.
        reads: The places, among its signature's tensors, of those that it read.
        outside: The storages that it read and did not make.
        saves: How many tensors autograd saved in it, which held `bundle_bytes` of its own making.
        demand: That of its forward, with those tensors kept.
        may_chain: It may be rerun for its results, and not only in its own backward.
        is_steady: It takes no more memory in any call that is alike and no longer.
        is_opaque: The tape could rerun little of it, so it is a block at any budget.
        before_bytes: What its backward took before it first asked for a saved tensor.
        after_bytes: What it took from then on. None until a backward has been measured.
        expected_bytes: The same from an earlier run at these lengths.
        fits: Whether the budget had room for it as a whole.
    """

    lengths: tuple[int, ...]
    modules: list[weakref.ref[nn.Module]]
    weights: list[weakref.ref[Tensor]]
    reads: list[int]
    outside: frozenset[int]
    saves: int
    bundle_bytes: int
    input_bytes: int
    trained_bytes: int
    demand: Demand
    uses_fsdp: bool
    may_chain: bool
    is_steady: bool
    is_opaque: bool
    before_bytes: int = 0
    after_bytes: int | None = None
    expected_bytes: int | None = None
    fits: bool = True

    def __post_init__(self) -> None:
        self._state = _state(*self._parts())

    def _parts(self) -> tuple[list[Any], list[Any]]:
        return list(map(operator.call, self.modules)), list(map(operator.call, self.weights))

    def parts(self) -> tuple[list[nn.Module], list[Tensor]] | None:
        """Its modules and weights, unless one has gone, changed its mode or been unfrozen."""
        parts = self._parts()
        return parts if _state(*parts) == self._state else None

    def covers(self, lengths: tuple[int, ...]) -> bool:
        return all(map(operator.le, lengths, self.lengths))


def _state(modules: list[Any], weights: list[Any]) -> list[bool | None]:
    modes = [None if each is None else each.training for each in modules]
    return modes + [None if each is None else each.requires_grad for each in weights]


class Profiles:
    """The profiles of one limit's blocks.

    Attributes:
        for_speed: Whether a call that the tape could serve may be a block, to spare the host.
        for_memory: Whether one that it cannot rerun may be.
        brief: The custom functions that run too few operators to be worth a block.
        roomy: For each large call of compiled code, lengths at which it has room as a whole.
    """

    def __init__(self, for_speed: bool, for_memory: bool) -> None:
        self.for_speed, self.for_memory = for_speed, for_memory
        self.brief: weakref.WeakSet[type] = weakref.WeakSet()
        self.roomy: dict[Hashable, list[tuple[int, ...]]] = {}
        self._known: dict[Hashable, list[Profile]] = {}

    def add(self, key: Hashable, profile: Profile) -> None:
        known = self._known.pop(key, [])
        others = [each for each in known if each.lengths != profile.lengths]
        self._known[key] = sorted([*others, profile], key=lambda each: each.bundle_bytes)
        if len(others) >= _MOST_SIZES:  # the shortest serve the fewest calls
            del self._known[key][0]
        if len(self._known) > _MOST_KEYS:
            del self._known[next(iter(self._known))]

    def forget(self, key: Hashable) -> None:
        self._known.pop(key, None)

    def nearest(self, key: Hashable, lengths: tuple[int, ...]) -> Profile | None:
        """That of the next longer call whose backward has been measured, and has fitted."""
        for each in self._known.get(key, ()):
            if each.after_bytes is not None and each.fits and each.covers(lengths):
                return each
        return None

    def is_too_large(self, key: Hashable, lengths: tuple[int, ...]) -> bool:
        """Whether a call that was no longer has been seen not to fit as a whole."""
        misfits = (each for each in self._known.get(key, ()) if not each.fits)
        return any(all(map(operator.ge, lengths, each.lengths)) for each in misfits)
