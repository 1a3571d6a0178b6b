"""A schedule as one FX graph: forward, a boundary, then backward with its reruns."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from .. import _torch
from ..costs.table import Table
from ..ir import Buffer, Call, Ref, boundary, draws, kernels, map_leaves, operators, switches
from ..ir.sizes import compile_expression
from ..offload import copies
from ..offload.calls import calls_of, is_transfer
from ..solvers import Schedule
from .arrival import arrival

aten = _torch.aten

_FEWEST_PIECES, _MOST_PIECES, _PIECE_BYTES = 3, 128, 2**18


@dataclass(frozen=True)
class Lowered:
    """A schedule as an FX graph, with what is needed to compile it.

    The placeholders are the step's sources, symbols, `generators` and tangents, in that order.
    `pieces` lists the sources whose gradients each `hand_over` node gives up. Backward edits the
    `overwritten` nodes in place. A second forward takes the values of the `recorded` nodes from
    the first, so that it gets the same random numbers.
    """

    graph: Graph
    generators: tuple[torch.Generator, ...]
    pieces: tuple[tuple[int, ...], ...]
    overwritten: frozenset[Node]
    recorded: tuple[Node, ...]
    calls: list[Call]
    piece_ends: tuple[int, ...]  # positions in `calls`


def lower(
    table: Table,
    schedule: Schedule,
    restrided: frozenset[int],
    roomy: frozenset[int],
    executable: Callable[[Any], Any] = operators.executable,
) -> Lowered:
    """The runs at the `roomy` positions of `schedule` need not overwrite an input to fit.

    `executable` gives what to call for an operator.
    """
    calls = calls_of(table, schedule)
    builder = _Builder(table, calls, {table.buffers[index] for index in restrided}, executable)
    pieces = pieces_of(table, calls)
    for position, (call, dying) in enumerate(zip(calls, table.frees(schedule), strict=True)):
        # An operator's `out` form saves memory but no time, so it is used only where it must be.
        needless = position in roomy and call.twin and call.twin.keyword
        builder.run(call, set() if needless else dying)
        if position in pieces:
            builder.hand_over(pieces[position])
    builder.graph.output((builder.outputs, tuple(builder.gradients)))
    return Lowered(
        builder.graph,
        tuple(builder.generators),
        tuple(pieces.values()),
        frozenset(builder.overwritten),
        tuple(builder.recorded),
        calls,
        tuple(pieces),
    )


def pieces_of(table: Table, calls: list[Call]) -> dict[int, tuple[int, ...]]:
    """After which runs to hand over which gradients, in shares of about equal size.

    The user's hooks may then edit a gradient or its weight, so neither may be read again.
    """
    step = table.step
    last: dict[Any, int] = {}
    for position, call in enumerate(calls):
        for buffer in (*call.made, *(ref.buffer for ref in call.refs)):
            last[buffer if buffer.source is None else buffer.source] = position
    turn = calls.index(step.calls[len(step.forward)])
    ready = defaultdict(list)
    for source, ref in step.gradients.items():
        ready[max(turn, last[ref.buffer], last.get(source, 0))].append(source)
    weights = {source: step.sources[source].layout.nbytes for source in step.gradients}
    weights = {source: size if isinstance(size, int) else 0 for source, size in weights.items()}
    total = sum(weights.values())
    share = min(total / _FEWEST_PIECES, max(total / _MOST_PIECES, _PIECE_BYTES))
    pieces: dict[int, tuple[int, ...]] = {}
    waiting: list[int] = []
    for position in sorted(ready):
        waiting += ready[position]
        if position < len(calls) - 1 and sum(map(weights.__getitem__, waiting)) >= share:
            pieces[position], waiting = tuple(waiting), []
    return pieces | {len(calls) - 1: tuple(waiting)}


class _Builder:
    """Adds the nodes of one run after another, and knows which node holds each buffer."""

    def __init__(
        self,
        table: Table,
        calls: list[Call],
        restrided: set[Buffer],
        executable: Callable[[Any], Any],
    ) -> None:
        self._executable = executable
        self._as_they_arrive, conformed, _ = arrival(table.step)
        self.step, self.restrided = table.step, restrided | conformed
        self.graph = Graph()
        self.outputs: tuple[Node, ...] = ()
        self.gradients: list[Node] = []
        self.overwritten: set[Node] = set()
        self.recorded: list[Node] = []
        self._held, self._may_run_twice = frozenset(self.step.held), self.step.differentiable > 1
        forward = frozenset(self.step.forward)
        runs = Counter(call.repeats or call for call in calls)
        self._replayed = {
            call: operators.generator_for(call)
            for call, count in runs.items()
            if (count > 1 or (self._may_run_twice and call in forward and call not in self._held))
            and operators.may_draw(call.op, call.args, call.kwargs)
        }
        self._sources = self._placeholders("source", len(self.step.sources))
        self._sizes = self._placeholders("size", len(self.step.symbols))
        drawn_from = dict.fromkeys(filter(None, map(operators.generator_of, self.step.calls)))
        drawn_from |= dict.fromkeys(self._replayed.values())
        nodes = self._placeholders("generator", len(drawn_from))
        self.generators = dict(zip(drawn_from, nodes, strict=True))
        self._tangents = self._placeholders("tangent", len(self.step.tangents))
        self._nodes: dict[Buffer, Node] = {}
        self._derived: dict[Any, Node] = {}  # views and dimensions, made again in backward
        self._first_runs: dict[Call, Node] = {}
        self._states: dict[Call, Node] = {}
        self._offloaded: dict[Buffer, Node] = {}  # what is on the host, or on its way there
        self._in_backward = False

    def _placeholders(self, name: str, count: int) -> list[Node]:
        return [self.graph.placeholder(f"{name}_{index}") for index in range(count)]

    def _call(self, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        name = op.__name__.partition(".")[0].strip("_")
        return self.graph.create_node("call_function", op, args, kwargs, name)

    def _once(self, key: Any, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        if key not in self._derived:
            self._derived[key] = self._call(op, *self._values(args), **self._values(kwargs))
        return self._derived[key]

    def _values(self, value: Any) -> Any:
        return map_leaves(self._value, value)

    def _value(self, leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return self._tensor(leaf, shortcut=True)
        if isinstance(leaf, sympy.Basic):
            if leaf in self.step.symbols:
                return self._sizes[self.step.symbols.index(leaf)]
            return self._once(leaf, compile_expression(leaf, self.step.symbols), *self._sizes)
        return self.generators[leaf] if isinstance(leaf, torch.Generator) else leaf

    def _base(self, buffer: Buffer) -> Node:
        return self._nodes[buffer] if buffer.source is None else self._sources[buffer.source]

    def _tensor(self, ref: Ref, shortcut: bool) -> Node:
        """With `shortcut`, a chain of views of a buffer whose strides we know is one view."""
        node, layout, chain = self._base(ref.buffer), ref.layout, ref.views[::-1]
        if (
            shortcut
            and (len(chain) > 1 or (chain and chain[0].index is not None))
            and ref.buffer.source is None
            and layout.dtype == ref.buffer.layout.dtype
            and not ref.is_lazy
        ):
            geometry = list(layout.shape), list(layout.stride), layout.offset
            return self._once((node, ref.view), aten.as_strided.default, node, *geometry)
        for view in chain:
            key = node, view.op, repr((view.args, view.kwargs))
            node = self._once(key, view.op, node, *view.args, **view.kwargs)
            if view.index is not None:
                node = self._once((node, view.index), operator.getitem, node, view.index)
        return node

    def run(self, call: Call, dying: set[Buffer]) -> None:
        if call.op is boundary:
            self._turn()
        elif is_transfer(call):
            self._transfer(call)
        elif not call.is_marker:
            original = call.repeats or call
            earlier = self._first_runs.get(original)
            node = self._emit(call if earlier else call.first or call, original, dying)
            node.meta["scope"] = call.scope
            if earlier:
                node.meta["recompute_of"] = earlier.name
            else:
                self._first_runs[original] = node

    def _transfer(self, call: Call) -> None:
        buffer = call.refs[0].buffer
        starts_there = call.op in (copies.wait_for_store, copies.fetch)
        node = self._call(call.op, (self._offloaded if starts_there else self._nodes)[buffer])
        node.meta["scope"] = call.scope
        ends_there = call.op in (copies.store, copies.wait_for_store)
        (self._offloaded if ends_there else self._nodes)[buffer] = node

    def _turn(self) -> None:
        self.outputs = tuple(self._tensor(ref, shortcut=False) for ref in self.step.outputs)
        self._call(boundary, *self.outputs)
        self._derived.clear()
        self._in_backward = True
        for buffer, node in zip(self.step.tangents.values(), self._tangents, strict=True):
            kept = buffer in self._as_they_arrive
            self._nodes[buffer] = node if kept else self._conform(node, buffer)

    def _conform(self, node: Node, buffer: Buffer) -> Node:
        return self._call(kernels.conform, node, self._values(list(buffer.layout.stride)))

    def _emit(self, call: Call, original: Call, dying: set[Buffer]) -> Node:
        again = original in self._first_runs
        op, args = operators.rerun_form(call) if again else (call.op, call.args)
        kwargs, outputs = call.kwargs, call.outputs
        reusable = dying.difference(self.step.tangents.values())  # the user may hold a tangent
        in_place = reusable.issuperset(call.overwrites)
        if in_place and self._in_backward:
            self.overwritten.update(map(self._base, call.overwrites))
        bases = {before: self._nodes[before] for before in call.overwrites}
        returns_new = bool(call.writes) and not in_place and call.twin is not None
        if call.twin and (returns_new or (in_place and not call.writes)):
            op, position, keyword = call.twin
            kwargs = kwargs | {keyword: args[position]} if keyword else kwargs
            args = args[::-1] if position else args
        elif call.writes:
            for before in call.overwrites:
                if before not in reusable:
                    self._nodes[before] = self._call(aten.clone.default, bases[before])
                elif self._in_backward:
                    self.overwritten.add(bases[before])
        node = self._invoke(original, self._executable(op), *self._values((args, kwargs)))
        for before, after in call.writes:
            if before.source is None:
                self._nodes[after] = node if returns_new else self._nodes[before]
        self._nodes.update(bases)
        for buffer, path in outputs:
            made = node
            for index in path:
                made = self._call(operator.getitem, made, index)
            self._nodes[buffer] = made
        for buffer, _ in outputs:
            if buffer in self.restrided:
                self._nodes[buffer] = self._conform(self._nodes[buffer], buffer)
        return node

    def _invoke(self, original: Call, op: Any, args: Any, kwargs: Any) -> Node:
        """Call `op` under its switches, and with the random numbers of its first run."""
        name = op.__name__.partition(".")[0].strip("_")
        if original in self._replayed:
            if original not in self._states:
                generator = self.generators[self._replayed[original]]
                self._states[original] = self._call(draws.random_state, generator)
                if self._may_run_twice:
                    self.recorded.append(self._states[original])
            else:
                name = f"replay_{name}"
            op, args = draws.drawing(op), (self._states[original], *args)
        if original.switches is not None:
            op = switches.bound(op, original.switches)
        node = self.graph.create_node("call_function", op, tuple(args), kwargs, name)
        if original in self._held:
            self.recorded.append(node)
        return node

    def hand_over(self, sources: tuple[int, ...]) -> None:
        nodes = [self._tensor(self.step.gradients[source], shortcut=True) for source in sources]
        self.gradients += nodes
        self._call(kernels.hand_over, sources, *nodes)
