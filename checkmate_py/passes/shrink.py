"""Rewrites that make a step smaller or quicker and leave the values of its results alone."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from ..ir import (
    Buffer,
    Call,
    Layout,
    Output,
    Ref,
    Step,
    View,
    Write,
    announce,
    kernels,
    operators,
    slices,
)
from . import premises

aten = torch.ops.aten

# The places of the running statistics, which a BatchNorm's backward ignores in training.
_NORM_BACKWARDS = {
    aten.native_batch_norm_backward.default: lambda args: args[7],
    aten.cudnn_batch_norm_backward.default: lambda args: True,
    aten.miopen_batch_norm_backward.default: lambda args: True,
}
_PADDINGS = {
    aten.select_backward.default: aten.select.int,
    aten.slice_backward.default: aten.slice.Tensor,
}


def each_call(step: Step, rewrite: Callable[[Call], Iterable[Call]]) -> Step:
    forward, backward = (
        tuple(new for call in calls for new in rewrite(call))
        for calls in (step.forward, step.backward)
    )
    return replace(step, forward=forward, backward=backward)


def readers_of(step: Step) -> dict[Buffer, list[Call]]:
    readers = defaultdict(list)
    for call in step.calls:
        for buffer in {ref.buffer for ref in call.refs}:
            readers[buffer].append(call)
    return readers


def needed_for(
    calls: Sequence[Call], is_wanted: Callable[[Call], bool], results: Iterable[Buffer] = ()
) -> list[Call]:
    """The calls that are wanted or make the `results`, and all that they depend on, in order."""
    needed, kept = set(results), []
    for call in reversed(calls):
        if is_wanted(call) or not needed.isdisjoint(call.made):
            kept.append(call)
            needed.update(ref.buffer for ref in call.refs)
    return kept[::-1]


def drop_unused(step: Step) -> Step:
    kept = set(needed_for(step.calls, operators.has_effect, step.results))
    return each_call(step, lambda call: [call] if call in kept else [])


def drop_running_statistics(step: Step) -> Step:
    def rewrite(call: Call) -> list[Call]:
        if call.op in _NORM_BACKWARDS and _NORM_BACKWARDS[call.op](call.args):
            return [replace(call, args=(*call.args[:3], None, None, *call.args[5:]))]
        return [call]

    return each_call(step, rewrite)


def drop_clones(step: Step) -> Step:
    """Buffers never change, so a copy that nothing edits can be its original."""
    readers = readers_of(step)
    renamed: dict[Buffer, Buffer] = {}
    private = step.results | step.marked

    def writers(buffer: Buffer) -> list[Call]:
        return [call for call in readers[buffer] if any(w.before is buffer for w in call.writes)]

    def rewrite(call: Call) -> list[Call]:
        call = call.reading(renamed)
        copies = call.op is aten.clone.default or (
            call.op is aten.pow.Tensor_Scalar and call.args[1] == 1
        )
        if copies and call.args[0].view is None:
            original, copy = call.args[0].buffer, call.outputs[0].buffer
            if (
                original.source is None
                and original.layout == copy.layout
                and private.isdisjoint((original, copy))
                and not writers(copy)
                and not any(writer in readers[copy] for writer in writers(original))
            ):
                renamed[copy] = original
                return []
        return [call]

    return each_call(step, rewrite)


def clamp_backward_reads_result(step: Step) -> Step:
    """ReLU6 passes a gradient where its input is strictly within bounds, and so is its result.

    The next layer keeps that result anyway. Small whole bounds are exact in every dtype.
    """
    results = {}
    for call in step.forward:
        if call.op in (aten.hardtanh.default, aten.hardtanh_.default) and call.args[0].view is None:
            bounds, result = call.args[1:] + (-1, 1)[len(call.args) - 1 :], call.made[0]
            exact = all(bound in range(-8, 9) for bound in bounds) and bounds[0] < bounds[1]
            is_ours = result not in step.results and result.source is None
            if exact and is_ours and premises.clamp_passes_nothing_at_bounds(result.layout.dtype):
                results[call.args[0], *bounds] = result

    def rewrite(call: Call) -> list[Call]:
        result = results.get(call.args[1:]) if call.op is aten.hardtanh_backward.default else None
        if result is None or result.layout != call.args[1].layout:
            return [call]
        return [replace(call, args=(call.args[0], Ref(result), *call.args[2:]))]

    return replace(step, backward=each_call(step, rewrite).backward)


def unpool_without_input(step: Step) -> Step:
    def rewrite(call: Call) -> list[Call]:
        if call.op is not aten.max_pool2d_with_indices_backward.default:
            return [call]
        gradient, x, *window, indices = call.args
        layout = call.outputs[0].buffer.layout
        if not (layout.same_order(x.layout) and premises.unpooling_ignores_its_input()):
            return [call]
        args = gradient, indices, list(layout.shape), list(x.layout.stride), *window
        return [replace(call, op=kernels.unpool, args=args)]

    return each_call(step, rewrite)


def add_into_slices(step: Step, only_columns: bool = False) -> Step:
    """The gradient of a slice is padded with zeros and added to the whole. Add it to its slice.

    Adding those zeros turns -0.0 into 0.0. That is left out only where there can be no -0.0.
    Tiles can pad a slice of rows but not add into one, so they ask for `only_columns`.
    """
    padded = {
        call.made[0]: call
        for call in step.backward
        if call.op in _PADDINGS and not (only_columns and _is_of_rows(call))
    }
    # A sum is -0.0 only where all of its terms are, so only inside every slice that went into it.
    # Each buffer has the last of those slices, or None once two of them have nothing in common.
    signed: dict[Buffer, Call | None] = dict(padded)

    def rewrite(call: Call) -> list[Call]:
        if call.op is not aten.add.Tensor or call.kwargs or len(call.refs) != 2:
            return [call]
        total = call.made[0]
        for whole, part in call.refs, call.refs[::-1]:
            if (
                part.buffer in padded
                and part.view is whole.view is whole.buffer.source is None
                and part.layout == whole.layout == total.layout
                and not total.layout.dtype.is_complex  # a complex sum multiplies its second term
                and whole.buffer.nbytes == total.nbytes
                and padded[part.buffer].args[0].buffer is not whole.buffer
            ):
                padding = padded[part.buffer]
                earlier = signed.get(whole.buffer, padding)
                signed[total] = None if earlier is None or _apart(earlier, padding) else padding
                gradient, _, *place = padding.args
                op: Any
                args: tuple[Any, ...]
                if earlier is None:
                    op = aten.add_.Tensor
                    args = Ref(whole.buffer, _unpadded(padding, total.layout)), gradient
                else:
                    op, args = slices.add_, (whole, gradient, *place)
                writes = (Write(whole.buffer, total),)
                return [replace(call, op=op, args=args, outputs=(), writes=writes)]
        return [call]

    return replace(step, backward=each_call(step, rewrite).backward)


def _is_of_rows(padding: Call) -> bool:
    rank = len(padding.args[1])
    return padding.op is aten.slice_backward.default and padding.args[2] % rank < rank - 1


def _apart(first: Call, second: Call) -> bool:
    """Whether two paddings of one shape are known to fill no element in common."""
    (_, shape, axis, *here), (_, _, other_axis, *there) = first.args, second.args
    numbers, size = (*here, *there), shape[axis]
    if (axis - other_axis) % len(shape) or not all(isinstance(each, int) for each in numbers):
        return False
    if not isinstance(size, int):
        if min(numbers) < 0:
            return False
        size = sys.maxsize
    a, b = slices.positions(size, *here), slices.positions(size, *there)
    return a.stop <= b.start or b.stop <= a.start


def _unpadded(padding: Call, whole: Layout) -> View:
    """The part of `whole` that `padding` fills."""
    gradient, _, axis, *place = padding.args
    stride, size = list(whole.stride), whole.shape[axis]
    larger = max if isinstance(place[0] + size, int) else sympy.Max
    offset = larger(place[0], -size) % larger(size, 1) * stride[axis]  # it may count from the end
    if padding.op is aten.select_backward.default:
        del stride[axis]
    else:
        stride[axis] *= place[-1]
    layout = whole._replace(shape=gradient.layout.shape, stride=tuple(stride), offset=offset)
    return View(None, _PADDINGS[padding.op], (axis, *place), {}, None, layout)


def split_convolution_backward(step: Step) -> Step:
    def rewrite(call: Call) -> list[Call]:
        if call.op is not aten.convolution_backward.default or call.device.type != "cpu":
            return [call]
        groups, wanted = call.args[-2:]
        # Pointwise and grouped ones measured no lower for it.
        gains = all(wanted[:2]) and groups == 1 and set(call.args[2].layout.shape[2:]) != {1}
        return [replace(call, op=kernels.convolution_backward) if gains else call]

    return each_call(step, rewrite)


def narrow_dropout_masks(step: Step) -> Step:
    """The CPU's dropout draws floats. Draw booleans, which a plan can keep at a quarter of the
    size and widen again far quicker than it could draw them."""

    def rewrite(call: Call) -> list[Call]:
        if call.op is not aten.bernoulli_.float or call.device.type != "cpu":
            return [call]
        target, layout = call.args[0], call.args[0].layout
        plain = len(call.args) == 2 and call.kwargs.get("generator") is None
        whole = target.view is None and target.buffer.source is None and layout.is_dense()
        if not (plain and whole and layout.dtype.is_floating_point):
            return [call]
        if not premises.booleans_are_drawn_as(layout.dtype):
            return [call]
        narrow = layout._replace(dtype=torch.bool)
        mask = Buffer(narrow, narrow.nbytes)
        draw = list(layout.shape), list(layout.stride), call.args[1]
        return [
            replace(call, op=op, args=args, kwargs={}, outputs=(Output(made),), writes=())
            for op, args, made in (
                (kernels.draw_mask, draw, mask),
                (kernels.widen_mask, (Ref(mask), layout.dtype), call.made[0]),
            )
        ]

    return each_call(step, rewrite)


def normalize_from_statistics(step: Step) -> Step:
    """Keep BatchNorm's statistics, so that a rerun on the CPU is one pass rather than three."""

    def rewrite(call: Call) -> list[Call]:
        if not (call.op is aten.native_batch_norm.default and call.args[5] and call.rerunnable):
            return [call]
        x, (result, *statistics) = call.args[0].layout, call.outputs
        if (
            call.device.type != "cpu"
            or call.region is not None
            or (call.writes and not operators.statistics_of(call))
            or not x.same_order(result.buffer.layout)
            # With a strided weight or statistic, the kernel does its arithmetic in another order.
            or not all(ref.layout.is_dense() for ref in call.refs)
            or {ref.layout.dtype for ref in call.refs} not in ({torch.float32}, {torch.float64})
            or not premises.statistics_give_batch_norm(x.dtype)
        ):
            return [call]
        args = *call.args[:3], *(Ref(each.buffer) for each in statistics)
        return [
            Call(announce, (), outputs=tuple(statistics), scope=call.scope, rerunnable=False),
            Call(
                kernels.normalize, args, {}, (Output(result.buffer),), scope=call.scope, first=call
            ),
        ]

    return each_call(step, rewrite)
