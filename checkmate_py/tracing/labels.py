"""Read and check the labels that say where a graph's regions are."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from torch.fx import Graph, Node

from ..errors import InputError

CHECKPOINT = "activation_checkpoint"
OFFLOAD = "activation_offload"


class OffloadLabel(NamedTuple):
    """Names an offload range, and the kinds of saved tensor that it moves to the host."""

    number: int
    inputs: bool
    intermediates: bool


@dataclass(frozen=True)
class Span:
    """Consecutive computing nodes: a region with its `path` of labels, or an `offload` range."""

    nodes: tuple[Node, ...]
    path: tuple[int | None, ...] = ()
    offload: OffloadLabel | None = None

    @property
    def offloads_inputs(self) -> bool:
        """Whether this is a region whose inputs wait in host memory."""
        return bool(self.path) and any(offload_label(node) is True for node in self.nodes)


def computes(node: Node) -> bool:
    """Placeholders, attributes and the output belong to no region, and interrupt none."""
    return node.op.startswith("call_")


def region_path(node: Node) -> tuple[int | None, ...]:
    """The labels of the regions that hold `node`, outermost first; () if there are none."""
    label = node.meta.get(CHECKPOINT)
    path = list(label) if isinstance(label, (list, tuple)) else [label]
    if not all(each is None or _is_integer(each) for each in path):
        raise InputError(
            f"node {node.name!r} has {CHECKPOINT} = {label!r}:"
            " give an integer, or for nested regions a list of integers and None"
        )
    while path and path[-1] is None:
        path.pop()
    return tuple(None if each is None else int(each) for each in path)


def offload_label(node: Node) -> OffloadLabel | bool:
    label = node.meta.get(OFFLOAD)
    if label is None or isinstance(label, bool):
        return bool(label)
    if isinstance(label, (list, tuple)) and len(label) == 3:
        number, *switches = label
        if _is_integer(number) and all(isinstance(each, bool) for each in switches):
            return OffloadLabel(int(number), *switches)
    raise InputError(
        f"node {node.name!r} has {OFFLOAD} = {label!r}: give True on a node of a region,"
        " or [index, inputs, intermediates] as an integer and two booleans"
    )


def spans(graph: Graph) -> list[Span]:
    """All regions and offload ranges in order, each before those that it contains.

    It raises InputError, naming the node, for a malformed label or for regions that cross.
    """
    for node in graph.nodes:
        path = region_path(node)
        if offload_label(node) is True and computes(node) and not path:
            raise InputError(
                f"node {node.name!r} has {OFFLOAD} = True but is in no region: give it an"
                f" {CHECKPOINT} label, or write [index, inputs, intermediates]"
            )
    nodes = [node for node in graph.nodes if computes(node)]
    _check_nesting(nodes)
    position = {node: index for index, node in enumerate(nodes)}
    # The sort is stable, so a range goes around a region of the same extent.
    found = sorted(
        [*_offload_ranges(nodes), *_regions(nodes, ())],
        key=lambda span: (position[span.nodes[0]], -len(span.nodes)),
    )
    ends: list[int] = []
    for span in found:
        first, last = position[span.nodes[0]], position[span.nodes[-1]]
        ends = [end for end in ends if end >= first]
        if ends and ends[-1] < last:
            raise InputError(
                f"an offload range and a region cross between nodes {span.nodes[0].name!r} and"
                f" {nodes[ends[-1] + 1].name!r}: one must lie wholly inside the other, or outside"
            )
        ends.append(last)
    return found


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_nesting(nodes: list[Node]) -> None:
    for before, node in itertools.pairwise(nodes):
        old, new = region_path(before), region_path(node)
        for depth, (a, b) in enumerate(zip(old, new, strict=False)):
            if a is not None and a == b and old[:depth] != new[:depth]:
                raise InputError(
                    f"regions cross at node {node.name!r}: inner region {a} runs on from node"
                    f" {before.name!r}, {list(old)}, to {list(new)}, past the edge of an outer"
                    " region. If these are two inner regions, give them different labels"
                )


def _regions(nodes: list[Node], outer: tuple[int | None, ...]) -> Iterator[Span]:
    def label_here(node: Node) -> tuple[int | None, ...]:
        return region_path(node)[len(outer) : len(outer) + 1]

    seen: list[int] = []
    for key, group in itertools.groupby(nodes, label_here):
        if not key:
            continue
        members, label = list(group), key[0]
        if label is not None:
            if label in seen and seen[-1] != label:
                raise InputError(
                    f"regions cross at node {members[0].name!r}: region {label} resumes after"
                    f" region {seen[-1]}. Give this part a new label, or nest the regions, as"
                    f" in {[*outer, label, seen[-1]]}"
                )
            seen.append(label)
            yield Span(tuple(members), (*outer, label))
        yield from _regions(members, (*outer, label))


def _offload_ranges(nodes: list[Node]) -> Iterator[Span]:
    for label, group in itertools.groupby(nodes, offload_label):
        if isinstance(label, OffloadLabel):
            yield Span(tuple(group), offload=label)
