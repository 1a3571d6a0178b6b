"""What a capture needs besides if it stands for one layer of a larger autograd graph."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .. import _torch
from ..ir import Buffer, Dim, Step
from ..tracing.refusal import refusal
from .formulas import nodes_behind
from .recorder import Recorder
from .uses import cached_cast

Order = tuple[tuple[int, int, int | None], ...]
"""Strides in a form that holds at other sizes. Each axis, from the innermost, is listed with an
earlier one (or -1 for a single element), and by what to multiply that one's stride. None means by
that one's length."""

Arrival = tuple[Order | None, ...]
"""How each output's gradient is laid out, or None for an output that gets none."""


class LayerStep(NamedTuple):
    """A step whose `gradients` are numbered by use, in the order in which eager adds them up.

    `uses` has the source of each. For a source in `casts`, the gradients are those of the copy in
    autocast's cache, which the layer shares with all else in its region. `nodes` has the places,
    in backward, of the calls of each of autograd's nodes.
    """

    step: Step
    uses: tuple[int, ...]
    casts: dict[int, Buffer]
    nodes: tuple[range, ...] = ()


@contextlib.contextmanager
def nodes_noted(
    nodes: Iterable[Any], count: Callable[[], int], found: list[range]
) -> Iterator[None]:
    """While this lasts, each of `nodes` adds to `found` how far it has moved `count`."""

    def begin(*_: Any) -> None:
        found.append(range(count(), 0))

    def end(*_: Any) -> None:
        found[-1] = range(found[-1].start, count())

    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.register_prehook(begin))
            stack.enter_context(node.register_hook(end))
        yield


def order_of(tensor: Tensor) -> Order:
    shape, stride = tensor.shape, tensor.stride()
    order: list[tuple[int, int, int | None]] = []
    inner = -1
    for axis in sorted(range(len(shape)), key=lambda axis: (stride[axis], shape[axis] > 1, -axis)):
        if inner < 0 or stride[axis] % stride[inner]:
            order.append((axis, -1, stride[axis]))
        else:
            factor = stride[axis] // stride[inner]
            order.append((axis, inner, None if factor == shape[inner] else factor))
        if stride[axis]:
            inner = axis
    return tuple(order)


def strides_of(order: Order, output: Tensor) -> list[Dim]:
    stride: dict[int, Dim] = {-1: 1}
    for axis, inner, factor in order:
        stride[axis] = stride[inner] * (output.shape[inner] if factor is None else factor)
    return [stride[axis] for axis in range(len(order))]


def cached_casts(recorder: Recorder) -> tuple[dict[int, Tensor], dict[int, bool]]:
    """Once forward has run, the copies that it has left in autocast's cache, by source. Then, for
    each source that it casts, whether autocast could have cached it."""
    casts, cast_sources, count = {}, {}, len(recorder.calls)
    for call in recorder.calls:
        if call.op is _torch.aten._to_copy.default and call.args[0].view is None:
            source, layout = call.args[0].buffer.source, call.args[0].layout
            is_cast = layout.dtype is torch.float32 and call.made[0].layout.dtype.itemsize == 2
            if (
                is_cast
                and source in recorder.edges
                and torch.is_autocast_enabled(layout.device.type)
            ):
                cast_sources[source] = recorder.fakes[source]
    for source, fake in cast_sources.items():
        if fake.is_leaf:
            cast = cached_cast(fake)
            if len(recorder.calls) == count:
                casts[source] = cast
            del recorder.calls[count:]
    is_caching = torch.is_autocast_cache_enabled()
    return casts, {source: is_caching and fake.is_leaf for source, fake in cast_sources.items()}


def ends_at_casts(
    outputs: list[GradientEdge], ends: dict[int, GradientEdge], casts: dict[int, Tensor]
) -> dict[int, GradientEdge]:
    """`ends`, with each source's cached copy in its place. Autograd adds up that one's gradients
    over the whole region, and only then casts them back."""
    moved = {source: GradientEdge(casts[source].grad_fn, 0) for source in casts.keys() & ends}  # type: ignore[arg-type]
    last = {edge.node for edge in (ends | moved).values()}
    reached = set(nodes_behind((edge.node for edge in outputs), last))
    if any(ends[source].node in reached for source in moved):
        raise refusal(
            "forward uses a weight both as it is and as autocast casts it", "Use it in one way."
        )
    return ends | moved
