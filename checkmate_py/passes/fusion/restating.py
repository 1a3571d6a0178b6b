"""Restate calls in forms that a group can take. The results differ by rounding at most."""

from dataclasses import replace
from typing import Any

import torch

from ... import _torch
from ...ir import Buffer, Call, Output, Ref, Step, View, kernels, map_leaves, norms, operators
from ..shrink import each_call, readers_of
from . import members

aten = _torch.aten

_NORMS = aten.native_batch_norm.default, aten.cudnn_batch_norm.default


def without_edits(step: Step) -> Step:
    """An edit of a whole buffer becomes a new one. Lowering makes it an edit again, if it is left
    outside every group."""

    def rewrite(call: Call) -> list[Call]:
        call = replace(call, twin=None) if call.twin else call
        if not (isinstance(call.op, _torch.OpOverload) and len(call.writes) == len(call.made) == 1):
            return [call]
        (before, after), target = call.writes[0], call.args[0]
        dtype, name = before.layout.dtype, call.name.removesuffix("_")
        is_whole = target == Ref(before) and before.source is None and name != call.name
        is_alike = all(ref.layout.dtype in (dtype, torch.bool) for ref in call.refs)
        op = is_whole and is_alike and dtype.is_floating_point and operators.sibling(call.op, name)
        if not op or before.layout != after.layout:
            return [call]
        fresh = replace(call, op=op, outputs=(Output(after),), writes=())
        return [fresh if members.is_fusible(fresh) else call]

    return each_call(step, rewrite)


def masks_as_bytes(step: Step) -> Step:
    """Inductor's code for the CPU reads bytes several times as fast as it reads booleans."""

    def rewrite(call: Call) -> list[Call]:
        if call.op is not kernels.widen_mask:
            return [call]
        mask, dtype = call.args
        layout = mask.layout._replace(dtype=torch.uint8)
        as_bytes = Ref(
            mask.buffer, View(mask.view, aten.view.dtype, (torch.uint8,), {}, None, layout)
        )
        return [replace(call, op=aten._to_copy.default, args=(as_bytes,), kwargs={"dtype": dtype})]

    return each_call(step, rewrite)


def widen_statistics(step: Step) -> Step:
    """The CPU's BatchNorm with float32 weights gives float32 statistics. Its fake kernel does not,
    and a group is compiled for the dtypes that the step states."""
    widened: dict[Buffer, Buffer] = {}

    def reread(leaf: Any) -> Any:
        is_widened = isinstance(leaf, Ref) and leaf.buffer in widened
        return Ref(widened[leaf.buffer]) if is_widened else leaf

    def rewrite(call: Call) -> list[Call]:
        if call.op is aten.native_batch_norm.default and norms.has_mixed_precision(call):
            for buffer in call.made[1:3]:
                if {each.op for each in readers[buffer]} <= {
                    aten.native_batch_norm_backward.default
                }:
                    layout = buffer.layout._replace(dtype=torch.float32)
                    widened[buffer] = Buffer(layout, layout.nbytes)
            outputs = (Output(widened.get(buffer, buffer), path) for buffer, path in call.outputs)
            return [replace(call, outputs=tuple(outputs))]
        if call.op is aten.native_batch_norm_backward.default:
            return [replace(call, args=map_leaves(reread, call.args))]
        return [call]

    readers = readers_of(step)
    return each_call(step, rewrite)


def split_batch_norms(step: Step) -> Step:
    """Statistics, their running averages, and then one elementwise call."""
    readers, split = readers_of(step), set()

    def forward(call: Call) -> list[Call]:
        if call.op not in _NORMS or not call.args[5] or call.switches is not None:
            return [call]
        x, weight, bias, *running, _, momentum, eps = call.args
        result, mean, invstd, *reserve = (buffer for buffer, _ in call.outputs)
        wide, moved = mean.layout.dtype, operators.statistics_of(call)
        if (
            wide.itemsize < 4
            or any(ref.layout.dtype != wide for ref in call.refs[1:])
            or len(moved) != (2 if any(running) else 0)
            or any(each.op is not aten.cudnn_batch_norm_backward.default
                   for buffer in reserve for each in readers[buffer])
        ):  # fmt: skip
            return [call]
        variance = Buffer(mean.layout, mean.nbytes)
        made = tuple(Output(each, (at,)) for at, each in enumerate((mean, invstd, variance)))
        batch, normalized = [Ref(mean), Ref(variance)], (x, weight, bias, Ref(mean), Ref(invstd))
        parts = [
            replace(call, op=norms.batch_statistics, args=(x, eps), outputs=made, writes=()),
            replace(
                call, op=kernels.normalize, args=normalized, outputs=(Output(result),), writes=()
            ),
        ]
        if not all(map(members.is_fusible, parts)):
            return [call]
        split.update(reserve)
        move = replace(call, op=norms.move_statistics_, args=(moved, batch, momentum), outputs=())
        return [parts[0], move, parts[1]] if moved else parts

    def backward(call: Call) -> list[Call]:
        if (
            call.op is not aten.cudnn_batch_norm_backward.default
            or call.args[8].buffer not in split
        ):
            return [call]
        x, gradient, weight, _, _, mean, invstd, eps, _ = call.args
        args = gradient, x, weight, None, None, mean, invstd, True, eps, [True] * 3
        return [replace(call, op=aten.native_batch_norm_backward.default, args=args)]

    return each_call(each_call(step, forward), backward)
