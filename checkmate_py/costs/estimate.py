"""What a call does, in FLOPs and bytes, and from that how long it takes."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ir import Layout, leaves, switches
from ..ir.descriptions import describe
from . import rates
from .kernel import Kernel
from .rates import Rates, Work

NO_WORK = Work()

_LAUNCH_BOUND = 8  # a kernel that is estimated at under so many of the shortest is mostly launch
_PRECISIONS = {torch.float16: "float16", torch.float64: "float64"}


def flops(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of the matrix products, convolutions, attention or recurrence in one call."""
    formula = describe(op).flops
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def estimate_ns(kernel: Kernel, results: dict[tuple[int, ...], Layout]) -> int:
    """At the published rates of the kernel's device."""
    return rates.of(kernel.device, "estimate").ns(work_of(kernel, results))


def work_of_call(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, moved_bytes: int
) -> Work:
    """Under the switches in force."""
    if not (count := flops(op, args, kwargs, result)):
        return Work(0, moved_bytes)
    tensors = (each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor))
    floating = (each.dtype for each in tensors if each.dtype.is_floating_point)
    # Its scales, statistics and sums may be wider than the dtype that it is worked in.
    narrowest = min(floating, key=lambda each: each.itemsize, default=torch.bfloat16)
    return Work(count, moved_bytes, precision_of(narrowest, op.__name__))


def work_of(kernel: Kernel, results: dict[tuple[int, ...], Layout]) -> Work:
    """`results` holds what the call returns or writes, each by its place in the return value."""
    known = describe(kernel.op)
    if not known.moves_data:
        return NO_WORK
    layouts = [*kernel.layouts, *results.values()]
    moved = sum(layout.nbytes for layout in layouts)
    if not known.flops:
        return Work(0, moved)
    args, kwargs = kernel.arguments(lambda operand: _meta(operand.layout))
    given = kernel.switches
    count = work_of_call if given is None else switches.bound(work_of_call, given)
    return count(kernel.op, args, kwargs, _returned(results), moved)


def precision_of(dtype: torch.dtype, operator: str) -> str:
    """Under the switches in force. What is narrower than 16 bits counts as bfloat16."""
    if dtype is not torch.float32:
        return _PRECISIONS.get(dtype, "bfloat16")
    cudnn: Any = torch.backends.cudnn
    if "conv" in operator:
        setting = cudnn.conv.fp32_precision
    elif "rnn" in operator:
        setting = cudnn.rnn.fp32_precision
    else:
        setting = torch.backends.cuda.matmul.fp32_precision
    return "tf32" if setting == "tf32" else "float32"


def scaled_ns(timed_ns: int, timed: Work, work: Work, device: Rates) -> int:
    """A kernel's time for `work`, from a timing at another size. One that was mostly a launch says
    nothing of the kernel's speed, so only the added work is added to it."""
    then, now = device.ns(timed), device.ns(work)
    if then < min(now, _LAUNCH_BOUND * device.shortest_ns):
        return timed_ns + now - then
    return max(round(timed_ns * now / then), 1)


def _meta(layout: Layout) -> torch.Tensor:
    return torch.empty(layout.shape, dtype=layout.dtype, device="meta")


def _returned(results: dict[tuple[int, ...], Layout]) -> Any:
    if () in results:
        return _meta(results[()])
    places = range(max((path[0] for path in results), default=0) + 1)
    return [_meta(results[(place,)]) if (place,) in results else None for place in places]
