"""Measure real training steps, with none of the planner's own accounting."""

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch.profiler is otherwise noisy

MIB = 2**20

Key = TypeVar("Key")
Results = dict[str, Tensor | None]


def train_step(module: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    """Forward and backward from no gradients, for a module that returns its loss."""
    module.zero_grad()
    loss = module(*inputs)
    loss.backward()
    return loss.detach()


def peak_bytes(work: Callable[[], object], device: str | torch.device = "cpu") -> int:
    """The most that `work` holds at once. It must not free tensors older than itself."""
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as recording:
        work()
    assert recording.kineto_results is not None
    events = (each for each in recording.kineto_results.events() if each.name() == "[memory]")
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return max(accumulate(changes, initial=0))


def step_peak_bytes(module: nn.Module, inputs: Sequence[Tensor], warm_up: bool = True) -> int:
    """The peak of one step. A first one, to warm up, plans, compiles and fills library caches."""
    if warm_up:
        train_step(module, inputs)
    module.zero_grad()
    peak = peak_bytes(partial(train_step, module, inputs), inputs[0].device)
    module.zero_grad()
    return peak


def best_seconds(
    steps: Mapping[Key, Callable[[], object]], rounds: int = 5, device: str | torch.device = "cpu"
) -> dict[Key, float]:
    """Each step's best time. The steps take turns, so a machine that drifts treats all alike."""

    def now() -> float:
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    best = dict.fromkeys(steps, math.inf)
    for _ in range(rounds):
        for key, step in steps.items():
            start = now()
            step()
            best[key] = min(best[key], now() - start)
    return best


class Spread(NamedTuple):
    """A median and its quartiles."""

    median: float
    low: float
    high: float

    def scaled(self, factor: float, origin: float = 0) -> "Spread":
        return Spread(*(factor * (each - origin) for each in self))

    def columns(self, name: str) -> dict[str, float]:
        return dict(zip(spread_columns(name), self, strict=True))


def spread_columns(*names: str) -> tuple[str, ...]:
    return tuple(name + end for name in names for end in ("", "_low", "_high"))


def spread(values: Sequence[float]) -> Spread:
    if len(values) == 1:
        return Spread(values[0], values[0], values[0])
    low, median, high = statistics.quantiles(values, method="inclusive")
    return Spread(median, low, high)


class Rounds(Generic[Key]):
    """Times of training steps. A round runs each module once, and two are compared round by round.

    So a machine that drifts treats all alike. Each round starts one module further on, since a
    step's time depends a little on the memory that the one before it has freed.
    """

    def __init__(self, modules: Mapping[Key, nn.Module], inputs: Sequence[Tensor], count: int):
        steps = [(key, partial(train_step, each, inputs)) for key, each in modules.items()]
        starts = (index % len(steps) for index in range(count))
        self._times = [
            best_seconds(dict(steps[start:] + steps[:start]), 1, inputs[0].device)
            for start in starts
        ]

    def seconds(self, key: Key) -> float:
        return statistics.median(each[key] for each in self._times)

    def ratio(self, key: Key, base: Key) -> Spread:
        return spread([each[key] / each[base] for each in self._times])

    def extra_seconds(self, key: Key, base: Key) -> Spread:
        return spread([each[key] - each[base] for each in self._times])


def results(module: nn.Module, inputs: Sequence[Tensor], seed: int = 1) -> Results:
    """The loss, gradients, buffers and random state after one seeded step, on the CPU.

    The buffers are put back, so two modules that share them can be compared.
    """
    buffers = dict(module.named_buffers())
    saved = {name: buffer.clone() for name, buffer in buffers.items()}
    torch.manual_seed(seed)
    seen: Results = {"loss": train_step(module, inputs), "random state": torch.get_rng_state()}
    if inputs[0].is_cuda:
        seen["CUDA random state"] = torch.cuda.get_rng_state(inputs[0].device)
    seen.update((f"gradient {name}", each.grad) for name, each in module.named_parameters())
    seen.update((f"buffer {name}", each) for name, each in module.named_buffers())
    seen = {
        name: each if each is None else each.to("cpu", copy=True) for name, each in seen.items()
    }
    for name, buffer in buffers.items():
        buffer.copy_(saved[name])
    module.zero_grad()
    return seen


def differences(
    want: Results, got: Results, tolerance: float = 1e-4, noise: float = 1e-7
) -> list[str]:
    """The names whose values differ by more than `noise` plus `tolerance` of the largest magnitude.

    At tolerance 0 the bits must be equal.
    """

    def agree(a: Tensor | None, b: Tensor | None) -> bool:
        if a is None or b is None:
            return a is b
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        if torch.equal(_bits(a), _bits(b)):
            return True
        if not tolerance or not a.is_floating_point():
            return False
        return bool((a - b).abs().max() <= tolerance * a.abs().max() + noise)

    shared = want.keys() & got.keys()
    return [name for name in want | got if name not in shared or not agree(want[name], got[name])]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)
