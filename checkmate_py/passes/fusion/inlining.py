"""Choose the calls of forward that a group in backward does again as it goes.

Such a rerun takes no memory and next to no time. The choice is a minimum cut (He and Yu,
Transcending Runtime-Memory Tradeoffs in Checkpointing by being Fusion Aware, MLSys 2023), made for
each group alone, so that the group never reads more bytes than it would have. Which of the values
at the cut are kept, and which are made again, is left to the solver.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

import networkx
import torch

from ...ir import Buffer, Call, Output, Ref
from ..tiles.axes import is_packed
from . import members, views
from .runs import Measure

_DEEPEST = 12  # calls, or the search would follow the residual stream through every layer
_COPY_RATIO = 8  # times smaller than what is made from it


class Copies:
    """Copies of the small sources that a group in backward reads, and eager's backward does not.

    The user may edit such a weight, or refill such an input, before backward.

    Attributes:
        calls: What forward must run to make the copies.
    """

    def __init__(self, read_by_eager: Set[int | None], nbytes: Measure) -> None:
        self._read, self._nbytes = {None, *read_by_eager}, nbytes
        self._copies: dict[Buffer, Buffer] = {}
        self.calls: list[Call] = []

    def can_serve(self, call: Call) -> bool:
        most = self._nbytes(call.made[0]) / _COPY_RATIO
        others = self._others(call)
        return all(is_packed(each.layout) and self._nbytes(each) <= most for each in others)

    def served(self, call: Call) -> Call:
        for source in self._others(call):
            if source not in self._copies:
                copy = self._copies[source] = Buffer(source.layout, source.layout.nbytes)
                clone = Call(torch.ops.aten.clone.default, (Ref(source),), {}, (Output(copy),))
                self.calls.append(replace(clone, scope=call.scope, rerunnable=False))
        return call.reading(self._copies)

    def _others(self, call: Call) -> list[Buffer]:
        return [ref.buffer for ref in call.refs if ref.buffer.source not in self._read]


def inlined(
    group: Sequence[Call], makers: Mapping[Buffer, Call], solid: Set[Buffer], nbytes: Measure
) -> set[Call]:
    """`makers` are the calls of forward that may be repeated so. `solid` buffers are in memory in
    forward whatever is chosen. Any other would have to be written as well as read."""
    own = {buffer for call in group for buffer in call.made}
    refs = [ref for call in group for ref in call.refs if ref.buffer not in own]
    needed = list(dict.fromkeys(ref.buffer for ref in refs))
    if makers.keys().isdisjoint(needed) or any(map(members.needs_forwards_bits, group)):
        return set()
    flow, seen, level = networkx.DiGraph(), set(needed), needed
    flow.add_edges_from(((buffer, "read"), "backward") for buffer in needed)
    for depth in range(_DEEPEST, -1, -1):
        above = []
        for buffer in level:
            passes = 1 if buffer in solid or buffer not in makers else 2
            flow.add_edge((buffer, "made"), (buffer, "read"), capacity=passes * nbytes(buffer))
            if not depth or buffer not in makers:
                flow.add_edge("memory", (buffer, "made"))
                continue
            refs += makers[buffer].refs
            for ref in makers[buffer].refs:
                flow.add_edge((ref.buffer, "read"), (buffer, "made"))
                if ref.buffer not in seen:
                    seen.add(ref.buffer)
                    above.append(ref.buffer)
        level = above
    flow.add_node("memory")
    flow.add_edges_from(
        ("memory", (ref.buffer, "made")) for ref in refs if not views.can_be_inside(ref)
    )
    _, (_, near) = networkx.minimum_cut(flow, "memory", "backward")
    return {makers[buffer] for buffer in seen if (buffer, "made") in near}
