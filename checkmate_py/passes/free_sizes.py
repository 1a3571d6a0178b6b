"""Give a step at free sizes the calls that it has at fixed ones, so that one plan serves both."""

import sys
from dataclasses import replace
from typing import Any

import torch

from ..ir import Buffer, Call, Ref, Step, View, map_leaves
from .shrink import each_call, readers_of


def drop_whole_slices(step: Step) -> Step:
    """Torch leaves out `x[:, 0:]` only where it knows the length. Its backward is a plain copy."""
    readers, tangents = readers_of(step), set(step.tangents.values())
    originals: dict[Buffer, Ref] = {}

    def through(view: View | None, first: View | None) -> View | None:
        return first if view is None else replace(view, parent=through(view.parent, first))

    def original(leaf: Any) -> Any:
        if not (isinstance(leaf, Ref) and leaf.buffer in originals):
            return leaf
        found = originals[leaf.buffer]
        return Ref(found.buffer, through(leaf.view, found.view))

    def rewrite(call: Call) -> list[Call]:
        if any(ref.buffer in originals for ref in call.refs):
            args, kwargs = map_leaves(original, (call.args, call.kwargs))
            call = replace(call, args=args, kwargs=kwargs)
        if call.op is not torch.ops.aten.slice_backward.default:
            return [call]
        (gradient, shape, dim, *place), copy = call.args, call.made[0]
        if (
            place != [0, sys.maxsize, 1]
            or isinstance(shape[dim], int)
            or gradient.layout != copy.layout
            or gradient.buffer.source is not None
            or gradient.buffer in tangents
            or copy in step.results
            or any(write.before is copy for each in readers[copy] for write in each.writes)
        ):
            return [call]
        originals[copy] = gradient
        return []

    return each_call(step, rewrite) if step.symbols else step
