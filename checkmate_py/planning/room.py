"""What a device has free for a step, and whether training would overflow it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product

import torch

from ..budget import Budget, format_bytes
from ..costs import allocator, available, pools
from ..costs.optimizer import Needs, of_adam
from ..costs.rehearsal import Rehearsal
from ..errors import InputError, UnsupportedError
from ..ir.sizes import Sizes
from .prepared import Prepared

# A rehearsal cannot know every allocation, and a small difference changes where all later blocks
# lie. So training must get through with each of these shares of the free memory. The whole is among
# them, since more memory can do harm: a cached segment is then kept, and a small block pins it.
_CARD_SHARES = (1.0, 0.99, 0.975, 0.96)
_HOST_SHARES = (0.9,)  # the rest is for malloc's fragments and for other programs
_CONTEXT_BYTES = 2**30  # a guess at the driver's and the libraries' part of a card that is not here

EXPANDABLE = "PYTORCH_ALLOC_CONF=expandable_segments:True"


@dataclass(frozen=True, eq=False)
class Room:
    """What a device has free for a step, and what else training will take from that.

    `rules` are those of its allocator, and None on the CPU. `passed` has the most bytes that each
    kind of plan has needed in a rehearsal that it got through.
    """

    device: torch.device
    place: str
    free: available.Available
    optimizer: Needs
    gradient_bytes: int
    rules: allocator.Allocator | None
    passed: dict[Hashable, int] = field(default_factory=dict)
    frozen_bytes: int = 0

    @classmethod
    def of(
        cls,
        prepared: Prepared,
        sizes: Sizes,
        needs: Needs | None,
        budget: Budget,
        weight_bytes: int = 0,
    ) -> "Room":
        """A card that is not here must hold the sources too, and so must a total."""
        step, table, card = prepared.step, prepared.table, budget.card
        held = [sizes(source.layout.nbytes) for source in step.sources]
        trained = step.trained
        needs = needs or of_adam(held[source] for source in trained)
        gradient_bytes = sum(held[source] for source in trained)
        if card is not None:
            free = available.Available(max(card - _CONTEXT_BYTES - sum(held), 0))
            place = f"a card of {format_bytes(card)} beside its context, the weights and the inputs"
            return cls(table.device, place, free, needs, gradient_bytes, allocator.current())
        if prepared.abstract:
            raise InputError(
                'budget="auto" needs a real device, and this module has no memory: give a size, or'
                " name the card with the command's --card"
            )
        if len(table.cards) > 1:
            raise UnsupportedError(
                'budget="auto" cannot plan a model that is spread over several devices: give a'
                " size, which then covers all of them together"
            )
        free = available.on(table.device)
        weights = (prepared.weights[each]() for each in trained if each in prepared.weights)
        leaves = (each for each in weights if each is not None and each.is_leaf)
        dropped = sum(each.grad.nbytes for each in leaves if each.grad is not None)  # by zero_grad
        if prepared.offload is not None and not table.cards:  # both pools are the same memory
            pool = prepared.offload.pool(table.device)
            dropped -= max(pool.limit_bytes - pool.size_bytes, 0)
        free = free._replace(whole_bytes=max(free.whole_bytes + dropped, 0))
        rules, place = allocator.current() if table.cards else None, str(table.device)
        weights_bytes = sum(size for source, size in enumerate(held) if step.is_weight(source))
        if budget.total is not None:
            taken_bytes = sum(held) + max(weight_bytes - weights_bytes, 0) + needs.held_bytes
            if table.cards:
                taken_bytes = torch.cuda.memory_reserved(table.device) - dropped
            left_bytes = max(budget.total - taken_bytes, 0)
            free = free._replace(whole_bytes=min(free.whole_bytes, left_bytes))
            place = f"{place}, within a total of {format_bytes(budget.total)},"
        frozen_bytes = max(weights_bytes - gradient_bytes, 0)
        return cls(table.device, place, free, needs, gradient_bytes, rules, {}, frozen_bytes)

    @property
    def has_segments(self) -> bool:
        """Whether memory is reserved in segments of a fixed size, which one block can pin."""
        return self.rules is not None and not self.rules.expandable

    @property
    def most_bytes(self) -> int:
        """No step that takes more can run beside the optimizer's state."""
        return self.free.total_bytes - sum(self.optimizer.state)

    @property
    def left_bytes(self) -> int:
        """What is left for the step and the allocator's headroom."""
        return self.most_bytes - self.gradient_bytes

    @property
    def first_budget(self) -> int:
        """Rounded down, so that a cached plan is found again when free memory has barely moved."""
        share = _HOST_SHARES[0] if self.rules is None else _CARD_SHARES[1]
        budget = max(self.left_bytes - int((1 - share) * self.free.total_bytes), 0)
        coarse = max(budget.bit_length() - 7, 0)
        return budget >> coarse << coarse

    @property
    def fits_the_optimizers_step(self) -> bool:
        return sum(self.optimizer.temporaries) <= self.first_budget

    def overflow(
        self, rehearsal: Rehearsal, micro_batches: tuple[int, ...] = (1, 2), is_brief: bool = False
    ) -> int:
        """By how many bytes training would overflow the device, in the first way that it does.

        If it `is_brief`, only the way that takes the most is tried.
        """
        needs = self.optimizer
        needs = needs if self.fits_the_optimizers_step else replace(needs, temporaries=())
        shares = _HOST_SHARES if self.rules is None else _CARD_SHARES
        if not self.has_segments:
            shares = shares[-1:]  # blocks lie in the same places whatever is free
        trials = product(shares[::-1], micro_batches[::-1], (True, False))
        found = (
            rehearsal.play(pool, needs, count, keeps)
            for trial, (share, count, keeps) in enumerate(trials)
            for pool in self._pools(share, trial)
        )
        return next(filter(None, islice(found, 1 if is_brief else None)), 0)

    def _pools(self, share: float, trial: int) -> Sequence[pools.Pool]:
        capacity = self.free.whole_bytes - int((1 - share) * self.free.total_bytes)
        if self.rules is None:
            return [pools.Unfragmented(capacity)]
        if self.rules.expandable:
            return [pools.Expandable(self.rules, capacity)]
        holes = self.free.holes
        return [pools.Segments(self.rules, capacity, holes, each) for each in pools.orders(trial)]

    def describe(self, budget: int) -> str:
        """The sum that leads to `budget`."""
        state, temporaries = sum(self.optimizer.state), sum(self.optimizer.temporaries)
        if (headroom := self.left_bytes - budget) >= 0:
            rest = f"and {format_bytes(headroom)} of headroom"
        else:
            rest = f"plus {format_bytes(-headroom)} that is counted but seldom taken"
        return (
            f"{format_bytes(self.free.total_bytes)} free on {self.place.rstrip(',')},\nless"
            f" {format_bytes(state)} of optimizer state ({self.optimizer.name}),"
            f" {format_bytes(self.gradient_bytes)} of accumulated gradients\n{rest}, is"
            f" {format_bytes(budget)}; the optimizer's step reuses {format_bytes(temporaries)}"
        )

    def shortfall(self, needed: int, bound: str = "") -> str:
        """The sum that shows why a step of `needed` bytes cannot run."""
        state = sum(self.optimizer.state)
        return (
            f"the step needs {bound}{format_bytes(needed)} and the state of {self.optimizer.name}"
            f" will take {format_bytes(state)}, which makes {format_bytes(needed + state)}, but"
            f" {self.place} has {format_bytes(self.free.total_bytes)} free"
        )

    def cure(self, needed: int) -> str:
        """A sentence, if a step of `needed` bytes would fit with training state on the host."""
        movable_bytes = sum(self.optimizer.state) + self.gradient_bytes + self.frozen_bytes
        if (lacking_bytes := needed - self.left_bytes) > movable_bytes + self.gradient_bytes:
            return ""
        return (
            '. With offload=True and optimizer=, and without mode="graph", training state would'
            f" wait in about {format_bytes(min(lacking_bytes, movable_bytes))} of host memory"
        )

    @property
    def ways_round(self) -> str:
        ways = ", or pass optimizer= if yours keeps less state"
        ways = ways if self.optimizer.name == "Adam" else ""
        return f"{ways}, or set {EXPANDABLE}" if self.has_segments else ways
