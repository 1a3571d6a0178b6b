"""Take the gradient of each use of a tensor, before autograd adds them up.

Autograd adds a tensor's gradients in the order in which they arrive. A layer that stands in for a
part of a larger graph gives eager's bits only if it hands them over one by one, in that order.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .. import _torch
from .formulas import nodes_behind

Take = Callable[[int, Tensor | None], None]
"""It is given the number of a tensor, and the gradient of one of its uses."""


@contextlib.contextmanager
def taken_apart(
    outputs: Iterable[GradientEdge], ends: Mapping[int, GradientEdge], take: Take
) -> Iterator[None]:
    """While this lasts, a backward from `outputs` gives to `take` what it would send to `ends`."""
    numbers = {(edge.node, edge.output_nr): number for number, edge in ends.items()}
    last = {edge.node for edge in ends.values()}
    with contextlib.ExitStack() as stack:
        for node in set(nodes_behind((edge.node for edge in outputs), last)) - last:
            edges = enumerate(node.next_functions)
            if uses := {place: numbers[edge] for place, edge in edges if edge in numbers}:
                stack.enter_context(node.register_hook(partial(_divert, uses, take)))
        yield


def _divert(uses: dict[int, int], take: Take, gradients: Any, _: Any) -> tuple[Any, ...]:
    for place, number in uses.items():
        take(number, gradients[place])
    return tuple(None if place in uses else each for place, each in enumerate(gradients))


class _Found(BaseException):
    """Carries the first tensor that an operator saves, and keeps its kernel from running. Capture
    would take an `Exception` for a failure, and try the operator on real tensors."""


def _stop(tensor: Tensor) -> NoReturn:
    raise _Found(tensor)


def cached_cast(weight: Tensor) -> Tensor:
    """The copy of a leaf that autocast gives to every operator in its region.

    Torch offers no way to ask for it, so it is taken from an operator that autocast wraps.
    """
    if weight.is_cuda:
        view = _torch.bare_einsum("...", (weight,))
        return _torch.base_of(view)
    try:
        with torch.autograd.graph.saved_tensors_hooks(_stop, _stop):
            torch.mm(weight, weight)
    except _Found as found:
        return found.args[0]
    raise AssertionError("a product saves its operands")
