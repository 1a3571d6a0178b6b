"""Keep planning away from the random generators that every thread shares.

A prefetching thread may draw at any moment. It would get numbers twice from a generator that was
rewound, so planning draws from copies, and rewinds only where no other thread can have drawn.
"""

import contextlib
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from .. import _torch, threads
from . import operators
from .descriptions import describe
from .step import leaves

PROGRESS_THREAD = "checkmate-progress"  # the name of one that draws no random numbers

_copies: ContextVar[dict[int, torch.Generator] | None] = ContextVar("copies", default=None)


def shared_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def position(generator: torch.Generator) -> Any:
    """A value that changes whenever `generator` is drawn from or seeded, and holds no tensor."""
    with _torch.modes_off(), _torch.function_modes_off():
        return _torch.to_numpy(generator.get_state()).tobytes()


def positions(generators: Iterable[torch.Generator] = ()) -> list[Any]:
    """Those of Python's and NumPy's global generators, and of torch's that are given."""
    numpys = pickle.dumps(np.random.get_state(legacy=False))
    return [random.getstate(), numpys, *map(position, generators)]


class Bookmark:
    """Notes where Python's, NumPy's and torch's generators and any `others` are, to rewind them."""

    def __init__(self, others: Iterable[torch.Generator] = ()) -> None:
        self._threads = other_threads()
        self._generators = [*shared_generators(), *others]
        self._positions = positions(self._generators)
        self._rewinds: list[Callable[[], Any]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state(legacy=False)),
            *(partial(_rewind, each, each.clone_state()) for each in self._generators),
        ]

    def has_moved(self) -> bool:
        return positions(self._generators) != self._positions

    def is_alone(self) -> bool:
        """Whether every other thread has lain in one and the same wait since, as tqdm's does."""
        waits = threading.Condition.wait.__code__
        threads = other_threads()
        return threads == self._threads and all(each.f_code is waits for each in threads.values())

    def rewind(self) -> None:
        """One that has not moved is left alone: any write makes cuDNN seed its dropout anew."""
        rows = zip(self._rewinds, self._positions, positions(self._generators), strict=True)
        for rewind, then, now in rows:
            if now != then:
                rewind()

    def rewind_if_alone(self) -> None:
        if self.is_alone():
            self.rewind()


def _rewind(generator: torch.Generator, copy: torch.Generator) -> None:
    generator.set_state(copy.get_state())


def other_threads() -> dict[int, FrameType]:
    painters = (each.ident for each in threading.enumerate() if each.name == PROGRESS_THREAD)
    ours = {threading.get_ident(), *painters}
    return {ident: frame for ident, frame in threads.frames().items() if ident not in ours}


def in_use(generator: torch.Generator) -> torch.Generator:
    """What a draw from `generator` moves on this thread: within `on_copies`, it may be a copy."""
    if (copies := _copies.get()) is None:
        return generator
    key = _torch.generator_id(generator)
    if key in map(_torch.generator_id, shared_generators()):
        copy_too(generator)
    return copies.get(key, generator)


def copy_too(generator: torch.Generator) -> None:
    """Within `on_copies`, have draws from `generator` move a copy from now on."""
    copies, key = _copies.get(), _torch.generator_id(generator)
    if copies is not None and key not in copies:
        copies[key] = generator.clone_state()


def default_for(args: Any, kwargs: dict[str, Any]) -> torch.Generator:
    """The generator of the device on which a call with these arguments runs."""
    tensors = (each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor))
    devices = (kwargs.get("device"), *(each.device for each in tensors))
    cards = (each for each in devices if each is not None and each.type == "cuda")
    return operators.default_generator(next(cards, torch.device("cpu")))


def diverted(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], generator: torch.Generator
) -> Callable[[], Any] | None:
    """A call that takes the memory of this random one, and draws only from `generator`."""
    if steered := describe(op).steered:
        return partial(steered, generator, *args, **kwargs)
    if not can_be_diverted(op, args, kwargs):
        return None
    if operators.argument(op, args, kwargs, "philox_seed") is not None:
        return partial(op, *args, **kwargs)  # attention's backward reads forward's seed
    # Fused attention takes no generator. Its dropout is made on the fly, and takes no memory.
    for name, value in ("generator", generator), ("dropout_p", 0.0):
        args, kwargs = operators.with_argument(op, args, kwargs, name, value)
    call = partial(op, *args, **kwargs)
    return partial(_with_seed_on_host, call) if "efficient_attention" in op.__name__ else call


def _with_seed_on_host(attend: Callable[[], Any]) -> tuple[Any, ...]:
    """That is where efficient attention leaves it after dropout, and where backward reads it."""
    result = attend()
    seed, offset = (torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2))
    return *result[:2], seed, offset, *result[4:]


def can_be_diverted(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """cuDNN's recurrent layers cannot: their dropout takes memory, and keeps a state of its own."""
    if describe(op).steered or operators.argument(op, args, kwargs, "train") is False:
        return True
    names = {each.name for each in _torch.schema(op).arguments}
    return op.namespace == "aten" and not names.isdisjoint(("generator", "dropout_p"))


class _Diverting(_torch.TorchDispatchMode):
    """Has each random operator draw from the copy of its generator."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operators.is_random(op, args, kwargs):
            given = operators.argument(op, args, kwargs, "generator")
            if call := diverted(op, args, kwargs, in_use(given or default_for(args, kwargs))):
                return call()
        return op(*args, **kwargs)


@contextlib.contextmanager
def on_copies(others: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Have operators draw from copies of torch's shared generators, and of `others`."""
    token = _copies.set({})
    try:
        for generator in others:
            copy_too(generator)
        with _Diverting():
            yield
    finally:
        _copies.reset(token)
