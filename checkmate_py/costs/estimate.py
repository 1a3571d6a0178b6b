"""A repeatable roofline: an operator takes as long as its arithmetic or its memory traffic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..ir import Layout
from ..ir.descriptions import describe
from .kernel import Kernel


class Machine(NamedTuple):
    flops_per_ns: int
    bytes_per_ns: int
    launch_ns: int


# Only the ratios matter. The GPU's are round figures for tensor cores and their memory.
MACHINES = {"cpu": Machine(100, 10, 1000), "cuda": Machine(150_000, 1500, 4000)}


def flops(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of the matrix products, convolutions, attention or recurrence in one call."""
    formula = describe(op).flops
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def estimate_ns(kernel: Kernel, results: dict[tuple[int, ...], Layout]) -> int:
    """`results` holds what the call returns or writes, each by its place in the return value."""
    known = describe(kernel.op)
    if not known.moves_data:
        return roofline_ns(kernel.device, 0, 0)
    layouts = [*kernel.layouts, *results.values()]
    moved = sum(math.prod(layout.shape) * layout.dtype.itemsize for layout in layouts)
    work = 0
    if known.flops:
        args, kwargs = kernel.arguments(lambda operand: _meta(operand.layout))
        work = flops(kernel.op, args, kwargs, _returned(results))
    return roofline_ns(kernel.device, work, moved)


def roofline_ns(device: torch.device, work: int, moved_bytes: int) -> int:
    machine = MACHINES[device.type]
    return max(work // machine.flops_per_ns, moved_bytes // machine.bytes_per_ns, machine.launch_ns)


def _meta(layout: Layout) -> torch.Tensor:
    return torch.empty(layout.shape, dtype=layout.dtype, device="meta")


def _returned(results: dict[tuple[int, ...], Layout]) -> Any:
    if () in results:
        return _meta(results[()])
    places = range(max((path[0] for path in results), default=0) + 1)
    return [_meta(results[(place,)]) if (place,) in results else None for place in places]
