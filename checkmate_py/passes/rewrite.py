"""Passes that settle which calls may run again, and what such a run needs."""

from collections import defaultdict
from dataclasses import replace

import torch

from ..ir import Buffer, Call, Output, Ref, Step, Write, kernels, operators
from .shrink import each_call

_SNAPSHOT_RATIO = 4  # a source is copied for a reader whose result is this many times larger


def settle_gradients(step: Step) -> Step:
    """Make explicit the copy that autograd takes of a gradient that it cannot adopt as it is."""
    taken = {(buffer, 0) for buffer in step.tangents.values()}
    held = {*step.tangents.values(), *(buffer for call in step.forward for buffer in call.made)}
    makers = {buffer: index for index, call in enumerate(step.backward) for buffer in call.made}
    gradients, copies = dict(step.gradients), defaultdict(list)
    for source, ref in step.gradients.items():
        layout = step.sources[source].layout
        wanted = layout._replace(offset=0) if layout.is_dense() else layout.row_major()
        place = ref.buffer, ref.layout.offset
        ours = ref.buffer.source is None and ref.buffer not in held
        if ours and place not in taken and ref.layout.same_order(wanted):
            taken.add(place)
            continue
        copy = Buffer(wanted, wanted.nbytes)
        maker = makers.get(ref.buffer, len(step.backward) - 1)
        scope = step.backward[maker].scope if step.backward else ""
        args = ref, list(wanted.stride)
        copies[maker].append(Call(kernels.restride, args, outputs=(Output(copy),), scope=scope))
        gradients[source] = Ref(copy)
    backward = [each for i, call in enumerate(step.backward) for each in (call, *copies[i])]
    return replace(step, backward=(*copies[-1], *backward), gradients=gradients)


def keep_mixed_precision(step: Step) -> Step:
    """The CPU's BatchNorm works in the precision of its weights or, if it has none, in that of its
    running statistics. A rerun goes without those, so give it a weight of ones to go by."""

    def rewrite(call: Call) -> list[Call]:
        statistics = operators.statistics_of(call)
        if not statistics or call.device.type != "cpu" or call.args[1:3] != (None, None):
            return [call]
        layout = statistics[0].layout._replace(stride=(1,), offset=0)
        if layout.dtype == call.args[0].layout.dtype:
            return [call]
        ones = Buffer(layout, layout.nbytes)
        options = {"dtype": layout.dtype, "device": call.device}
        fill = Call(torch.ops.aten.ones.default, (list(layout.shape),), options, (Output(ones),))
        return [
            replace(fill, scope=call.scope, region=call.region),
            replace(call, args=(call.args[0], Ref(ones), *call.args[2:])),
        ]

    return each_call(step, rewrite)


def limit_reruns(step: Step) -> Step:
    """Say which calls may run again: those sure to find the same inputs and give the same bits."""
    read_by_backward = {ref.buffer for call in step.backward for ref in call.refs}
    editable = {ref.buffer for ref in step.outputs} - read_by_backward  # by the user, afterwards
    kept = step.results | step.marked
    forward = []
    for call in step.forward:
        statistics = operators.statistics_of(call)
        read = dict.fromkeys(ref.buffer for ref in call.refs if ref not in statistics)
        changing = [buffer for buffer in read if buffer.source in step.volatile]
        rerunnable = (
            bool(call.made)
            and operators.repeats_exactly(call, step.rewinds)
            and all(ref.layout.is_dense() for ref in statistics)  # or it picks another kernel
            and kept.isdisjoint(call.made)
            and editable.isdisjoint(read)
            and not any(write.before in changing for write in call.writes)
            and all(_worth_a_snapshot(buffer, call) for buffer in changing)
        )
        if not rerunnable:
            forward.append(replace(call, rerunnable=False))
            continue
        for buffer in changing:
            copy = Buffer(buffer.layout, buffer.layout.nbytes)
            args, outputs = (Ref(buffer),), (Output(copy),)
            clone = torch.ops.aten.clone.default
            forward.append(Call(clone, args, outputs=outputs, scope=call.scope, rerunnable=False))
            call = call.reading({buffer: copy})
        forward.append(replace(call, rerunnable=True))
    backward = tuple(replace(call, rerunnable=False) for call in step.backward)
    return replace(step, forward=tuple(forward), backward=backward)


def hold_unrepeatable(step: Step) -> Step:
    """Backward from other outputs than planned runs forward again, but cannot run these."""
    held = (
        call for call in step.forward if operators.is_opaque(call, step.rewinds) and not call.writes
    )
    return replace(step, held=tuple(held)) if step.differentiable > 1 else step


def _worth_a_snapshot(source: Buffer, reader: Call) -> bool:
    size, made = source.layout.nbytes, reader.made[0].nbytes
    if not isinstance(size, int) or source.layout.offset or not source.layout.is_dense():
        return False
    return not isinstance(made, int) or _SNAPSHOT_RATIO * size <= made


def repeat_regions(step: Step) -> Step:
    """Have backward read its own copy of whatever a labelled region makes.

    A value that another region reads is that region's input, and is kept.
    """
    labelled = [call for call in step.forward if call.region is not None]
    makers = {buffer: call for call in labelled if call.rerunnable for buffer in call.made}
    for call in labelled:
        for ref in call.refs:
            if ref.buffer in makers and makers[ref.buffer].region != call.region:
                del makers[ref.buffer]
    order = {call: index for index, call in enumerate(step.forward)}
    copies: dict[Buffer, Buffer] = {}
    backward = []
    for call in step.backward:
        missing, needed = [ref.buffer for ref in call.refs], set()
        while missing:
            buffer = missing.pop()
            if buffer in makers and buffer not in copies and makers[buffer] not in needed:
                needed.add(makers[buffer])
                missing += [ref.buffer for ref in makers[buffer].refs]
        backward += [_repeat(each, copies) for each in sorted(needed, key=order.__getitem__)]
        backward.append(call.reading(copies))
    return replace(step, backward=tuple(backward))


def _repeat(call: Call, copies: dict[Buffer, Buffer]) -> Call:
    again = call.reading(copies)
    op, args = operators.rerun_form(again)
    copies.update((buffer, replace(buffer)) for buffer in call.made if buffer.source is None)
    outputs = tuple(Output(copies[buffer], path) for buffer, path in again.outputs)
    writes = tuple(Write(old, copies[new]) for old, new in again.writes if new.source is None)
    return replace(again, op=op, args=args, outputs=outputs, writes=writes, repeats=call)
