"""Run one operator alone, on its own device, for its time, its workspace and its real outputs."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .. import _torch
from ..errors import BudgetError, UnsupportedError
from ..ir import Layout, descriptions, draws, operators, streams, switches, tensors_in
from ..ir.sizes import layout_of
from . import data, memory, store, threads, timing
from .kernel import Kernel

ALLOWANCE = 2  # the workspace of an operator that is not run, over the bytes that it moves

_ROUNDS, _MOST_TIMINGS = 3, 8
_TIMING_NS = 10_000_000  # how long to go on repeating one operator in one round
_MOST_PROBES = 8


@dataclass(frozen=True)
class Measurement:
    """What a kernel allocated when it ran alone. `outputs` gives the layout and storage bytes of
    each tensor, by its place in the result."""

    workspace_bytes: int
    outputs: dict[tuple[int, ...], tuple[Layout, int]]


def measure(kernel: Kernel) -> Measurement:
    """An operator that planning may not run gets an allowance, and its outputs stay unknown."""
    if descriptions.describe(kernel.op).has_hidden_state:
        read = sum(map(data.extent_bytes, kernel.layouts))
        return Measurement(ALLOWANCE * read + threads.call_workspace_bound(kernel.device), {})
    thread = threads.token() if chooses_by_trial(kernel) else 0
    key = _key(kernel, thread, kernel.op in descriptions.allowed)
    return store.get_or_make(key, partial(_measure, kernel))


def result_layouts(kernel: Kernel) -> dict[tuple[int, ...], Layout]:
    """From one run, which neither waits for the device nor resets its peak statistics."""

    def observe(run: Callable[[], Any]) -> dict[tuple[int, ...], Layout]:
        return {path: layout_of(tensor) for path, tensor in tensors_in(run())}

    if descriptions.describe(kernel.op).has_hidden_state:
        return {}
    return store.get_or_make(_key(kernel, "layouts"), partial(_on_made_up_data, kernel, observe))


def chooses_by_trial(kernel: Kernel) -> bool:
    """Under `cudnn.benchmark`, each thread times the algorithms when it first meets a shape."""
    if kernel.device.type != "cuda" or "convolution" not in kernel.op.__name__:
        return False
    with switches.set_to(kernel.switches):
        return torch.backends.cudnn.benchmark


def times_ns(kernels: Sequence[Kernel], rounds: int = _ROUNDS) -> list[int]:
    """Each kernel's best time: noise only ever adds. The kernels take turns, so that one busy
    moment of the machine cannot spoil every timing of one of them."""
    timings: list[list[int]] = [store.get_or_make(_key(each, "times"), list) for each in kernels]
    for turn in range(rounds):
        for kernel, known in zip(kernels, timings, strict=True):
            if len(known) <= turn:
                known.append(_time_ns(kernel))
    return [min(each[:rounds]) for each in timings]


def environment(device: torch.device) -> str:
    """All else that a measurement depends on."""
    cuda = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if cuda else torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__} on {name} with {store.settings(cuda)}"


def _key(kernel: Kernel, *more: Any) -> tuple[Any, ...]:
    return kernel, store.settings(kernel.device.type == "cuda"), *more


def _measure(kernel: Kernel) -> Measurement:
    device = kernel.device
    if kernel.op in descriptions.allowed:
        _check_draws_nothing(kernel)

    def observe(run: Callable[[], Any]) -> Measurement:
        if device.type == "cuda":
            run()  # cudnn.benchmark tries its algorithms
            usage = memory.cuda_scratch_bound(run, device)
            torch.cuda.synchronize(device)  # so that an error on the device names this kernel
        else:
            usage = memory.watch(run, device)
        outputs = {
            path: (layout_of(tensor), tensor.untyped_storage().nbytes())
            for path, tensor in tensors_in(usage.result)
        }
        return Measurement(usage.peak - max(usage.kept, 0), outputs)

    return _on_made_up_data(kernel, observe)


def _check_draws_nothing(kernel: Kernel) -> None:
    """Another thread may draw meanwhile, so one run in which no generator moves is enough."""

    def moves(run: Callable[[], Any]) -> bool:
        before = streams.Bookmark()
        run()
        return before.has_moved()

    for _ in range(_MOST_PROBES):
        start = streams.Bookmark()
        if not _on_made_up_data(kernel, moves):
            return
        if start.is_alone():
            start.rewind()
            break
    raise UnsupportedError(
        f"cannot plan this step: {kernel.op} was given to allow_rerun, but it draws random numbers"
        " (or another thread does). Leave allow_rerun out, or give the operator the tag"
        " nondeterministic_seeded and an argument named generator."
    )


def _time_ns(kernel: Kernel) -> int:
    is_gpu = kernel.device.type == "cuda"
    clock = partial(timing.cold_ns, device=kernel.device) if is_gpu else timing.host_ns

    def observe(run: Callable[[], Any]) -> int:
        timings = [clock(run)]
        while len(timings) < _MOST_TIMINGS and sum(timings) < _TIMING_NS:
            timings.append(clock(run))
        return max(min(timings), 1)

    return _on_made_up_data(kernel, observe)


def _on_made_up_data(kernel: Kernel, observe: Callable[[Callable[[], Any]], Any]) -> Any:
    assert not descriptions.describe(kernel.op).has_hidden_state
    if kernel.in_backward:
        return threads.on_autograds_thread(partial(_attempts, kernel, observe), kernel.device)
    return _attempts(kernel, observe)


def _attempts(kernel: Kernel, observe: Callable[[Callable[[], Any]], Any]) -> Any:
    """Zero is a valid index, and one is a valid length. The CPU's kernels can be asked which they
    want. A card cannot: after an error there, nothing else runs."""
    failure: Exception | None = None
    for integer in (0,) if kernel.device.type == "cuda" else (0, 1):
        try:
            with _apart(kernel), _call_of(kernel, integer) as call:
                return observe(partial(_run, *call))
        except torch.OutOfMemoryError as error:
            needed = sum(map(data.extent_bytes, kernel.layouts))
            message = f"{kernel.op.__name__} does not fit on {kernel.device} even alone"
            raise BudgetError(
                f"{message}: use a smaller batch, or free memory on it", needed
            ) from error
        except (RuntimeError, IndexError, ValueError) as error:
            failure = error
    is_lost = isinstance(failure, torch.AcceleratorError)
    advice = " The error was on the device: restart the process." if is_lost else ""
    raise UnsupportedError(
        f"cannot plan this step: {kernel.op} fails on made-up data, so its memory cannot be"
        f" measured ({(str(failure).splitlines() or [repr(failure)])[0]}). Plan a submodule that"
        f" does not use it.{advice}"
    ) from failure


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    with _torch.below_autograd():
        return op(*args, **kwargs)


@contextlib.contextmanager
def _call_of(kernel: Kernel, integer: int) -> Iterator[tuple[Any, Any, Any]]:
    """Only cuDNN's recurrent dropout needs the shared generator, and only `mode="graph"` asks."""
    op, (args, kwargs) = kernel.op, data.arguments(kernel, integer)
    if not operators.is_random(op, args, kwargs):
        yield operators.executable(op), args, kwargs
        return
    shared = operators.default_generator(kernel.device)
    if call := streams.diverted(op, args, kwargs, shared.clone_state()):
        yield call, (), {}
    else:
        with draws.set_aside(shared):
            yield op, args, kwargs


@contextlib.contextmanager
def _apart(kernel: Kernel) -> Iterator[None]:
    """Leave the user's modes and switches out of it."""
    device = kernel.device
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # old tensors that it freed would be taken for the kernel's own
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(_torch.undisturbed())
        stack.enter_context(_torch.autocast_off())
        stack.enter_context(torch.no_grad())
        stack.enter_context(switches.set_to(kernel.switches))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield
