"""`verify`: hold a planned step against the plain one, on the user's own model and data."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from ..budget import format_bytes
from ..costs import memory
from ..errors import InputError
from ..ir import streams
from ..runtime.planned import graphs_for, runner_of, wrap
from ..tracing.restoring import fresh_call, restored
from ..tracing.results import Wanted, only
from ..tracing.tree import flatten, generators_in, loss_of
from .rounding import draws_alike, in_float64


@dataclass(frozen=True)
class Verification:
    """What `verify` found. Print it for a summary.

    Attributes:
        output_difference: The largest absolute difference between the two steps' outputs. It is
            infinite if a tensor is missing on one side, or has another shape or dtype.
        gradient_difference: The same for the gradients.
        buffer_difference: The same for the module's buffers.
        peak_bytes: The measured peak of the planned step.
        baseline_peak_bytes: The measured peak of the plain step.
        exact: False if the plan has tiles or fusion, and so may differ by rounding.
        rounding: For such a plan, eager's own distances from a run in float64, in outputs,
            gradients and buffers, or else the reason why there was no such run.
    """

    output_difference: float
    gradient_difference: float
    buffer_difference: float
    peak_bytes: int
    baseline_peak_bytes: int
    exact: bool = True
    rounding: tuple[float, ...] | str = ()

    def __str__(self) -> str:
        each_kind = "{:.3g} in outputs, {:.3g} in gradients, {:.3g} in buffers".format
        differences = self.output_difference, self.gradient_difference, self.buffer_difference
        lines = [f"Largest difference: {each_kind(*differences)}"]
        if isinstance(self.rounding, str):
            lines.append(f"It rounds differently. By how much is unknown, since {self.rounding}")
        elif self.rounding:
            lines.append(f"Rounding explains: {each_kind(*self.rounding)} (eager against float64)")
        peaks = map(format_bytes, (self.baseline_peak_bytes, self.peak_bytes))
        return "\n".join([*lines, "Measured peak: {} in eager, {} planned".format(*peaks)])


class _Observed(NamedTuple):
    """What one step gave and took, and the dtypes of the gradients that it was started with."""

    outputs: list[Any]
    gradients: list[Any]
    buffers: list[Any]
    peak_bytes: int
    tangents: tuple[torch.dtype, ...]


def verify(planned: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Run a planned and a plain step from the same state, compare them, and restore the state.

    `planned` is what `solve` returned, and the other arguments are those of one call. Both steps
    run on copies of them that keep their strides, shared storage and attributes.

    The plain step must fit in memory, so give a small batch. On a batch that it has no plan for,
    the module's schedule is tried even if no recomputation is needed, and no plan is kept. For
    a plan that is not exact, a copy of the module in float64 must fit too.
    """
    if (runner := runner_of(planned)) is None:
        raise InputError("verify takes the module that checkmate_py.solve returned")
    graphs, request, used_by = graphs_for(planned), runner.planner.request, runner
    module, reason = graphs.module, runner.router.reason
    if graphs is not runner.graphs:  # an assigned forward leaves outputs out by itself
        request = replace(request, mode="auto", outputs=None)
    with torch.inference_mode(False), torch.enable_grad():
        if reason or not graphs.has_captured(*fresh_call(args, kwargs)):
            planned = wrap(module, replace(request, always_recompute=True))
            used_by = runner_of(planned) or runner
            used_by.limit.adviser.guides = runner.limit.adviser.guides
            if reason:
                used_by.router.go_live(reason)
        last = runner.graph_plan
        try:
            _observe(planned, module, args, kwargs)  # plans, outside the measurement
            got, used = _observe(planned, module, args, kwargs), used_by.plan
            want = _observe(partial(_plainly, module, request.outputs), module, args, kwargs)
        finally:
            runner.graph_plan = last
        outputs, gradients, buffers = map(_largest_difference, want[:3], got[:3])
        found = Verification(outputs, gradients, buffers, got.peak_bytes, want.peak_bytes)
        if used is None or used.exact:
            return found
        if not draws_alike(used.solution.prepared.step):
            return replace(found, exact=False, rounding="float64 would draw other random numbers")
        rounding = _rounding(module, request.outputs, args, kwargs, want)
    return replace(found, exact=False, rounding=rounding)


def _plainly(module: nn.Module, wanted: Wanted | None, /, *args: Any, **kwargs: Any) -> Any:
    return only(module(*args, **kwargs), wanted)


def _rounding(
    module: nn.Module, wanted: Wanted | None, args: Any, kwargs: Any, eager: _Observed
) -> tuple[float, ...] | str:
    """Autocast leaves float64 alone."""
    try:
        twin, args, kwargs = in_float64(module, args, kwargs)
        true = _observe(partial(_plainly, twin, wanted), twin, args, kwargs, eager.tangents)
    except (RuntimeError, TypeError) as error:
        return f"the module cannot run in float64 ({next(iter(str(error).splitlines()), '')})"

    def widened(group: list[Any]) -> list[Any]:
        return [t.double() if t is not None and t.is_floating_point() else t for t in group]

    return tuple(map(_largest_difference, map(widened, true[:3]), map(widened, eager[:3])))


def _observe(
    run: Callable[..., Any],
    module: nn.Module,
    args: Any,
    kwargs: Any,
    tangents: tuple[torch.dtype, ...] = (),
) -> _Observed:
    """`tangents` are the dtypes in which to draw the outputs' gradients, if not their own."""
    drawn = list(tangents)
    args, kwargs = fresh_call(args, kwargs)
    inputs, spec = flatten((args, kwargs))
    for each in inputs:
        if each.requires_grad:
            each.retain_grad()
    weights = list(module.parameters())
    devices = (each.device for each in (*weights, *inputs) if each.is_cuda)

    def step() -> list[Any]:
        result = run(*args, **kwargs)
        outputs = flatten(result)[0]
        tracked = [each for each in flatten(loss_of(result))[0] if each.requires_grad]
        tracked = tracked or [each for each in outputs if each.requires_grad]
        drawn.extend(each.dtype for each in tracked[len(drawn) :])
        with _torch.autocast_off():
            torch.autograd.backward(tracked, list(map(_tangent, tracked, drawn)))
        return outputs

    with _restored(module, generators_in(spec)):
        for weight in weights:
            weight.grad = None
        usage = memory.watch(step, next(devices, torch.device("cpu")))
        gradients = [each.grad for each in (*weights, *inputs) if each.requires_grad]
        seen = (usage.result + inputs, gradients, list(module.buffers()))
        outputs, gradients, buffers = ([_on_host(each) for each in group] for group in seen)
    return _Observed(outputs, gradients, buffers, usage.peak, tuple(drawn))


def _tangent(output: Tensor, dtype: torch.dtype) -> Tensor:
    """Not all ones, whose gradient through a softmax or a normalization is zero."""
    generator = torch.Generator(output.device).manual_seed(0)
    return torch.empty_like(output, dtype=dtype).uniform_(0.5, 1.5, generator=generator).to(output)


def _on_host(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().to("cpu", copy=True)


@contextlib.contextmanager
def _restored(module: nn.Module, generators: list[torch.Generator]) -> Iterator[None]:
    """Put back the attributes, tensors, gradients and random state that a step changes."""
    with restored(module, [*generators, *streams.shared_generators()]) as held:
        tensors = {id(value): value for value in held if isinstance(value, Tensor)}.values()
        contents = [(each, _on_host(each)) for each in tensors]
        gradients = [(each, each.grad) for each in module.parameters()]
        try:
            yield
        finally:
            for tensor, old in contents:
                if old is not None and not torch.equal(tensor.detach().cpu(), old):
                    tensor.data.copy_(old)
            for weight, gradient in gradients:
                weight.grad = gradient


def _largest_difference(want: list[Any], got: list[Any]) -> float:
    if len(want) != len(got):
        return math.inf
    return max(map(_difference, want, got), default=0.0)


def _difference(want: Tensor | None, got: Tensor | None) -> float:
    if want is None or got is None:
        return 0.0 if want is got else math.inf
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return math.inf
    unequal = (want != got) & ~(want.isnan() & got.isnan())
    if not unequal.any():
        return 0.0
    wide = torch.complex128 if want.is_complex() else torch.float64
    gaps = (want[unequal].to(wide) - got[unequal].to(wide)).abs()
    return float(gaps.nan_to_num(math.inf, math.inf).max())
