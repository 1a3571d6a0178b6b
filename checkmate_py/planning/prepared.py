"""A captured step, rewritten and ready to be priced, scheduled and lowered at any size."""

import hashlib
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Literal

from ..costs import allocator, measure, threads
from ..costs.kernel import Weights
from ..costs.link import Link
from ..costs.table import Costs, Prices, Table
from ..ir import Step, operators, written_sources
from ..ir.blocks import BlockOp, StepWithBlocks
from ..ir.sizes import Sizes
from ..lowering import loops
from ..lowering.codegen import Executable, compile_executable
from ..lowering.graph import lower
from ..lowering.reads import reads_of
from ..offload.setting import Offload
from ..passes import pipeline
from ..passes.tiles import Tiling
from ..solvers import Schedule, simulate
from ..solvers.bounds import last_reads, least_peak
from ..stored.planfile import LIVE, LIVE_IN_TILES, LIVE_WITH_BLOCKS
from .pace import Pace

_EXECUTABLES = 10
# Copies are small up to this size plus this share of the weights' gradients. That takes in the
# vectors of spectral norm.
_SMALL_BYTES, _SMALL_SHARE = 2**14, 1 / 64


@dataclass(frozen=True, eq=False)
class Prepared:
    """One form of a step, with all that does not depend on a budget. Its solutions share it.

    `of` gives the exact form of a captured step, and `tiled.py` and `fused.py` make others from it.

    Attributes:
        eager: The step as eager runs it, from which the baseline is simulated.
        table: The step after the passes, ready to be priced. Schedules list its calls.
        weights: The module's real tensors, which measuring may read.
        environment: All else that its measurements depend on.
        offload: The host memory in which its buffers may wait, if they may.
        superseded: The sources that forward changes and that a second forward would need as they
            were. One runs if backward brings gradients for other outputs than planned, or is
            called with `create_graph=True`.
        replayed: Those of which each step holds a copy. That is all of them if there are several
            outputs or the copies are small, and otherwise none.
        tiling: How the step is tiled, if it is.
        looped: The step with its tile loops, before the last passes.
        tile_shapes: The `shapes` of the unfused step with those tiles, and without them.
        fusion: How it is fused, if it is.
        watched: Sources that eager's backward reads and this step's may not. They too must not
            change before it.
    """

    eager: Step
    table: Table
    weights: Weights
    environment: str
    offload: Offload | None = None
    mode: Literal["graph", "live"] = "graph"
    superseded: tuple[int, ...] = ()
    replayed: tuple[int, ...] = ()
    tiling: Tiling | None = None
    looped: Step | None = None
    tile_shapes: tuple[Table, Table] | None = None
    fusion: tuple[int, ...] | None = None
    watched: frozenset[int] = frozenset()

    @classmethod
    def of(
        cls, captured: Step, abstract: bool, weights: Weights, offload: Offload | None = None
    ) -> "Prepared":
        """An `abstract` module has no real tensors, so that no kernel can be measured."""
        eager = pipeline.run(captured, pipeline.AS_EAGER)
        volatile = captured.volatile
        superseded = tuple(sorted(volatile & read_sources(eager))) if volatile else ()
        is_copied = captured.differentiable > 1 or _are_small(captured, superseded)
        replayed = superseded if is_copied else ()
        reserve = [eager.sources[source].layout for source in replayed]
        table = Table(pipeline.run(eager, pipeline.PASSES), abstract, reserve, weights)
        if table.cards and not abstract:
            allocator.refresh()
            threads.warm_up(table.cards)
        environment = "no device" if abstract else measure.environment(table.device)
        return cls(eager, table, weights, environment, offload, "graph", superseded, replayed)

    def table_for(self, step: Step) -> Table:
        """The table of another form of this step."""
        return Table(step, self.abstract, self.table.reserve, self.weights)

    @property
    def step(self) -> Step:
        return self.table.step

    @property
    def abstract(self) -> bool:
        return self.table.abstract

    @property
    def volatile(self) -> frozenset[int]:
        return self.eager.volatile

    @cached_property
    def can_rewind(self) -> bool:
        """Whether forward has a call that can be rerun only by rewinding the shared generator."""
        return self.mode == "graph" and any(map(operators.needs_rewinding, self.step.forward))

    @cached_property
    def rewinding(self) -> "Prepared":
        """The exact form in which such calls may be rerun."""
        eager = replace(self.eager, rewinds=True)
        return replace(
            self, eager=eager, table=self.table_for(pipeline.run(eager, pipeline.PASSES))
        )

    @cached_property
    def executable(self) -> Callable[[Schedule, frozenset[int], frozenset[int]], Executable]:
        """Gives the code of a schedule, and keeps that of the last few. It does not refer back to
        this, so that a form and the host memory that it names go as soon as they are let go."""
        table, eager, watched, is_exact = self.table, self.eager, self.watched, self.is_exact

        @lru_cache(_EXECUTABLES)
        def compiled(
            schedule: Schedule, restrided: frozenset[int], roomy: frozenset[int]
        ) -> Executable:
            lowered = lower(table, schedule, restrided, roomy, loops.executable)
            code = compile_executable(table.step, lowered)
            reads = reads_of(table.step, eager, lowered.calls, lowered.piece_ends, is_exact)
            return replace(code, rereads=watched | code.rereads, reads=reads)

        return compiled

    @property
    def is_exact(self) -> bool:
        is_whole = self.tiling is None and self.fusion is None
        return is_whole and not any(each.is_tiled or each.is_fused for each in self.blocks)

    @property
    def is_fused(self) -> bool:
        return self.fusion is not None or any(each.is_fused for each in self.blocks)

    @cached_property
    def blocks(self) -> list[BlockOp]:
        return [call.op for call in self.step.forward if isinstance(call.op, BlockOp)]

    @property
    def can_be_timed(self) -> bool:
        """A GPU runs behind the host, and a live step never waits for it."""
        return not (self.abstract or (self.mode == "live" and self.table.cards))

    def possible(self, costs: Costs) -> Costs:
        """A step with no real tensors can only be estimated."""
        return "estimate" if costs == "profile" and self.abstract else costs

    @cached_property
    def eager_table(self) -> Table:
        """The step without tiles may be too large for the device, so a tiled form never runs it."""
        if self.eager is self.step:
            return self.table
        return Table(self.eager, self.abstract or self.tiling is not None, weights=self.weights)

    @cached_property
    def shapes(self) -> Table:
        """The step's table with no kernel run, which is safe at any size."""
        if self.tile_shapes is not None and self.fusion is None:
            return self.tile_shapes[0]
        return Table(self.step, abstract=True)

    def floor_bytes(self, sizes: Sizes) -> int:
        """What no schedule gets below, even with no workspace."""
        prices = self.shapes.price(sizes, "estimate")
        link = self.link("estimate", prices)
        return least_peak(self.shapes.problem(replace(prices, link=link)))

    def link(self, costs: Costs, prices: Prices) -> Link | None:
        """Measuring it takes no more of the device than one of the step's buffers does."""
        if self.offload is None:
            return None
        if costs != "profile" or self.abstract:
            return self.offload.estimated_link(self.table.device, costs)
        trial_bytes = max(prices.buffer_bytes, default=0) if self.can_be_timed else 0
        return self.offload.link(self.table.device, trial_bytes)

    def time_of_tiles(self, sizes: Sizes, costs: Costs) -> float:
        """The estimated time of the step with no reruns, over that of the same without tiles."""
        if self.tile_shapes is None:
            return 1.0
        own, whole = (
            max(Pace.of(each, sizes, costs, each.unmeasured(sizes, costs)).plain)
            for each in self.tile_shapes
        )
        return own / max(whole, 1)

    def baseline_memory(self, sizes: Sizes) -> tuple[int, ...]:
        """What eager holds during each of its operators."""
        problem = self.eager_table.problem(self.eager_table.price(sizes, "estimate"))
        memory = simulate(problem, problem.plain_schedule).memory
        if not any(each.spared_bytes for each in self.blocks):
            return memory
        changes, last = [0] * (len(memory) + 2), last_reads(problem)
        for place, call in enumerate(self.step.forward):
            if isinstance(call.op, BlockOp):
                changes[place] += call.op.spared_bytes
                changes[last[self.table.index[call.made[0]]] + 1] -= call.op.spared_bytes
        return tuple(map(operator.add, memory, accumulate(changes)))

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
        digest = hashlib.sha256(repr((self.structure, rows)).encode()).hexdigest()
        if isinstance(self.step, StepWithBlocks) and self.step.needs_tiles and not self.is_exact:
            return LIVE_IN_TILES + digest
        if self.mode == "live":
            return (LIVE_WITH_BLOCKS if self.blocks else LIVE) + digest
        return digest


def read_sources(step: Step) -> set[int | None]:
    """The sources whose contents serve for more than their own update, unlike a counter's."""
    statistics = written_sources(call for call in step.forward if operators.statistics_of(call))
    read = {ref.buffer.source for call in step.backward for ref in call.refs} - statistics
    read.update(ref.buffer.source for ref in step.outputs)
    for call in step.forward:
        made = {buffer.source for buffer in call.made}
        refs = (ref for ref in call.refs if ref not in operators.statistics_of(call))
        read.update(ref.buffer.source for ref in refs if made != {ref.buffer.source})
    return read


def _are_small(step: Step, sources: tuple[int, ...]) -> bool:
    """A size that varies with the input's shape does not count as small."""
    copies = sum(step.sources[source].layout.nbytes for source in sources)
    gradients = sum(step.sources[source].layout.nbytes for source in step.trained)
    return isinstance(copies, int) and bool(copies <= _SMALL_BYTES + _SMALL_SHARE * gradients)
