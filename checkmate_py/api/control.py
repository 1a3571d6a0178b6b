"""What stands behind a `Within`: its planner and its limit, which a trainer may start anew."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from ..live.limit import Limit
from ..live.watching import is_live
from ..planning.plans import Planner
from ..planning.request import Request
from ..state import loading
from ..state.placement import Placement


class Control:
    """Holds the limit for one run of training."""

    def __init__(self, request: Request, optimizer: Optimizer | None) -> None:
        self._first = request
        self._placement: Placement | None = None
        self.restart(optimizer)

    def restart(self, optimizer: Optimizer | None) -> None:
        """Forget all that has been learnt, since the model and the optimizer may be new."""
        if self._placement is not None:
            self._placement.give_up()
        self.planner = Planner(self._first, optimizer)
        self.limit = Limit(self.planner)
        self._placement = loading.place(self.limit.adviser, None, optimizer, None)

    def prepared(self) -> Limit:
        """For a step."""
        if not is_live():
            self.planner.read_optimizer()
            if self._placement is not None:
                self._placement.prepare()
        return self.limit

    @contextlib.contextmanager
    def announcing_writes(self, listener: Callable[[Tensor], None]) -> Iterator[None]:
        """`listener` is given each tensor from before the step that forward is about to write."""
        profiles = self.limit.adviser.profiles
        try:
            profiles.before_write = listener
            yield
        finally:
            profiles.before_write = None

    @contextlib.contextmanager
    def searching_for_at_most(self, seconds: float) -> Iterator[None]:
        planner, usual = self.planner, self.planner.request.time_limit
        try:
            planner.request = replace(planner.request, time_limit=min(usual, seconds))
            yield
        finally:
            planner.request = replace(planner.request, time_limit=usual)
