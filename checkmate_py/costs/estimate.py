"""A repeatable roofline: an operator takes as long as its arithmetic or its memory traffic."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from ..ir import Layout
from ..lowering import kernels
from .kernel import Kernel

aten = torch.ops.aten


class _Machine(NamedTuple):
    flops_per_ns: int
    bytes_per_ns: int
    launch_ns: int


# Only the ratios matter. The GPU's are round figures for tensor cores and their memory.
_MACHINES = {"cpu": _Machine(100, 10, 1000), "cuda": _Machine(150_000, 1500, 4000)}

_ATTENTION = re.compile(r"_scaled_dot_product_\w+_attention(_for_cpu)?(_backward)?")


def flops(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of the matrix products, convolutions, attention or recurrence in one call."""
    name = op.__name__.partition(".")[0]
    if attention := _ATTENTION.fullmatch(name):
        # Torch 2.11's own formulas reject grouped queries. Backward has three products as wide as
        # the keys and two as wide as the values; forward has one of each.
        query, key, value = args[1:4] if attention[2] else args[:3]
        of_keys, of_values = (3, 2) if attention[2] else (1, 1)
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
        return 2 * pairs * (of_keys * key.shape[-1] + of_values * value.shape[-1])
    if name in ("cudnn_rnn", "cudnn_rnn_backward"):
        steps, weights = math.prod(args[0].shape[:-1]), sum(each.numel() for each in args[1])
        return (4 if name.endswith("backward") else 2) * steps * weights
    if name in ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"):
        steps = math.prod(args[0].shape[:-1])
        return (4 if name.endswith("backward") else 2) * steps * (args[1].numel() + args[2].numel())
    if name == "_grouped_mm":
        a, b = args[:2]
        return 2 * math.prod(a.shape if b.dim() == 3 else a.shape[-2:]) * b.shape[-1]
    formula = flop_registry.get(getattr(op, "overloadpacket", None))
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def estimate_ns(kernel: Kernel, results: dict[tuple[int, ...], Layout]) -> int:
    """`results` holds what the call returns or writes, each by its place in the return value."""
    if kernel.op is kernels.convolution_backward:
        kernel = replace(kernel, op=aten.convolution_backward.default)
    machine = _MACHINES[kernel.device.type]
    name = kernel.op.__name__
    if "empty" in name:
        return machine.launch_ns
    layouts = [*kernel.layouts, *results.values()]
    moved = sum(math.prod(layout.shape) * layout.dtype.itemsize for layout in layouts)
    work = 0
    if any(kind in name for kind in ("attention", "rnn", "grouped_mm")) or _has_formula(kernel.op):
        args, kwargs = kernel.arguments(lambda operand: _meta(operand.layout))
        work = flops(kernel.op, args, kwargs, _returned(results))
    return max(work // machine.flops_per_ns, moved // machine.bytes_per_ns, machine.launch_ns)


def _has_formula(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in flop_registry


def _meta(layout: Layout) -> torch.Tensor:
    return torch.empty(layout.shape, dtype=layout.dtype, device="meta")


def _returned(results: dict[tuple[int, ...], Layout]) -> Any:
    if () in results:
        return _meta(results[()])
    places = range(max((path[0] for path in results), default=0) + 1)
    return [_meta(results[(place,)]) if (place,) in results else None for place in places]
