"""Turn calls into one call of a `Group`."""

from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import islice
from typing import Any

import sympy
import torch

from ...ir import Buffer, Call, Output, Ref, Step, Write, leaves, map_leaves
from ...ir.groups import Group
from ..inplace import add_twins
from ..tiles.axes import quotient
from . import code, members

aten = torch.ops.aten

_NAMES_SHOWN = 3
_ALIGNMENT = 16  # bytes, which Triton counts on unless it is told otherwise


def joined(
    calls: Sequence[Call],
    made: Sequence[Buffer],
    symbols: Sequence[Any],
    spent: Set[Buffer] = frozenset(),
) -> list[Call]:
    """One call that gives `made`, or else `calls` as they are, if there is nothing to gain.

    It may write a result over one of the `spent` buffers, which nothing else reads.
    """
    last = calls[-1]
    if len(calls) == 1 and not (members.is_worth_it_alone(last) and members.is_fusible(last)):
        return [last]
    if not made:
        return []
    inner = {buffer: replace(buffer) for call in calls for buffer in call.made}
    inputs: dict[tuple[Any, ...], Ref] = {}
    sources: dict[tuple[Any, ...], Buffer] = {}

    def inside(leaf: Any) -> Any:
        if not isinstance(leaf, Ref):
            return leaf
        if leaf.buffer in inner:
            return Ref(inner[leaf.buffer], leaf.view)
        if (key := (leaf.buffer, leaf.layout)) not in sources:
            layout = leaf.layout._replace(offset=int(_may_be_unaligned(leaf)))
            inputs[key], sources[key] = leaf, Buffer(layout, 0, len(sources))
        return Ref(sources[key])

    body_calls = tuple(
        Call(
            call.op,
            map_leaves(inside, call.args),
            map_leaves(inside, call.kwargs),
            tuple(Output(inner[buffer], path) for buffer, path in call.outputs),
        )
        for call in calls
    )
    used, writes = _symbols_in(body_calls), _reuse(calls, made, spent)
    for before, after in writes:
        made, target = [each for each in made if each is not after], sources[before, before.layout]
        edit = (Write(target, replace(target)),)
        body_calls += (Call(aten.copy_.default, (Ref(target), Ref(inner[after])), writes=edit),)
    own, outputs = tuple(s for s in symbols if s in used), tuple(Ref(inner[b]) for b in made)
    body = Step(tuple(sources.values()), own, body_calls, outputs, 0, {}, (), {})
    names = list(dict.fromkeys(call.label for call in reversed(calls)))[:_NAMES_SHOWN]
    op = Group("_".join(["fused", *reversed(names)]), code.write(body), add_twins(body))
    return [
        replace(
            last,
            op=op,
            args=(list(own), *inputs.values()),
            kwargs={},
            outputs=tuple(Output(buffer, (index,)) for index, buffer in enumerate(made)),
            writes=writes,
            rerunnable=all(call.rerunnable for call in calls),
        )
    ]


def _reuse(calls: Sequence[Call], made: Sequence[Buffer], spent: Set[Buffer]) -> tuple[Write, ...]:
    """The last result goes where an input was, if the group moves no element to another place."""
    refs = [ref for call in calls for ref in call.refs]
    own, read = {b for call in calls for b in call.made}, {ref.buffer for ref in refs}
    if any(map(members.moves_elements, calls)) or any(r.view for r in refs if r.buffer in own):
        return ()
    viewed = {ref.buffer for ref in refs if ref.view}
    inputs = [ref.buffer for ref in refs if ref.buffer in spent - viewed - own]
    pairs = (
        (a, b) for b in reversed(made) if b not in read for a in inputs if a.layout == b.layout
    )
    largest = (Write(a, b) for a, b in pairs if len(a.layout.shape) > 1)
    return tuple(islice(largest, 1))


def _may_be_unaligned(ref: Ref) -> bool:
    layout = ref.layout
    start = layout.offset * layout.dtype.itemsize
    return layout.device.type == "cuda" and quotient(start, _ALIGNMENT) is None


def _symbols_in(calls: Sequence[Call]) -> set[Any]:
    found: set[Any] = set()
    for call in calls:
        values: list[Any] = [call.args, call.kwargs, *(each.layout for each in call.made)]
        values += ((view.args, view.kwargs, view.layout) for ref in call.refs for view in ref.views)
        values += (ref.layout for ref in call.refs)
        found.update(*(v.free_symbols for v in leaves(values) if isinstance(v, sympy.Basic)))
    return found
