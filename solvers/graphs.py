"""Make a `Problem` of a graph whose nodes have a cost and a size, and name the answer's nodes."""

import heapq
import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

from ..errors import InputError
from .problem import Operator, Problem, Schedule
from .result import Result

MAX_NODES = 100_000
MAX_LINKS = 2_000_000
_LARGEST_NUMBER = 10**30
_COST_DECIMALS = 30

# Ours, then those of the graphs that Checkmate and Moccasin were measured on.
_KEYS = (("cost", "size"), ("cost_cpu", "cost_ram"), ("duration", "out_cost"))

Node = tuple[Hashable, Mapping[str, Any]]
Link = tuple[Hashable, Hashable]


@dataclass(frozen=True)
class Graph:
    """A problem that was read from a graph, with its nodes' names. Operator i of `problem` is node
    `ids[i]`, and its cost is the node's times `cost_scale`."""

    problem: Problem
    ids: tuple[Hashable, ...]
    cost_scale: int = 1

    def indices(self, schedule: Iterable[Hashable]) -> Schedule:
        index = {node: position for position, node in enumerate(self.ids)}
        try:
            return tuple(index[node] for node in schedule)
        except KeyError as error:
            raise InputError(f"the schedule names {error}, which is not a node") from None

    def translate(self, result: Result) -> Result:
        """`result` in the graph's own node ids and units of cost."""
        changes: dict[str, Any] = {"schedule": tuple(self.ids[i] for i in result.schedule)}
        if self.cost_scale != 1:
            cost, bound = result.cost / self.cost_scale, result.lower_bound / self.cost_scale
            if result.status != "optimal":  # rounding to a float must not close the gap
                bound = math.nextafter(bound, 0)
            changes |= {"cost": cost, "lower_bound": bound}
        return replace(result, **changes)


def from_networkx(graph: Any) -> Graph:
    if not graph.is_directed():
        raise InputError("the graph is undirected: give a DiGraph, with links from input to reader")
    check_size(len(graph), graph.number_of_edges())
    return build(list(graph.nodes(data=True)), list(graph.edges()), graph.graph.get("order"))


def check_size(nodes: int, links: int) -> None:
    for count, limit, noun in ((nodes, MAX_NODES, "nodes"), (links, MAX_LINKS, "links")):
        if count > limit:
            raise InputError(f"the graph has {count:,} {noun}, and the limit is {limit:,}")


def build(nodes: Sequence[Node], links: Iterable[Link], order: Iterable[Hashable] | None) -> Graph:
    """First runs follow `order`, else the list if it is topological, else a topological sort."""
    if not nodes:
        raise InputError("the graph has no nodes")
    attributes = dict(nodes)
    if len(attributes) < len(nodes):
        [(repeated, _)] = Counter(node for node, _ in nodes).most_common(1)
        raise InputError(f"the id {repeated!r} is repeated")
    inputs: dict[Hashable, dict[Hashable, None]] = {node: {} for node in attributes}
    for source, target in links:
        for end in (source, target):
            if end not in inputs:
                raise InputError(f"the link {source!r} -> {target!r} names no node: {end!r}")
        inputs[target][source] = None
    ids = _sort(inputs)
    if order is not None:
        ids = _check_order(list(order), inputs)
    position = {node: index for index, node in enumerate(ids)}
    cost_key, size_key = max(_KEYS, key=lambda keys: sum(key in nodes[0][1] for key in keys))
    costs = [_number(node, attributes[node], cost_key) for node in ids]
    scale = math.lcm(*{cost.denominator for cost in costs})
    reads = [tuple(sorted(position[source] for source in inputs[node])) for node in ids]
    operators = tuple(
        Operator(str(node), int(costs[i] * scale), reads[i], (i,)) for i, node in enumerate(ids)
    )
    sizes = tuple(_size(node, attributes[node], size_key) for node in ids)
    backward = (i for i, node in enumerate(ids) if attributes[node].get("backward") is True)
    return Graph(Problem(operators, sizes, backward_start=next(backward, None)), tuple(ids), scale)


def _sort(inputs: Mapping[Hashable, Mapping[Hashable, None]]) -> list[Hashable]:
    """The topological order that always takes the earliest node in the list."""
    nodes = list(inputs)
    waiting = [len(inputs[node]) for node in nodes]
    readers: dict[Hashable, list[int]] = {node: [] for node in nodes}
    for index, node in enumerate(nodes):
        for source in inputs[node]:
            readers[source].append(index)
    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for index in readers[order[-1]]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        # Each node left waits for another, so a walk against the links must come round.
        left = {node for node, count in zip(nodes, waiting, strict=True) if count}
        node, seen = next(node for node in nodes if node in left), set()
        while node not in seen:
            seen.add(node)
            node = next(source for source in inputs[node] if source in left)
        raise InputError(f"the graph has a cycle through node {node!r}")
    return order


def _check_order(
    order: list[Hashable], inputs: Mapping[Hashable, Mapping[Hashable, None]]
) -> list[Hashable]:
    own_ids = {node: node for node in inputs}
    seen: dict[Hashable, None] = {}
    for node in order:
        if node not in inputs:
            raise InputError(f"the graph's order names no node: {node!r}")
        if node in seen:
            raise InputError(f"the graph's order repeats node {node!r}")
        for source in inputs[node]:
            if source not in seen:
                raise InputError(f"the graph's order lacks {source!r} before its reader {node!r}")
        seen[own_ids[node]] = None
    for node in inputs:
        if node not in seen:
            raise InputError(f"the graph's order leaves out node {node!r}")
    return list(seen)


def _size(node: Hashable, attributes: Mapping[str, Any], key: str) -> int:
    size = _number(node, attributes, key)
    if size.denominator != 1:
        raise InputError(
            f"node {node!r} has {key} {attributes[key]}: sizes must be whole, so use a smaller unit"
        )
    return int(size)


def _number(node: Hashable, attributes: Mapping[str, Any], key: str) -> Fraction | int:
    if key not in attributes:
        raise InputError(f'node {node!r} has no "{key}"')
    value = attributes[key]
    if type(value) is int and 0 <= value <= _LARGEST_NUMBER:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise InputError(f"node {node!r} has {key} {value!r:.40}, which is not a number")
    if isinstance(value, numbers.Integral):
        exact = Decimal(int(value))
    else:
        exact = value if isinstance(value, Decimal) else Decimal(repr(float(value)))
    if not exact.is_finite():
        fault = "is not finite"
    elif exact < 0:
        fault = "is negative"
    elif exact > _LARGEST_NUMBER:
        fault = f"is over the limit of {_LARGEST_NUMBER:.0e}"
    elif exact and exact.adjusted() < -_COST_DECIMALS:
        fault = f"is neither zero nor at least 1e-{_COST_DECIMALS}"
    else:
        return round(Fraction(exact), 2 * _COST_DECIMALS) if exact else 0
    raise InputError(f"node {node!r} has {key} {exact:.6g}, which {fault}")
