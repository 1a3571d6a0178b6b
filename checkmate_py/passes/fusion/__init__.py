"""Fusion: runs of memory-bound calls become groups, each of which is one call to the solver.

Groups are made before the solver runs. So they are compiled once, whatever the schedule, and the
solver's prices and bound are those of the step that runs. Tiles are chosen on the unfused step,
since each trial would otherwise be compiled. Matrix products, convolutions, attention and random
draws stay torch's own.
"""

from dataclasses import replace

from ...ir import Call, Step
from ...ir.loops import Loop
from ...ir.sizes import Sizes
from .. import pipeline
from ..inplace import add_twins
from ..rewrite import limit_reruns
from ..shrink import each_call
from .grouping import group, group_body
from .layouts import CONVOLUTIONS, channels_last
from .restating import masks_as_bytes, split_batch_norms, widen_statistics, without_edits

__all__ = ["CONVOLUTIONS", "channels_last", "first_tile", "fuse", "restate"]


def restate(step: Step) -> Step:
    return pipeline.run(step, (widen_statistics, split_batch_norms, masks_as_bytes, without_edits))


def fuse(step: Step, sizes: Sizes) -> Step:
    """A restated step, with groups that do not yet have their kernels."""
    fused: dict[Loop, Loop] = {}

    def within_loops(call: Call) -> Call:
        if not isinstance(loop := call.op, Loop):
            return call
        if loop not in fused:
            body = group_body(without_edits(loop.body), first_tile(call, sizes))
            fused[loop] = replace(loop, body=add_twins(body))
        return replace(call, op=fused[loop], first=call.first and within_loops(call.first))

    def make_groups(step: Step) -> Step:
        return group(each_call(step, lambda call: [within_loops(call)]), sizes)

    return pipeline.run(step, (limit_reruns, make_groups))


def first_tile(call: Call, sizes: Sizes) -> Sizes:
    """The values of the symbols in the body of a loop."""
    return Sizes(call.op.body.symbols, next(call.op.tiles(call.args[0], sizes.values)))
