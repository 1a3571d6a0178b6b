"""One fake step of a graph, node by node, from which any choice of regions can be priced quickly.

The prices only rank the choices. They leave out, for one, the copy of an input edited in place.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from .. import _torch
from ..costs.estimate import estimate_ns
from ..costs.kernel import Kernel
from ..ir import tensors_in
from ..ir.sizes import layout_of
from ..tracing.dry_run import Example
from ..tracing.labels import computes
from ..tracing.tensors import dense_tensors, has_storage
from .peak import PeakCounter


@dataclass
class Visit:
    """A computing node. `other_bytes` is the most in use while it runs, saved tensors aside."""

    node: Node
    first_autograd_node: int
    cost_ns: int = 0
    other_bytes: int = 0
    made_bytes: int = 0
    reads: set[int] = field(default_factory=set)
    saves: set[int] = field(default_factory=set)


class Survey(PeakCounter):
    """What each node of a graph makes, saves and costs in one fake step."""

    def __init__(self, gm: GraphModule, example: Example) -> None:
        super().__init__()
        self.steps: list[Visit] = []
        self._makers: dict[int, int] = {}
        self._saved: set[int] = set()
        self._saved_bytes = 0
        self._in_forward, self._autograd_nodes = True, 0
        self._gm = gm
        self.eager_peak_bytes = self.run(gm, example, self._forward)

    def _forward(self, *args: Any) -> Any:
        survey = self

        class Stepper(Interpreter):
            """Runs the graph, and tells the survey where each node begins and ends."""

            def run_node(self, node: Node) -> Any:
                if not computes(node):
                    return super().run_node(node)
                survey._begin(node, [self.env[source] for source in node.all_input_nodes])
                first = len(survey.sizes)
                result = super().run_node(node)
                survey._end(result, first)
                return result

        stepper = Stepper(self._gm)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor):
            result = stepper.run(*args)
        stepper.env.clear()
        self._in_forward, self._autograd_nodes = False, _torch.next_node_number()
        return result

    def _storages(self, value: Any) -> set[int]:
        return {index for index in map(self.index, dense_tensors(value)) if index is not None}

    def _begin(self, node: Node, inputs: list[Any]) -> None:
        self.steps.append(Visit(node, _torch.next_node_number(), reads=self._storages(inputs)))

    def _end(self, result: Any, first: int) -> None:
        self._makers.update(dict.fromkeys(range(first, len(self.sizes)), len(self.steps) - 1))
        made = (index for index in self._storages(result) if index >= first)
        self.steps[-1].made_bytes = sum(self.sizes[index] for index in made)

    def _pack(self, tensor: Tensor) -> Tensor:
        if has_storage(tensor) and (index := self.index(tensor)) is not None:
            self.steps[-1].saves.add(index)
            if index not in self._saved:
                self._saved.add(index)
                self._saved_bytes += self.sizes[index]
        return tensor.detach()

    def on_free(self, index: int) -> None:
        super().on_free(index)
        if index in self._saved:
            self._saved_bytes -= self.sizes[index]

    def on_operator(self, kernel: Kernel, result: Any, in_use_bytes: int) -> None:
        super().on_operator(kernel, result, in_use_bytes)
        if not self.steps:
            return
        step = self.steps[-1]
        if self._in_forward:
            layouts = {path: layout_of(tensor) for path, tensor in tensors_in(result)}
            step.cost_ns += estimate_ns(kernel, layouts)
        elif (number := _torch.running_node_number()) is not None:
            if number >= self._autograd_nodes:  # it accumulates a leaf's gradient
                return
            after = bisect.bisect(self.steps, number, key=lambda each: each.first_autograd_node)
            step = self.steps[max(after - 1, 0)]
        step.other_bytes = max(step.other_bytes, in_use_bytes - self._saved_bytes)

    def edges(self) -> list[tuple[int, int]]:
        places = {step.node: place for place, step in enumerate(self.steps)}
        return [
            (places[source], place)
            for node, place in places.items()
            for source in node.all_input_nodes
            if source in places
        ]

    def cost_ns(self, ends: Sequence[int]) -> int:
        """The extra time if a region ends at each of `ends`."""
        return sum(step.cost_ns for step in self.steps[: ends[-1] + 1]) if ends else 0

    def rough_peak_bytes(self, ends: Sequence[int]) -> int:
        """Backward holds the earlier regions' inputs, and what its own has saved up to here."""
        kept: set[int] = set()
        peak = 0
        for start, stop in itertools.pairwise((0, *(end + 1 for end in ends), len(self.steps))):
            steps = self.steps[start:stop]
            held = set(kept)
            held_bytes = sum(self.sizes[index] for index in held)
            for step in steps:
                held_bytes += sum(self.sizes[index] for index in step.saves - held)
                held |= step.saves
                peak = max(peak, held_bytes + step.other_bytes)
            kept.update(i for step in steps for i in step.reads if self._makers[i] < start)
        return peak
