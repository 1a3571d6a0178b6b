"""The time and the peak of one training step: measured on a card or a CPU, modelled on the stub.

A card runs no faster than the host can feed it, so the model takes the longer of two times. The
host's is the process's CPU time on the stub, where kernels do nothing, and a cost for each launch.
The device's is a roofline, with none of the planner's own prices.
"""

import contextlib
import gc
import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from . import harness, measuring

# Round figures for what an H100 reaches in bfloat16, which is less than its published rates.
_FLOPS_PER_SECOND, _BYTES_PER_SECOND = 650e12, 2.8e12
_LAUNCH_SECONDS, _SHORTEST_KERNEL_SECONDS = 4e-6, 2e-6
_MOVE_NOTHING = "empty", "_unsafe_view", "set_"

MODELLED = (
    "A MODEL of an H100, not a measurement: no time here was taken on a card. A step is the longer"
    f" of the host's CPU time on the stub, with {1e6 * _LAUNCH_SECONDS:.0f} us for each launch, and"
    f" a roofline at {_FLOPS_PER_SECOND / 1e12:.0f} TFLOP/s and {_BYTES_PER_SECOND / 1e12} TB/s."
)

Work = Callable[[], object]


class _Roofline(TorchDispatchMode):
    """Adds up the time that the card would spend on each operator that runs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each not in (Tensor, nn.Parameter, FakeTensor) for each in types):
            return NotImplemented  # the subclass goes first, and we see the operators that it runs
        result, name = op(*args, **(kwargs := kwargs or {})), str(op)
        if getattr(op, "is_view", False) or any(each in name for each in _MOVE_NOTHING):
            return result
        # A look-up reads a few rows of its table, and not all of it.
        touched = result if op is torch.ops.aten.embedding.default else (args, kwargs, result)
        tensors = filter(torch.is_tensor, tree_leaves(touched))
        if moved_bytes := sum(each.nbytes for each in tensors if each.is_cuda):
            arithmetic = _flops(op, args, kwargs, result) / _FLOPS_PER_SECOND
            traffic = moved_bytes / _BYTES_PER_SECOND
            self.seconds += max(arithmetic, traffic, _SHORTEST_KERNEL_SECONDS)
        return result


def _flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    packet: Any = getattr(op, "overloadpacket", None)
    formula = flop_registry.get(torch.ops.aten.addmm if packet is torch.ops.aten.addmm_ else packet)
    if formula is None:
        return 0
    flops = 0
    with contextlib.suppress(AssertionError):  # torch 2.11 has no formula for grouped queries
        flops = formula(*args, **kwargs, out_val=result)
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return flops // 2 if given.get("is_causal") else flops


class Reading(NamedTuple):
    """One step. On the stub its time is the host's alone, and only there are launches counted."""

    seconds: float
    peak_bytes: int
    launches: int = 0


class Meter:
    """Reads steps on one device. `is_model` says that it is the stub."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.is_model = device == "cuda" and torch.cuda.get_device_name() == harness.STUB

    def __str__(self) -> str:
        if self.is_model:
            return MODELLED
        if self.device == "cpu":
            return "A MEASUREMENT of wall time on the CPU, which says nothing of a card."
        return f"A MEASUREMENT of wall time, with synchronization: {torch.cuda.get_device_name()}."

    def read(self, work: Work, is_timed: bool = True) -> Reading:
        """The CPU's peak takes the profiler, so a step that is timed there has a peak of zero."""
        readings = []

        def timed() -> None:
            readings.append(self._on_the_host(work) if self.is_model else self._by_the_clock(work))

        if is_timed and self.device == "cpu":
            gc.collect()
            return self._by_the_clock(work)
        peak_bytes = measuring.peak_bytes(timed, self.device)
        return readings[0]._replace(peak_bytes=peak_bytes)

    def device_seconds(self, work: Work) -> float:
        """The roofline's time for a step. It is zero off the stub, where the clock covers it."""
        if not self.is_model:
            return 0.0
        with _Roofline() as roofline:
            work()
        return roofline.seconds

    def _by_the_clock(self, work: Work) -> Reading:
        wait = torch.cuda.synchronize if self.device == "cuda" else torch.cpu.synchronize
        wait()
        start = time.perf_counter()
        work()
        wait()
        return Reading(time.perf_counter() - start, 0)

    def _on_the_host(self, work: Work) -> Reading:
        counters = importlib.import_module("tests.cuda_stub.counters")
        before, start = counters.read(), time.process_time()
        work()
        seconds, launches = time.process_time() - start, (counters.read() - before).launches
        return Reading(seconds + _LAUNCH_SECONDS * launches, 0, launches)
