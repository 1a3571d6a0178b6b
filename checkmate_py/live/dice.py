"""Have a layer's graph draw the same numbers in a rerun, though other threads share its generator.

A GPU's generator counts its draws, and a graph always moves it equally far at one size. So another
thread's draw shows as a longer advance.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from .. import _torch
from ..layers.calls import BoundLayer
from ..regions.edits import RerunError
from ..tracing.cleanup import Cleanup, with_cleanup

T = TypeVar("T")

_ATTEMPTS = 16


class Dice:
    """Make it just before a graph's first run, and call `settle` just after."""

    def __init__(self, layer: BoundLayer) -> None:
        self._seen: Counter[tuple[int, ...]] = layer.sized.advances
        self._states = [(each, each.clone_state()) for each in layer.guarded.program.generators]
        self._advance: tuple[int, ...] = ()

    def _advance_now(self) -> tuple[int, ...]:
        on_cards = (pair for pair in self._states if pair[0].device.type == "cuda")
        return tuple(now.get_offset() - then.get_offset() for now, then in on_cards)

    def settle(self) -> bool:
        """False if another thread is known to have drawn meanwhile."""
        self._advance = self._advance_now()
        self._seen[self._advance] += 1
        return self._advance == min(self._seen)

    @property
    def are_thrown(self) -> bool:
        return bool(self._states)

    def repeat(self, run: Callable[[], T]) -> T:
        """`run` is the whole graph, and is called again if it was disturbed."""
        if not self._states:
            return run()
        for _ in range(_ATTEMPTS):
            result, advance = with_cleanup(partial(self._rewound, run))
            if advance == self._advance:
                return result
            del result
            if advance < self._advance:
                self._seen[advance] += 1
                break
        raise RerunError(
            "another thread drew random numbers on this GPU while a layer with dropout ran, so that"
            " layer cannot be recomputed. Give that thread a torch.Generator of its own"
        )

    def _rewound(self, run: Callable[[], T], cleanup: Cleanup) -> tuple[T, tuple[int, ...]]:
        for generator, state in self._states:
            cleanup.add(_move, generator, generator.clone_state())
            _move(generator, state)
        return run(), self._advance_now()


def _move(generator: torch.Generator, state: torch.Generator) -> None:
    with _torch.modes_off(), _torch.function_modes_off():
        generator.set_state(state.get_state())
