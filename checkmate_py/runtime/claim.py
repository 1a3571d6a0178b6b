"""`Claim`: how much of a budget one forward of a graph holds until its backward."""

import weakref
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor

from .. import _torch
from ..planning.holdings import Holdings
from ..planning.ladder import Ladder
from ..planning.solution import Solution
from .repeating import why_not_again


class Saver(Protocol):
    """A forward that has run. It `holds_saved` tensors until its backward, or `give_up_saved`."""

    @property
    def holds_saved(self) -> bool: ...

    def give_up_saved(self) -> None: ...


class Claim:
    """One call's part in the budget. Its autograd nodes own it, so it goes when they do.

    No bytes are worked out until someone asks, which nobody does of a step's only forward.

    Attributes:
        plan: The call's own, which has the whole budget. `ladder_for` gives tighter ones.
        solution: The plan that its forward runs by.
        obstacle: What keeps its forward from being run again, if anything does.
        is_packed: Whether saved-tensor hooks have what it saved, and so say where that lives.
        is_counted: Whether it is of this step. If not, its outputs existed before the step.
        has_turned: Whether a backward of it has begun.
        is_retained: Whether one of those has had `retain_graph=True`.
        gradients_left: By source, the bytes of the weights' gradients that such a one has made.
        room_bytes: What the other forwards of its step leave it. None if there are no others.
    """

    def __init__(
        self,
        plan: Solution,
        sources: list[Tensor],
        is_training: bool,
        ladder_for: Callable[[Solution], Ladder],
    ) -> None:
        self.plan = self.solution = plan
        self.is_training, self.ladder_for = is_training, ladder_for
        self.obstacle = why_not_again(plan, sources)
        self.is_packed = self.obstacle is not None and _torch.has_saved_tensor_hooks()
        self.is_counted, self.has_turned, self.is_retained = True, False, False
        self.gradients_left: dict[int, int] = {}
        self.room_bytes: int | None = None
        self._source_ids = list(map(id, sources))
        self._saver: weakref.ref[Saver] | None = None
        self._outputs: list[weakref.ref[Any]] = []

    def take(self, rung: Holdings) -> None:
        """Have its forward, which has yet to run, go by this plan."""
        self.solution, self.holdings = rung.solution, rung

    def after_forward(self, saver: Saver, outputs: Sequence[Tensor]) -> None:
        self._saver = weakref.ref(saver)
        self._outputs = list(map(weakref.ref, map(Tensor.untyped_storage, outputs)))

    @cached_property
    def ladder(self) -> Ladder:
        return self.ladder_for(self.plan)

    @cached_property
    def holdings(self) -> Holdings:
        return self.ladder.top

    @cached_property
    def gradient_bytes(self) -> dict[int, int]:
        """By the id of each weight that it trains."""
        sizes = self.ladder.top.gradient_bytes
        return {self._source_ids[source]: nbytes for source, nbytes in sizes.items()}

    @property
    def has_run(self) -> bool:
        return self._saver is not None

    @property
    def peak_bytes(self) -> int:
        """Where there are others, the sum of the gradients has been taken out of its room."""
        return self.solution.peak_bytes if self.room_bytes is None else self.holdings.peak_bytes

    @property
    def accumulated_bytes(self) -> int:
        """What its `gradients_left` take of the budget. "auto" has set room aside for them."""
        return 0 if self.plan.room else sum(self.gradients_left.values())

    @property
    def holds_saved(self) -> bool:
        return self._saver is None or ((saver := self._saver()) is not None and saver.holds_saved)

    @property
    def saved_bytes(self) -> int:
        return self.holdings.saved_bytes if self.holds_saved else 0

    @property
    def spare_bytes(self) -> int:
        """What it could give up."""
        return 0 if self.obstacle else self.saved_bytes

    @property
    def least_bytes(self) -> int:
        """All else that it holds while another forward runs, or another's backward."""
        holdings, refs = self.holdings, self._outputs
        outputs = (n for i, n in holdings.output_bytes.items() if not refs or refs[i]() is not None)
        return sum(outputs) + holdings.lasting_bytes + self.saved_bytes - self.spare_bytes

    def need_again(self, rung: Holdings) -> int:
        """What its backward takes if that begins with a second forward, by the plan of `rung`."""
        return self._need_again(rung, counted=self.holdings.gradient_bytes)

    def need_again_alone(self, rung: Holdings) -> int:
        """The same, where no room has been set aside for the sum of the gradients."""
        return min(self._need_again(rung, counted=self.gradients_left), rung.peak_bytes_again(()))

    def _need_again(self, rung: Holdings, counted: Container[int]) -> int:
        new = (nbytes for source, nbytes in rung.gradient_bytes.items() if source not in counted)
        return rung.peak_bytes_again(self.holdings.pieces) + sum(new)

    def give_up_saved(self) -> None:
        if self._saver is not None and (saver := self._saver()) is not None:
            saver.give_up_saved()
