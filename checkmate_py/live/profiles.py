"""What each block took when it last ran on the tape, which says whether it may run off it."""

import operator
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import cast

from torch import Tensor, UntypedStorage

from .. import _torch
from ..layers.graphs import LayerGraphs
from ..layers.sweeps import Sweeps
from ..planning.plans import Planner
from .demands import Demand
from .enforcer import Enforcer
from .settings import ModuleSettings

Lengths = tuple[int, ...]

_MOST_KEYS, _MOST_SIZES = 4096, 8


@dataclass(eq=False)
class Profile:
    """One measured run of a block. Its bytes are above what the step held at that point.

    Attributes:
        modules, weights: The modules that it called, and the weights and buffers that it read.
        reads: The places, among its signature's tensors, of those that it read.
        outside: The other storages that it read, and neither made nor was given.
        bundle_bytes: What autograd saved in it, of its own making.
        demand: That of its forward, with those tensors kept.
        may_chain: It may be rerun for its results, and not only in its own backward.
        is_steady: It takes no more memory in any call that is alike and no longer.
        is_opaque: The tape could rerun little of it, so it is a block at any budget.
        before_bytes: What its backward took before it first asked for a saved tensor.
        after_bytes: What it took from then on. None until a backward has been measured.
        expected_bytes: The same from an earlier run at these lengths.
        saves: How many tensors autograd saves in it, by how many of its layers run as graphs.
        takes_graphs: Those graphs have not been seen to hold more than its own code did.
        eager_bytes: For a layer, that of its graph's `Sized`.
        backward: The kernels of its backward, if it has been priced and not measured on the tape.
        needed_bytes: What the whole step needs in order to hold it as a whole.
        fits: Whether the budget has room for that.
        is_tight: It then has none for the inputs of the layers before it. Only a plan does that
            without many reruns, so on a CPU it serves only steps that are all of one size.
    """

    modules: ModuleSettings
    weights: list[weakref.ref[Tensor]]
    reads: list[int]
    outside: list[weakref.ref[UntypedStorage]]
    bundle_bytes: int
    input_bytes: int
    trained_bytes: int
    demand: Demand
    uses_fsdp: bool
    reads_statistics: bool
    may_chain: bool
    is_steady: bool
    is_opaque: bool
    before_bytes: int = 0
    after_bytes: int | None = None
    expected_bytes: int | None = None
    saves: dict[int, int] = field(default_factory=dict)
    takes_graphs: bool = True
    eager_bytes: int = 0
    backward: list[Demand] | None = None
    needed_bytes: int = 0
    fits: bool = True
    is_tight: bool = False

    def __post_init__(self) -> None:
        self._trained = self._which_are_trained()

    def _which_are_trained(self) -> list[bool | None]:
        return [None if e is None else e.requires_grad for e in map(operator.call, self.weights)]

    def has_changed(self, minds_modules: bool) -> bool:
        """Whether a weight has gone or been unfrozen, or a module has been set otherwise."""
        if self._which_are_trained() != self._trained:
            return True
        return minds_modules and self.modules.have_changed()

    def living_weights(self) -> list[Tensor]:
        return [each for each in map(operator.call, self.weights) if each is not None]

    def outside_ids(self) -> set[int]:
        return {_torch.key_of(e) for e in map(operator.call, self.outside) if e is not None}

    @property
    def kept_bytes(self) -> int:
        """What the step holds for it if it cannot be rerun."""
        return self.demand.output_bytes + self.input_bytes


class Profiles:
    """The profiles of one limit's blocks.

    Attributes:
        for_speed: Whether a call that the tape could serve may be a block, to spare the host.
        for_memory: Whether one that it cannot rerun may be.
        enforcers: Those of the limit's tapes.
        for_graphs: Whether a layer may run as a graph.
        no_exact_graphs: Why none does so with eager's bits, or nothing.
        gradient_bytes: Of the new gradients that the last planned step held.
        has_met_fsdp: Some module has had FSDP's hooks, so any weight may be only lent.
        brief: The custom functions that run too few operators to be worth a block.
        roomy: For each large call of compiled code, lengths at which it has room as a whole.
        before_write: Is given each tensor from before the step that forward is about to write.
    """

    def __init__(self, planner: Planner, has_blocks: bool) -> None:
        self.planner, self.for_memory = planner, has_blocks
        self.for_speed = has_blocks and not planner.request.budget.is_min
        self.for_graphs, self._was_under_autocast = True, cast(bool | None, None)
        self.graphs, self.has_met_fsdp = LayerGraphs(self.may_take), False
        self.sweeps, self.no_exact_graphs, self.gradient_bytes = Sweeps(), "", 0
        self.before_write: Callable[[Tensor], None] | None = None
        self.enforcers: weakref.WeakSet[Enforcer] = weakref.WeakSet()
        self.brief: weakref.WeakSet[type] = weakref.WeakSet()
        self._known: dict[Hashable, dict[Lengths, Profile]] = {}
        self.roomy: dict[Hashable, list[tuple[int, ...]]] = {}

    @property
    def prefers_inexact(self) -> bool:
        return self.planner.request.fuse or self.planner.request.exact is False

    def may_take(self, nbytes: int) -> bool:
        with _torch.modes_off(), _torch.function_modes_off():
            for each in self.enforcers:
                each.ledger.read_allocator()
            return all(each.may_take(nbytes) for each in list(self.enforcers))

    def add(self, key: Hashable, lengths: Lengths, profile: Profile) -> None:
        known = self._known.pop(key, {}) | {lengths: profile}
        ordered = sorted(known.items(), key=lambda each: each[1].bundle_bytes)
        self._known[key] = dict(ordered[-_MOST_SIZES:])  # the shortest serve the fewest calls
        if len(self._known) > _MOST_KEYS:
            del self._known[next(iter(self._known))]

    def before_backward(self, is_under_autocast: bool) -> bool:
        """Gives whether what earlier backwards took still holds. Autocast changes eager's
        backward, and a graph has its own."""
        was, self._was_under_autocast = self._was_under_autocast, is_under_autocast
        if is_under_autocast:
            self.no_exact_graphs = "backward runs under autocast"
        if has_changed := was not in (None, is_under_autocast):
            self._known.clear()
        return not has_changed

    def forget_all(self) -> None:
        self._known.clear()

    def needed_bytes(self) -> int:
        """What a step needs in order to run each of its blocks as a whole."""
        return max(
            (e.needed_bytes for known in self._known.values() for e in known.values()), default=0
        )

    def fit_to(self, most_bytes: float) -> None:
        for profile in (each for known in self._known.values() for each in known.values()):
            profile.fits = profile.needed_bytes <= most_bytes

    def forget(self, key: Hashable) -> None:
        self._known.pop(key, None)

    def at(self, key: Hashable, lengths: Lengths) -> Profile | None:
        return self._known.get(key, {}).get(lengths)

    def nearest(self, key: Hashable, lengths: Lengths) -> Profile | None:
        """That of the next longer call whose backward has been measured, and has fitted."""
        for longer, each in (known := self._known.get(key, {})).items():
            serves = (
                [*known] == [lengths] if each.is_tight else all(map(operator.le, lengths, longer))
            )
            if serves and each.fits and each.after_bytes is not None:
                return each
        return None

    def is_too_large(self, key: Hashable, lengths: Lengths) -> bool:
        """Whether a call that was no longer has been seen not to fit as a whole."""
        misfits = (shorter for shorter, each in self._known.get(key, {}).items() if not each.fits)
        return any(all(map(operator.ge, lengths, each)) for each in misfits)
