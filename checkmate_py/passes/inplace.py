"""Give each elementwise call its other form, so that lowering can pick by what dies there."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..ir import Buffer, Call, Ref, Step, Twin, operators
from .shrink import each_call, readers_of

aten = torch.ops.aten

_ELEMENTWISE = {
    "abs", "add", "addcdiv", "addcmul", "clamp", "clamp_max", "clamp_min", "cos", "div", "elu",
    "erf", "exp", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log",
    "masked_fill", "mish", "mul", "neg", "pow", "reciprocal", "relu", "rsqrt", "sigmoid", "silu",
    "sin", "sqrt", "sub", "tanh",
}  # fmt: skip
# These have a `grad_input` form that may be given the incoming gradient.
POINTWISE_BACKWARDS = {
    "elu_backward", "gelu_backward", "hardsigmoid_backward", "hardtanh_backward",
    "leaky_relu_backward", "sigmoid_backward", "silu_backward", "softplus_backward",
    "tanh_backward", "threshold_backward",
}  # fmt: skip


def add_into_second(second: Tensor, first: Tensor) -> Tensor:
    return torch.add(first, second, out=second)


def mul_into_second(second: Tensor, first: Tensor) -> Tensor:
    return torch.mul(first, second, out=second)


# `second.mul_(first)` would not do, because torch's kernels do not commute. In half precision a
# scalar tensor is rounded if it comes first, and keeps its precision if it comes second.
_INTO_SECOND = {aten.add.Tensor: add_into_second, aten.mul.Tensor: mul_into_second}


def add_twins(step: Step) -> Step:
    readers = readers_of(step)
    place = {call: index for index, call in enumerate(step.calls)}
    not_ours = step.results | set(step.tangents.values())

    def lifetime_after(call: Call, buffer: Buffer) -> tuple[int, int]:
        later = [place[reader] for reader in readers[buffer] if place[reader] > place[call]]
        return sum(index < len(step.forward) for index in later), len(later)

    def rewrite(call: Call) -> list[Call]:
        if not isinstance(call.op, _torch.OpOverload):
            return [call]
        if call.writes:
            return [replace(call, twin=_returning_twin(call))]
        twins = [
            twin
            for twin in _writing_twins(call)
            if _can_overwrite(call, call.args[twin.position])
            and call.args[twin.position].buffer not in not_ours
        ]
        twins.sort(key=lambda twin: lifetime_after(call, call.args[twin.position].buffer))
        return [replace(call, twin=twins[0]) if twins else call]

    return each_call(step, rewrite)


def with_sums_in_place(step: Step) -> Step:
    """Autograd adds one gradient into another where it can, though not while it is traced."""
    pairs = zip(step.backward, add_twins(step).backward, strict=True)
    backward = tuple(new if old.op is aten.add.Tensor else old for old, new in pairs)
    return replace(step, backward=backward)


def _returning_twin(call: Call) -> Twin | None:
    name, target = call.name.removesuffix("_"), call.args[0]
    if name not in _ELEMENTWISE or name == call.name or target.view is not None:
        return None
    layout = target.layout
    alike = all(r.layout.dtype == layout.dtype and r.layout.same_order(layout) for r in call.refs)
    op = operators.sibling(call.op, name) if alike and layout.is_dense() else None
    return op and Twin(op)


def _writing_twins(call: Call) -> list[Twin]:
    if call.op.namespace != "aten":
        return []
    if call.name in POINTWISE_BACKWARDS:
        return [Twin(call.op.overloadpacket.grad_input, 0, "grad_input")]
    op = operators.sibling(call.op, f"{call.name}_") if call.name in _ELEMENTWISE else None
    twins = [Twin(op)] if op else []
    if call.op in _INTO_SECOND and not call.kwargs and isinstance(call.args[0], Ref):
        twins.append(Twin(_INTO_SECOND[call.op], 1))
    return twins


def _can_overwrite(call: Call, ref: Any) -> bool:
    """Whether `ref` is a whole storage of ours, laid out as the result is and read just so."""
    if not isinstance(ref, Ref) or ref.buffer.source is not None:
        return False
    result, layout = call.outputs[0].buffer, ref.layout
    return (
        layout == result.layout
        and layout.dtype.is_floating_point
        and ref.buffer.nbytes == result.nbytes
        and all(other == ref for other in call.refs if other.buffer is ref.buffer)
    )
