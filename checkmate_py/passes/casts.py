"""Leave out casts whose results the step already has.

Under autocast each reader of a tensor makes a copy of its own, and an adapter in float32 widens
its input only for autocast to narrow it again.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from .. import _torch
from ..ir import Buffer, Call, Ref, Step, View, map_leaves
from .shrink import each_call

_HALVES = (torch.bfloat16, torch.float16)


def changes_only_dtype(call: Call) -> bool:
    """Whether the call is `tensor.to(dtype)`, for another dtype than the tensor has."""
    if call.op is not _torch.aten._to_copy.default:
        return False
    old, new = call.args[0].layout, call.made[0].layout
    is_preserving = call.kwargs.get("memory_format") in (None, torch.preserve_format)
    is_plain = is_preserving and not call.kwargs.get("pin_memory")
    return is_plain and old.device == new.device and old.dtype != new.dtype


def drop_repeated_casts(step: Step) -> Step:
    """A second cast is left out only if backward reads both, so that nothing is held for longer.
    The way back from float32 changes no value, though it may change which NaN an element is."""
    edited = {write.before for call in step.calls for write in call.writes} | step.results
    saved = {ref.buffer for call in step.backward for ref in call.refs}
    originals: dict[Buffer, Ref] = {}
    widened: dict[Buffer, Ref] = {}
    firsts: dict[Hashable, Buffer] = {}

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
        if not changes_only_dtype(call) or call.made[0] in edited or call.args[0].is_lazy:
            return [call]
        given, copy = call.args[0], call.made[0]
        narrow = widened.get(given.buffer) if given.layout == given.buffer.layout else None
        if narrow and narrow.layout == copy.layout and narrow.buffer.nbytes == copy.nbytes:
            originals[copy] = narrow
            return []
        if copy in saved:
            first = firsts.setdefault((given.buffer, given.layout, copy.layout), copy)
            if first is not copy:
                originals[copy] = Ref(first)
                return []
        is_ours = given.buffer.source is None and given.buffer not in edited
        if is_ours and given.layout.dtype in _HALVES and copy.layout.dtype is torch.float32:
            widened[copy] = given
        return [call]

    return each_call(step, rewrite)
