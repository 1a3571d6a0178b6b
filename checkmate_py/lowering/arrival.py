"""Let the start of backward read an incoming gradient with the strides that it arrives in.

Backward is captured for a gradient that is laid out as its output is. The user's loss may send
another: `sum()` sends an expanded one, and `mean()` a contiguous one even for a channels-last
output. Kernels choose their order of arithmetic by strides, so a copy in the planned layout would
not give eager's bits. It is left out wherever the plan holds without it, and its budget too.
"""

from typing import NamedTuple

import torch

from ..ir import Buffer, Call, Ref, Step, kernels
from ..passes.inplace import POINTWISE_BACKWARDS
from ..passes.shrink import readers_of

aten = torch.ops.aten

# These take a gradient of any strides without copying it, and its strides end with them.
_ENDS = (aten.native_batch_norm_backward.default, aten.sum.dim_IntList, kernels.restride)
_POINTWISE = {*POINTWISE_BACKWARDS, "_to_copy", "hardswish_backward", "mish_backward"}


class Arrival(NamedTuple):
    """How a step takes gradients that arrive with other strides than planned.

    The `tangents` are read as they arrive. Such strides may reach the `conformed` buffers, which
    must have their planned ones, and they cost the `copying` calls memory.
    """

    tangents: frozenset[Buffer]
    conformed: frozenset[Buffer]
    copying: frozenset[Call]


def arrival(step: Step) -> Arrival:
    readers = readers_of(step)
    free: set[Buffer] = set()  # whose strides matter to no view and no later copy

    def passes(buffer: Buffer, call: Call) -> bool:
        direct = all(ref.view is None for ref in call.refs if ref.buffer is buffer)
        return direct and (call.op in _ENDS or (_is_pointwise(call) and call.made[0] in free))

    for call in reversed(step.backward):
        for buffer in set(call.made) - step.results:
            if all(passes(buffer, reader) for reader in readers[buffer]):
                free.add(buffer)

    def takes(tangent: Buffer, call: Call) -> bool:
        """A direct reader may copy the tangent for itself."""
        refs = [ref for ref in call.refs if ref.buffer is tangent]
        if call.op is aten.mm.default:
            return len(refs) == 1 and _at_most_transposed(refs[0])
        if call.op in (aten.convolution_backward.default, kernels.convolution_backward):
            return refs == [Ref(tangent)]
        return passes(tangent, call) or (
            _is_pointwise(call)
            and all(ref.view is None for ref in refs)
            and call.made[0].layout.shape == tangent.layout.shape
            and call.made[0].layout.dtype.itemsize <= tangent.layout.dtype.itemsize
        )

    tangents = frozenset(
        tangent
        for tangent in step.tangents.values()
        if not tangent.layout.dtype.is_complex  # it may arrive conjugated
        and tangent not in step.results
        and all(takes(tangent, call) for call in readers[tangent])
    )
    conformed: set[Buffer] = set()
    reached, copying = set(tangents), set()
    for call in step.backward:
        if any(ref.buffer in reached for ref in call.refs):
            carried = _is_pointwise(call) and call.made[0] in free
            (reached if carried else conformed).update(call.made)
            is_half = call.refs[0].layout.dtype.itemsize < 4
            if not carried and (call.op not in _ENDS or is_half):
                copying.add(call)
    return Arrival(tangents, frozenset(conformed), frozenset(copying))


def _is_pointwise(call: Call) -> bool:
    tagged = torch.Tag.pointwise in getattr(call.op, "tags", ())
    return (
        getattr(call.op, "namespace", None) == "aten"
        and (tagged or call.name in _POINTWISE)
        and len(call.outputs) == 1
        and not call.writes
    )


def _at_most_transposed(ref: Ref) -> bool:
    return ref.view is None or (ref.view.parent is None and ref.view.op is aten.t.default)
