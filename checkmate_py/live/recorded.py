"""A recorded step in the form that the planner, the summary and the figures take a captured one."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..costs import rates
from ..costs.kernel import indexed
from ..costs.table import Costs, Prices, Table
from ..ir import Buffer, Call, Step
from ..ir.blocks import StepWithBlocks
from ..ir.sizes import Sizes
from ..solvers import HostPool, Operator, Problem
from .demands import Demand

_ON_THE_TAPE = 5  # what a call costs the host there, over a bare launch


@dataclass(frozen=True, eq=False)
class RecordedStep(StepWithBlocks):
    """A step as the tape saw it run.

    The `lasting` buffers outlive it, and the sources in `weights` are parameters.
    """

    lasting: frozenset[Buffer] = frozenset()
    weights: frozenset[int] = frozenset()

    def is_weight(self, source: int) -> bool:
        return source in self.weights

    @cached_property
    def results(self) -> frozenset[Buffer]:
        return self.lasting.union(ref.buffer for ref in (*self.outputs, *self.gradients.values()))


class RecordedTable(Table):
    """The prices that were seen as a step ran. `dying` has what each stage of backward frees, and
    `in_blocks` how many of each call's kernels are launched off the tape."""

    def __init__(
        self,
        step: Step,
        sizes: Mapping[Buffer, int],
        demands: Sequence[Sequence[Demand]],
        in_blocks: Sequence[int],
        workspaces: Sequence[int],
        dying: Mapping[Call, Sequence[Buffer]],
    ) -> None:
        self.step, self.abstract, self._dying = step, False, dying
        self.buffers = [buffer for call in step.calls for buffer in call.made]
        self.index = {buffer: index for index, buffer in enumerate(self.buffers)}
        devices = dict.fromkeys(indexed(buffer.layout.device) for buffer in self.buffers)
        self.cards = [each for each in devices if each.type == "cuda"]
        self.device = self.cards[0] if self.cards else torch.device("cpu")
        self._demands, self._in_blocks = demands, in_blocks
        self._timed = tuple(sum(each.time_ns for each in row) for row in demands)
        self._bytes = tuple(workspaces), tuple(sizes[each] for each in self.buffers)

    @cached_property
    def outline(self) -> tuple[Operator, ...]:
        """A stage's workspace is measured from its end, by when what it frees has gone."""
        return tuple(
            replace(operator, overwrites=tuple(self.index[each] for each in self._dying[call]))
            if call in self._dying
            else operator
            for call, operator in zip(self.step.calls, super().outline, strict=True)
        )

    def problem(self, prices: Prices) -> Problem:
        problem = super().problem(prices)
        return replace(problem, rerun_start=len(self.step.forward) + 1)

    def host_pool(self, prices: Prices) -> HostPool:
        return replace(super().host_pool(prices), stores_late=True)

    def price(self, sizes: Sizes, costs: Costs) -> Prices:
        times = self._timed
        if costs != "profile" or self.cards:
            by_type = {"cpu": rates.CPU, self.device.type: self.rates(costs)}
            times = tuple(
                sum(by_type.get(each.device.type, rates.CPU).ns(each.work) for each in row)
                for row in self._demands
            )
        return Prices(times, *self._bytes, frozenset())

    def launches(self, sizes: Sizes) -> list[int]:
        return list(map(len, self._demands))

    def host_calls(self, sizes: Sizes) -> list[int]:
        pairs = zip(self.launches(sizes), self._in_blocks, strict=True)
        return [_ON_THE_TAPE * (count - spared) + spared for count, spared in pairs]

    def kernels_hash(self, sizes: Sizes) -> str:
        return hashlib.sha256(repr(self._bytes).encode()).hexdigest()

    def chooses_by_trial(self) -> bool:
        return False
