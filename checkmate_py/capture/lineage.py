"""What autograd's graph says of a step's outputs, beyond the operators that make them."""

import graphlib
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _torch
from ..guards.trusted import package_of
from ..ir import Buffer, Call
from .formulas import nodes_behind
from .recorder import Recorder

Edge = tuple[Any, int]
"""An autograd node, and which of its forward's results is meant."""


class Base(NamedTuple):
    """The output or the source of which an output is a view."""

    is_source: bool
    place: int
    is_editable: bool


def uses_of(outputs: dict[Edge, int], start: Edge) -> list[tuple[Any, int, int]]:
    """Each way from `start` to another of `outputs` that passes no third one, as the last node
    on it, the place among that node's inputs, and the output."""
    uses, seen, pending = [], {None, start[0]}, [start[0]]
    while pending:
        for place, edge in enumerate((node := pending.pop()).next_functions):
            if edge in outputs:
                uses.append((node, place, outputs[edge]))
            elif edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
    return uses


def hidden_bases(tracked: Sequence[Tensor], sources: dict[int, int]) -> list[Tensor]:
    """The tensors of which several of `tracked` are views, but which are not among them. An edit
    of one view reaches the others through their base, so autograd must know it."""
    bases = [_torch.base_of(each) for each in tracked]
    counts = Counter(map(id, bases))
    known = {*sources, *map(id, tracked)}
    shared = (each for each in bases if counts[id(each)] > 1 and id(each) not in known)
    return list({id(each): each for each in shared if each.grad_fn is not None}.values())


class Lineage:
    """How autograd relates a step's outputs to each other, and which calls are custom.

    Attributes:
        parents: For each output that is computed from others, the nearest of those, once for each
            use. An output comes after its parents.
        bases: For each output that is a view of another, or of a source, which that is.
        custom_calls: The calls of backward that a custom `Function` made.
        custom_results: The gradients that those functions returned.
    """

    def __init__(self, tracked: Sequence[Tensor], recorder: Recorder) -> None:
        sources = {id(fake): index for index, fake in enumerate(recorder.fakes)}
        places = {id(each): index for index, each in enumerate(tracked)}
        edges = {(t.grad_fn, t.output_nr): index for index, t in enumerate(tracked) if t.grad_fn}
        self.parents: dict[int, list[int]] = {}
        self.bases: dict[int, Base] = {}
        for edge, index in edges.items():
            self.parents[index] = sorted(parent for *_, parent in uses_of(edges, edge))
            output, base = tracked[index], _torch.base_of(tracked[index])
            if base is not output and (id(base) in sources or id(base) in places):
                home = sources if id(base) in sources else places
                self.bases[index] = Base(
                    home is sources, home[id(base)], _is_editable(output, base)
                )
        earlier = {index: set(parents) for index, parents in self.parents.items()}
        for index, viewed in self.bases.items():
            if not viewed.is_source:
                earlier[index].add(viewed.place)
        order = graphlib.TopologicalSorter(earlier).static_order()
        self.parents = {
            index: self.parents[index]
            for index in order
            if self.parents.get(index) or index in self.bases
        }
        self.custom_calls: set[Call] = set()
        self.custom_results: set[Buffer] = set()
        for node in nodes_behind(node for node, _ in edges):
            is_custom = isinstance(node, BackwardCFunction)
            if is_custom and package_of(_torch.function_of(node).__module__) != "checkmate_py":
                self._follow(node, weakref.ref(recorder))

    def _follow(self, node: Any, known: "weakref.ref[Recorder]") -> None:
        """The recorder holds the node, and a cycle through a node is never collected."""
        calls, results, starts = self.custom_calls, self.custom_results, []

        def before(_: Any) -> None:
            if recorder := known():
                starts.append(len(recorder.calls))

        def after(gradients: Any, _: Any) -> None:
            if recorder := known():
                calls.update(recorder.calls[starts.pop() :])
                found = (recorder.stand_in(each) for each in gradients if each is not None)
                results.update(recorder.ref(each).buffer for each in found)

        node.register_prehook(before)
        node.register_hook(after)


def _is_editable(view: Tensor, base: Tensor) -> bool:
    """Whether eager lets it be edited in place, and its strides alone make it from `base`."""
    signs = [(each.dtype, each.is_conj(), each.is_neg()) for each in (view, base)]
    return signs[0] == signs[1] and _torch.is_ordinary_view(view)
