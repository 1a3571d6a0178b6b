"""Run convolutions, and what lies between them, with the channels innermost.

Any choice of strides is safe: pricing runs each kernel, and has a result copied if it comes out
otherwise than it is said to.
"""

from dataclasses import replace
from typing import Any

import torch

from ...ir import Buffer, Call, Layout, Output, Ref, Step, View, kernels, map_leaves
from ..shrink import each_call, readers_of
from ..tiles.axes import is_packed, plain, quotient
from . import members, views

aten = torch.ops.aten

_BACKWARDS = aten.convolution_backward.default, kernels.convolution_backward
CONVOLUTIONS = aten.convolution.default, *_BACKWARDS
# These give the same values whatever the strides, and their results follow their inputs.
_FOLLOWERS = {
    "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "avg_pool2d", "avg_pool2d_backward",
    "max_pool2d_with_indices", "native_batch_norm", "upsample_bilinear2d", "upsample_nearest2d",
    "upsample_bilinear2d_backward", "upsample_nearest2d_backward",
}  # fmt: skip


def channels_last(step: Step) -> Step:
    chosen = {
        buffer: replace(buffer, layout=_innermost(buffer.layout)) for buffer in _changeable(step)
    }
    copies: dict[Ref, Ref] = {}

    def changed(leaf: Any) -> Any:
        if not isinstance(leaf, Ref) or leaf.buffer not in chosen:
            return leaf
        buffer = chosen[leaf.buffer]
        if leaf.view is None:
            return Ref(buffer)
        layout = leaf.layout._replace(stride=buffer.layout.stride, offset=_first_channel(leaf))
        args = list(layout.shape), list(layout.stride), layout.offset
        return Ref(buffer, View(None, aten.as_strided.default, args, {}, None, layout))

    def rewrite(call: Call) -> list[Call]:
        if chosen.keys().isdisjoint([*call.made, *(ref.buffer for ref in call.refs)]):
            return [call]
        args, kwargs = map_leaves(changed, (list(call.args), call.kwargs))
        outputs = tuple(Output(chosen.get(buffer, buffer), path) for buffer, path in call.outputs)
        before: list[Call] = []
        if call.op is kernels.unpool:
            args[3] = list(outputs[0].buffer.layout.stride)
        elif call.op is aten.convolution.default and call.made[0] in chosen:
            before, args[0] = _brought(call, args[0], copies)
        elif call.op in _BACKWARDS:
            args[1] = copies.get(args[1], args[1])
        return [*before, replace(call, args=tuple(args), kwargs=kwargs, outputs=outputs)]

    return each_call(step, rewrite) if chosen else step


def _brought(call: Call, x: Ref, copies: dict[Ref, Ref]) -> tuple[list[Call], Ref]:
    """A convolution's result takes the strides of its input, which is the smaller to copy."""
    layout = _innermost(x.layout)
    if x in copies or x.layout.same_order(layout):
        return [], copies.get(x, x)
    copies[x] = Ref(Buffer(layout, layout.nbytes))
    args, outputs = (x, list(layout.stride)), (Output(copies[x].buffer),)
    return [replace(call, op=kernels.restride, args=args, kwargs={}, outputs=outputs)], copies[x]


def _changeable(step: Step) -> set[Buffer]:
    """The images that a convolution makes, and those made from them, if nothing minds."""
    readers, fixed = readers_of(step), step.results | step.marked
    found: set[Buffer] = set()

    def add_if_free(buffer: Buffer) -> None:
        is_free = buffer not in fixed and _is_image(buffer.layout)
        if is_free and all(_takes(each, buffer) for each in readers[buffer]):
            found.add(buffer)

    for call in step.calls:
        is_reached = any(ref.buffer in found for ref in call.refs)
        if not _follows(call) or not (is_reached or call.op is aten.convolution.default):
            continue
        for buffer, path in call.outputs:
            is_a_weights = call.op in _BACKWARDS and path != (0,)
            if not is_a_weights:
                add_if_free(buffer)
    # Backward starts from the loss's side, where nothing has been changed.
    shapes = {buffer.layout.shape for buffer in found}
    for call in filter(members.is_fusible, step.backward):
        for buffer in call.made:
            if buffer.layout.shape in shapes:
                add_if_free(buffer)
    return found


def _follows(call: Call) -> bool:
    if call.op is kernels.restride or call.first:
        return False
    is_torchs = getattr(call.op, "namespace", None) == "aten" and call.name in _FOLLOWERS
    return is_torchs or call.op in (*CONVOLUTIONS, kernels.unpool) or members.is_fusible(call)


def _takes(call: Call, buffer: Buffer) -> bool:
    refs = [ref for ref in call.refs if ref.buffer is buffer]
    is_plain = all(ref.view is None or _first_channel(ref) is not None for ref in refs)
    return is_plain and (call.op is kernels.restride or _follows(call))


def _first_channel(ref: Ref) -> Any:
    """Where the view starts, if it is a stretch of its buffer's channels."""
    whole, part = ref.buffer.layout, ref.layout
    if len(part.shape) != 4 or part.dtype != whole.dtype or ref.is_lazy:
        return None
    same = part._replace(shape=(part.shape[0], whole.shape[1], *part.shape[2:]))
    is_stretch = same.same_order(whole) and views.can_be_inside(ref)
    start = quotient(part.offset, whole.stride[1]) if is_stretch else None
    is_within = isinstance(start, int) and isinstance(end := start + part.shape[1], int)
    return start if is_within and end <= whole.shape[1] else None


def _is_image(layout: Layout) -> bool:
    if len(layout.shape) != 4 or not isinstance(layout.shape[1], int):
        return False
    return is_packed(layout) and not layout.same_order(_innermost(layout))


def _innermost(layout: Layout) -> Layout:
    _, channels, height, width = layout.shape
    stride = height * width * channels, 1, width * channels, channels
    return layout._replace(stride=tuple(map(plain, stride)), offset=0)
