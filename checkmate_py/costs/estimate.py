"""A repeatable roofline: an operator takes as long as its arithmetic or its memory traffic."""

import math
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

# The FLOPs for each query element and key: two matrix products forward, and five backward.
_CPU_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (0, 4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 10),
}


def flops(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of the matrix products, convolutions, attention or recurrence in one call."""
    name = op.__name__.partition(".")[0]
    if name in _CPU_ATTENTION:
        query, factor = _CPU_ATTENTION[name]
        return factor * args[query].numel() * args[query + 1].shape[-2]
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
        work = flops(kernel.op, *kernel.arguments(_meta), _returned(results))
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
