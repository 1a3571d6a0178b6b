"""Run one operator alone, on its own device, for its time, its workspace and its real outputs."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from .. import _torch, operators
from ..capture.shapes import layout_of
from ..errors import BudgetError, UnsupportedError
from ..ir import Layout, tensors_in
from . import memory
from .kernel import Kernel

_CACHE_SIZE = 4096
_ROUNDS, _MOST_TIMINGS = 3, 8
_TIMING_NS = 10_000_000  # how long to go on repeating one operator in one round
_CUDA_BATCH = 8  # launches between two events, so that launch latency overlaps as in a step


@dataclass(frozen=True)
class Measurement:
    """`outputs` gives the layout and storage bytes of each tensor, by its place in the result."""

    workspace_bytes: int
    outputs: dict[tuple[int, ...], tuple[Layout, int]]


def measure(kernel: Kernel) -> Measurement:
    return _measure(kernel, _settings())


def times_ns(kernels: Sequence[Kernel]) -> list[int]:
    """Each kernel's best time: noise only ever adds. The kernels take turns, so that one busy
    moment of the machine cannot spoil every timing of one of them."""
    settings = _settings()
    rounds = [[_time_ns(each, settings, turn) for each in kernels] for turn in range(_ROUNDS)]
    return list(map(min, *rounds))


def environment(device: torch.device) -> str:
    """All else that a measurement depends on."""
    cuda = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if cuda else torch.backends.cpu.get_cpu_capability()
    name += ", expandable segments" if cuda and memory.expandable_segments() else ""
    return f"torch {torch.__version__} on {name} with {_settings()}"


def warm_up(device: torch.device) -> None:
    """cuBLAS takes a lasting workspace for each thread and stream. Have it take those of forward
    and of autograd's thread now, so that they are not new memory in the first step."""
    if device.type == "cuda":
        with _apart(device), torch.enable_grad():
            x = torch.ones(16, 16, device=device, requires_grad=True)
            product = torch.addmm(x[0], x, x)
            product.register_hook(lambda gradient: torch.addmm(gradient[0], gradient, gradient))
            torch.autograd.grad(product.sum(), x)


def _settings() -> tuple[Any, ...]:
    return torch.get_num_threads(), torch.get_default_dtype(), _torch.kernel_switches()


@lru_cache(maxsize=_CACHE_SIZE)
def _measure(kernel: Kernel, settings: tuple[Any, ...]) -> Measurement:
    device = kernel.device

    def observe(run: Callable[[], Any]) -> Measurement:
        if device.type == "cuda":
            run()  # cuBLAS takes its lasting workspace, and cudnn.benchmark tries its algorithms
            usage = memory.cuda_scratch_bound(run, device)
        else:
            usage = memory.watch(run, device)
        outputs = {
            path: (layout_of(tensor), tensor.untyped_storage().nbytes())
            for path, tensor in tensors_in(usage.result)
        }
        return Measurement(usage.peak - max(usage.kept, 0), outputs)

    return _on_made_up_data(kernel, observe)


@lru_cache(maxsize=_ROUNDS * _CACHE_SIZE)
def _time_ns(kernel: Kernel, settings: tuple[Any, ...], turn: int) -> int:
    clock = _cuda_ns if kernel.device.type == "cuda" else _host_ns

    def observe(run: Callable[[], Any]) -> int:
        timings = [clock(run)]
        while len(timings) < _MOST_TIMINGS and sum(timings) < _TIMING_NS:
            timings.append(clock(run))
        return max(min(timings), 1)

    return _on_made_up_data(kernel, observe)


def _host_ns(run: Callable[[], Any]) -> int:
    start = time.perf_counter_ns()
    run()
    return time.perf_counter_ns() - start


def _cuda_ns(run: Callable[[], Any]) -> int:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(_CUDA_BATCH):
        run()
    end.record()
    end.synchronize()
    return round(start.elapsed_time(end) * 1e6 / _CUDA_BATCH)


def _on_made_up_data(kernel: Kernel, observe: Callable[[Callable[[], Any]], Any]) -> Any:
    """Zero is a valid index, and one is a valid length or divisor: one of them serves."""
    failure: Exception | None = None
    # The workspace of a bag's backward grows with the number of bags that are not empty.
    bags = kernel.op is torch.ops.aten._embedding_bag_backward.default
    for integer in (1, 0) if bags and kernel.layouts[0].shape[0] > 1 else (0, 1):
        try:
            with _apart(kernel.device):
                args, kwargs = kernel.arguments(partial(_filled, integer=integer))
                if kernel.op is torch.ops.aten._grouped_mm.default:
                    _share_out_groups(kernel.op, args, kwargs)
                return observe(partial(_run, operators.executable(kernel.op), args, kwargs))
        except torch.OutOfMemoryError as error:
            needed = sum(_extent(layout) * layout.dtype.itemsize for layout in kernel.layouts)
            message = f"{kernel.op.__name__} does not fit on {kernel.device} even alone"
            raise BudgetError(f"{message}: use a smaller batch", needed) from error
        except (RuntimeError, IndexError, ValueError) as error:
            failure = error
    raise UnsupportedError(
        f"cannot plan this step: {kernel.op} fails on made-up data, so its memory cannot be"
        f" measured ({str(failure).splitlines()[0]}). Plan a submodule that does not use it."
    ) from failure


def _share_out_groups(op: Any, args: Any, kwargs: Any) -> None:
    """Empty groups would take no time, so give each expert an equal part of the rows."""
    (a, b), ends = args[:2], operators.argument(op, args, kwargs, "offs")
    if ends is not None:
        rows = b.shape[1] if a.dim() == 3 else a.shape[0] if b.dim() == 3 else a.shape[1]
        ends.copy_(torch.arange(1, len(ends) + 1) * (rows // len(ends) // 8 * 8))


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    with _torch.below_autograd():
        return op(*args, **kwargs)


@contextlib.contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Leave the user's modes and random state out of it."""
    generator = operators.default_generator(device)
    with (
        _torch.undisturbed(),
        _torch.autocast_off(),
        torch.no_grad(),
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
    ):
        state = generator.get_state()
        try:
            yield
        finally:
            generator.set_state(state)


def _extent(layout: Layout) -> int:
    steps = zip(layout.shape, layout.stride, strict=True)
    return 0 if 0 in layout.shape else 1 + sum((size - 1) * stride for size, stride in steps)


def _filled(layout: Layout, integer: int) -> torch.Tensor:
    dtype = layout.dtype
    value = 0.5 if dtype.is_floating_point or dtype.is_complex else dtype is torch.bool or integer
    storage = torch.full((_extent(layout),), value, dtype=dtype, device=layout.device)
    tensor = storage.as_strided(layout.shape, layout.stride)
    if (
        dtype.is_floating_point
        and tensor.dim() > 1
        and layout.shape[-1] == layout.shape[-2]
        and tensor.is_contiguous()
    ):
        tensor.diagonal(dim1=-2, dim2=-1).fill_(1.0)  # so that it can be inverted or factored
    return tensor
