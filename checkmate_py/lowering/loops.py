"""Compile the body of a tile loop, or of an unfused group, as any other step is compiled."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from ..costs.table import Table
from ..ir import Step, kernels, loops, operators
from .codegen import compile_executable
from .graph import lower


def executable(op: Any) -> Any:
    """What to call for any operator of a step."""
    return _compiled(op) if isinstance(op, loops.Loop) else operators.executable(op)


def forward_of(body: Step) -> Callable[..., Any]:
    """A body's views are made by strides, and a kernel may choose other strides at another size.
    So each result is checked as it comes, and measuring has left room for a copy."""
    table = Table(body, abstract=True)
    everything = frozenset(range(len(table.buffers)))
    lowered = lower(table, tuple(range(len(body.calls))), everything, frozenset())
    for node in lowered.graph.nodes:
        if node.target is kernels.conform:
            node.target = loops.reorder
    return compile_executable(body, lowered).forward


@lru_cache(maxsize=256)
def _compiled(loop: loops.Loop) -> Callable[..., list[Tensor]]:
    body = forward_of(loop.body)

    def tiles(length: int, values: Sequence[int], *tensors: Tensor) -> list[Tensor]:
        return loop.run(body, length, values, *tensors)

    return tiles
