"""Notice a forward that seeds or rewinds one of torch's generators.

Other threads draw from those too, so capture only reads their seeds. That would miss a forward that
sets the seed which is there already. So once code starts that can set one, each generator is given
a seed of ours, and a new one after each draw. Any other seed that turns up was set by forward,
which a plan would not repeat. Such a forward disturbs other threads' numbers in eager as well.
"""

import contextlib
import inspect
import secrets
from collections.abc import Iterator
from types import FrameType

import torch

from .. import _torch
from ..guards.listening import Listener, OnStart

_SETTERS = frozenset(("manual_seed", "set_state", "graphsafe_set_state", "set_rng_state"))


class Randomness:
    """Watches generators during a capture, for a seed that forward has set."""

    def __init__(self) -> None:
        self._watched: dict[int, torch.Generator] = {}
        self._seeds: dict[int, int] = {}  # that they should have
        self._before: dict[int, torch.Generator] | None = None  # copies, once they have our seeds

    def watch(self, generator: torch.Generator) -> None:
        if (key := _torch.generator_id(generator)) not in self._watched:
            self._watched[key], self._seeds[key] = generator, generator.initial_seed()
            self._mark(key)

    def expect_seeding(self) -> None:
        if self._before is None:
            self._before = {}
            for key in self._watched:
                self._mark(key)

    def _mark(self, key: int) -> None:
        generator = self._watched[key]
        if self._before is not None and generator.initial_seed() == self._seeds[key]:
            if key not in self._before:
                self._before[key] = generator.clone_state()
            self._seeds[key] = secrets.randbits(63)
            generator.manual_seed(self._seeds[key])

    def fault(self) -> str | None:
        if all(each.initial_seed() == self._seeds[key] for key, each in self._watched.items()):
            return None
        return "forward seeds or rewinds a random generator"

    def on_draw(self, given: torch.Generator | None) -> str | None:
        if given is not None and _torch.generator_id(given) not in self._watched:
            return "forward draws from a generator that is neither an attribute nor an argument"
        for key in self._watched:
            self._mark(key)
        return self.fault()

    def restore(self) -> None:
        for key, before in (self._before or {}).items():
            self._watched[key].set_state(before.get_state())
        self._watched, self._seeds, self._before = {}, {}, None


class SeedListener(Listener):
    """A listener that also tells `randomness` when code starts that can seed a generator."""

    def __init__(self, randomness: Randomness) -> None:
        super().__init__()
        self._randomness = randomness

    @contextlib.contextmanager
    def listening(self, on_start: OnStart) -> Iterator[None]:
        def notice_seeding(frame: FrameType) -> bool:
            if _SETTERS.isdisjoint(frame.f_code.co_names) or not _may_be_forwards(frame):
                return on_start(frame)
            self._randomness.expect_seeding()
            on_start(frame)
            return False

        with super().listening(notice_seeding):
            if self.has_missed:
                self._randomness.expect_seeding()
            yield


def _may_be_forwards(frame: FrameType) -> bool:
    """It is a function's, unlike an import's, and not one of ours."""
    is_ours = str(frame.f_globals.get("__name__")).startswith("checkmate_py.")
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED) and not is_ours
