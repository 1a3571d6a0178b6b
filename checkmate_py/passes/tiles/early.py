"""Make a head's gradients during forward, where its tiles are at hand, and scale them in backward.

That is valid where the step has one scalar loss and the calls that move are linear in the gradient
that it receives. They then run on a gradient of one. Float16 is left out, since its gradients
would underflow without the scale that the real one brings.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from ...ir import Buffer, Call, Output, Ref, Step, operators, switches
from ..linearity import is_linear, makes_zeros
from ..shrink import needed_for
from . import axes

aten = torch.ops.aten


def needed_by(step: Step, calls: Collection[Call]) -> tuple[int, ...]:
    """The places in backward of `calls` and of all that they need."""
    needed = set(needed_for(step.backward, calls.__contains__))
    return tuple(place for place, call in enumerate(step.backward) if call in needed)


def moved_to_forward(step: Step, places: Collection[int]) -> Step | None:
    """The step with those calls of backward at the end of forward, if that gives its results."""
    if len(step.tangents) != 1 or any(call.op is switches.write for call in step.forward):
        return None
    ((output, one),) = step.tangents.items()
    moved = [call for place, call in enumerate(step.backward) if place in places]
    rest = [call for place, call in enumerate(step.backward) if place not in places]
    if one.layout.shape or (scaled := _proportional(step, moved, one)) is None:
        return None
    tangent, made_later = replace(one), {buffer for call in rest for buffer in call.made}
    read = [ref.buffer for call in rest for ref in call.refs]
    read += [ref.buffer for ref in step.gradients.values()]
    renamed = {each: replace(each) for each in read if each in scaled and each is not one}
    if not all(_scales_in_place(each, one) for each in renamed) or any(
        ref.buffer in made_later for call in moved for ref in call.refs
    ):
        return None
    scopes = {buffer: call.scope for call in moved for buffer in call.made}
    scaling = [
        Call(aten.mul.Tensor, (Ref(old), Ref(tangent)), {}, (Output(new),), scope=scopes[old])
        for old, new in renamed.items()
    ]
    options = {"dtype": one.layout.dtype, "device": one.layout.device}
    start = Call(aten.ones.default, ([],), options, (Output(one),))
    renamed[one] = tangent
    return replace(
        step,
        forward=(*step.forward, start, *moved),
        tangents={output: tangent},
        backward=(*scaling, *(call.reading(renamed) for call in rest)),
        gradients={
            source: Ref(renamed.get(ref.buffer, ref.buffer), ref.view)
            for source, ref in step.gradients.items()
        },
    )


def _scales_in_place(buffer: Buffer, tangent: Buffer) -> bool:
    """Whether its product with the tangent has its own layout and dtype."""
    layout = buffer.layout
    keeps_dtype = bool(layout.shape) or layout.dtype == tangent.layout.dtype
    is_near = layout.device == tangent.layout.device
    return keeps_dtype and is_near and axes.is_packed(layout)


def _proportional(step: Step, calls: list[Call], tangent: Buffer) -> set[Buffer] | None:
    """What `calls` make in proportion to `tangent`, or None if anything else depends on it."""
    scaled, zeros = {tangent}, set()
    for call in calls:
        if operators.has_effect(call) or any(r.buffer.source in step.volatile for r in call.refs):
            return None
        if makes_zeros(call):
            zeros.update(call.made)
        elif any(ref.buffer in scaled for ref in call.refs):
            kinds = {each.layout.dtype for each in (*call.made, tangent)}
            if not kinds <= {torch.bfloat16, torch.float32, torch.float64}:
                return None
            if not is_linear(call, scaled, zeros):
                return None
            scaled.update(call.made)
    return scaled
