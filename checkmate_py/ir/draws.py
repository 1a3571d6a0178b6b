"""Draw a call's random numbers a second time, without moving the generator that others share.

The first run draws from the shared generator, as in eager. Later runs draw from a copy of the state
that it had then. Another thread may draw between the copy and the first run. Unless we can show
that none did, the first run is redone from the copy, so that all runs agree. Only an operator that
takes no generator is rerun by rewinding the shared one.
"""

import contextlib
import functools
import secrets
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from .. import threads
from . import streams
from .descriptions import describe
from .step import leaves

CPU_STATE_BYTES = torch.default_generator.get_state().nbytes


class Draw:
    """Repeats one call's random numbers, from the state of `generator` before its first run."""

    def __init__(self, generator: torch.Generator) -> None:
        generator = streams.in_use(generator)
        self._alone = len(threads.frames()) == 1
        self._generator, self._state = generator, generator.clone_state()
        self._is_drawn, self._is_on_card = False, generator.device.type == "cuda"

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steered, is_first = describe(op).steered, not self._is_drawn
        self._is_drawn = True
        if is_first:
            result = op(*args, **kwargs)
            is_final = steered is None and not (self._is_on_card and describe(op).is_pure)
            if is_final or self._alone or self._nobody_else_drew(op, args):
                return result
            del result
        if steered is None:
            return self._rewound(op, args, kwargs)
        private = self._state.clone_state()
        result = steered(private, *args, **kwargs)
        if is_first and self._is_on_card:
            _advances(_kind(op, args)).add(private.get_offset() - self._state.get_offset())
        return result

    def _nobody_else_drew(self, op: Any, args: tuple[Any, ...]) -> bool:
        """Whether the generator has moved just as far as the call alone would move it."""
        if self._is_on_card:
            advance = self._generator.get_offset() - self._state.get_offset()
            return advance in _advances(_kind(op, args))
        # The CPU's state does not count its draws, but MKL's dropout takes a single one, a seed.
        expected = self._state.clone_state()
        torch.empty((), dtype=torch.int32, device="cpu").random_(generator=expected)
        return streams.position(expected) == streams.position(self._generator)

    def _rewound(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The last resort, for an operator that takes no generator. On a card, another thread's
        draw shows as a longer advance, so a run counts once its advance has been seen twice."""
        last = None
        while True:
            is_alone = len(threads.frames()) == 1
            with set_aside(self._generator):
                self._generator.set_state(self._state.get_state())
                result = op(*args, **kwargs)
                if is_alone or not (self._is_on_card and describe(op).is_pure):
                    return result
                advance = self._generator.get_offset() - self._state.get_offset()
            if advance == last or advance in _advances(_kind(op, args)):
                _advances(_kind(op, args)).add(advance)
                return result
            last, result = advance, None


def random_state(generator: torch.Generator) -> Draw:
    return Draw(generator)


@functools.cache
def drawing(op: Any) -> Callable[..., Any]:
    """`op` as a function of a `Draw` and then its own arguments."""

    def draw(state: Draw, /, *args: Any, **kwargs: Any) -> Any:
        return state.run(op, args, kwargs)

    draw.__name__ = draw.__qualname__ = f"replayable_{op.__name__.partition('.')[0]}"
    return draw


@contextlib.contextmanager
def set_aside(generator: torch.Generator) -> Iterator[None]:
    """Give `generator` a throwaway seed for the time being. Whatever another thread draws from it
    meanwhile is then not drawn again afterwards."""
    before = generator.clone_state()
    try:
        generator.manual_seed(secrets.randbits(63))
        yield
    finally:
        generator.set_state(before.get_state())


def _kind(op: Any, args: tuple[Any, ...]) -> Hashable:
    return op, *(
        (each.shape, each.dtype) if isinstance(each, torch.Tensor) else each
        for each in leaves(args)
    )


@functools.lru_cache(maxsize=4096)
def _advances(kind: Hashable) -> set[int]:
    """How far calls of this kind have been seen to move a CUDA generator of their own."""
    return set()
