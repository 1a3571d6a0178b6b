"""A captured step, rewritten and ready to be priced, scheduled and lowered at any size."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from . import operators
from .capture.shapes import Sizes
from .costs import allocator, measure, threads
from .costs.kernel import Weights
from .costs.table import Table
from .ir import Step, written_sources
from .lowering.codegen import Program, compile_program
from .lowering.graph import lower
from .lowering.rewrite import rewrite, settle_gradients
from .solvers import Schedule, simulate

_PROGRAMS = 10


class Prepared:
    """`eager` is the step as captured, and `step` is what a schedule refers to.

    If backward may bring gradients for other outputs than planned, forward has to be run again
    from the old values of the `replayed` sources, so a copy of each is held for the whole step.
    `weights` are the module's real tensors, which measuring may read.
    """

    def __init__(
        self, captured: Step, volatile: frozenset[int], abstract: bool, weights: Weights
    ) -> None:
        self.eager = settle_gradients(captured)
        self.step = rewrite(self.eager, volatile)
        self.volatile, self.abstract, self.weights = volatile, abstract, weights
        calls = self.eager.forward
        statistics = written_sources(call for call in calls if operators.statistics_of(call))
        read = {
            ref.buffer.source
            for call in calls
            for ref in call.refs
            if call.outputs and ref not in operators.statistics_of(call)
        }
        counters = {s for s in volatile if not self.eager.sources[s].layout.shape} - read
        several = captured.differentiable > 1
        self.replayed = tuple(sorted(volatile - (statistics - read) - counters)) if several else ()
        reserve = [captured.sources[source].layout for source in self.replayed]
        if several:
            held = (each for each in self.step.forward if operators.is_opaque(each))
            self.step = replace(self.step, held=tuple(each for each in held if not each.writes))
        self.table = Table(self.step, abstract, reserve, weights)
        if self.table.cards and not abstract:
            allocator.refresh()
            threads.warm_up(self.table.cards)
        self.environment = "no device" if abstract else measure.environment(self.table.device)
        self.program = lru_cache(_PROGRAMS)(self._compile)

    def _compile(
        self, schedule: Schedule, restrided: frozenset[int], roomy: frozenset[int]
    ) -> Program:
        return compile_program(self.step, lower(self.table, schedule, restrided, roomy))

    @cached_property
    def output_aliases(self) -> list[tuple[int, Callable[[Tensor], Tensor]]]:
        """How to make each output a tensor of its own, for autograd to give a history.

        Autograd forbids editing a view that a Function returns. That is right only if the view
        shares its storage with a source or another differentiable output; the rest are detached.
        """
        outputs, tracked = self.step.outputs, self.step.outputs[: self.step.differentiable]
        sharing = Counter(ref.buffer for ref in tracked)
        aliases: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        for index, ref in enumerate(outputs):
            if index >= len(tracked) or (ref.buffer.source is None and sharing[ref.buffer] == 1):
                aliases.append((index, Tensor.detach))
            elif ref.buffer.source is not None or ref in tracked[:index]:
                aliases.append((index, torch.ops.aten.alias.default))
        return aliases

    @cached_property
    def eager_table(self) -> Table:
        return Table(self.eager, self.abstract, weights=self.weights)

    def baseline_memory(self, sizes: Sizes) -> tuple[int, ...]:
        """What eager holds during each of its operators."""
        problem = self.eager_table.problem(self.eager_table.price(sizes, "estimate"))
        return simulate(problem, problem.plain_schedule).memory

    @cached_property
    def structure(self) -> str:
        """Steps with equal structures can run each other's schedules."""
        rows = [
            (call.name, op.inputs, op.outputs, op.rerunnable)
            for call, op in zip(self.step.calls, self.table.outline, strict=True)
        ]
        return hashlib.sha256(repr(rows).encode()).hexdigest()

    def fingerprint(self, sizes: Sizes) -> str:
        """The structure, with the shape and dtype of every tensor."""
        layouts = (
            sizes.layout(buffer.layout) for buffer in (*self.step.sources, *self.table.buffers)
        )
        rows = [(each.shape, each.dtype, each.device.type) for each in layouts]
        return hashlib.sha256(repr((self.structure, rows)).encode()).hexdigest()
