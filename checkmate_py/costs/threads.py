"""CUDA's backward runs on a thread of its own, and cuBLAS and cuDNN keep state for each thread."""

import atexit
import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch
from . import memory

T = TypeVar("T")

_THREAD = threading.local()
_TOKENS = itertools.count(1)


def on_autograds_thread(work: Callable[[], T], device: torch.device) -> T:
    """Call `work` where, and on the stream on which, a backward that began here would run."""
    found: list[T] = []
    _wait_at_exit(device)
    with _torch.undisturbed(), _torch.autograd_on():
        leaf = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        _torch.bare_backward(_Errand.apply(leaf, lambda: found.append(work())))
    return found.pop()


class _Errand(torch.autograd.Function):
    """Has autograd's own thread call a function, as the backward of an empty tensor."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, work: Callable[[], None]) -> Tensor:
        ctx.work = work
        return torch.empty_like(leaf)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        work, ctx.work = ctx.work, None
        work()
        return None, None


@functools.cache
def _wait_at_exit(device: torch.device) -> None:
    """Autograd's thread releases its last task after backward has returned. If that frees a Python
    object while the interpreter shuts down, the process aborts. A later task comes after it."""
    with _torch.undisturbed(), _torch.autograd_on():
        last = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True).view(0)
    process = os.getpid()

    @atexit.register
    def wait() -> None:
        if os.getpid() == process:  # a forked child has no such thread
            _torch.bare_backward(last)


def warm_up(cards: Sequence[torch.device]) -> None:
    """Where torch keeps cuBLAS's workspace, it takes one for each thread and stream. Have it take
    those of this thread and of autograd's now, so that they do not come in the middle of a step."""
    places = tuple((card, torch.cuda.current_stream(card).cuda_stream) for card in cards)
    warm = vars(_THREAD).setdefault("warm", {()})
    if places in warm:
        return
    before = sum(map(torch.cuda.memory_allocated, cards))
    for card in cards:
        _use_libraries(card)
        call_workspace_bytes(card)  # or it might first be asked on a stream that is not warm
        for each in cards:  # a step's backward runs on the thread of one of its cards
            on_autograds_thread(functools.partial(_use_libraries, card), each)
    _THREAD.taken_bytes = taken_bytes() + sum(map(torch.cuda.memory_allocated, cards)) - before
    warm.add(places)


def taken_bytes() -> int:
    """All that `warm_up` has taken when called from this thread."""
    return getattr(_THREAD, "taken_bytes", 0)


def call_workspace_bytes(card: torch.device) -> int:
    """What cuBLAS takes for the length of each call. That is nothing where torch keeps its
    workspace, as it does in 2.14, and in 2.16 under TORCH_CUBLAS_WORKSPACE_CACHE=1."""
    return _call_workspace_bytes(card, _torch.blas_workspace_settings())


def call_workspace_bound(device: torch.device) -> int:
    """The most that the allocator may count for that, on any device."""
    if device.type != "cuda":
        return 0
    return memory.block_bytes(call_workspace_bytes(device), device)


@functools.cache
def _call_workspace_bytes(card: torch.device, settings: tuple[int, ...]) -> int:
    """Read from counters that only grow, since the peak statistics may be the user's."""
    with _torch.undisturbed(), _torch.autocast_off(), torch.no_grad():
        x, product = torch.ones(2, 16, 16, dtype=torch.float32, device=card)
        before = _torch.requested_bytes(card)[0]["freed"]
        torch.mm(x, x, out=product)
        return _torch.requested_bytes(card)[0]["freed"] - before


def token() -> int:
    """A number for this thread which, unlike its id, no later thread is given."""
    return vars(_THREAD).setdefault("token", next(_TOKENS))


def _use_libraries(device: torch.device) -> None:
    with _torch.undisturbed(), _torch.autocast_off(), torch.no_grad():
        x = torch.ones(16, 16, dtype=torch.float32, device=device)
        torch.addmm(x[0], x, x).mm(x)
        _torch.choose_attention(x[None, None])
