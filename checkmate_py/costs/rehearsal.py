"""Play a few steps of training on a model of the allocator, running nothing."""

import math
from collections import defaultdict
from typing import Any

from ..ir import Step
from ..ir.sizes import Sizes
from ..solvers import Schedule, simulate
from . import allocator
from .optimizer import Needs
from .pools import Pool
from .table import Prices, Table

_STEPS = 3
_LOSS_TEMPORARIES = 4  # float32 copies of the logits that cross-entropy with smoothing holds


def loss_temporaries(step: Step, sizes: Sizes) -> list[int]:
    """The bytes of each tensor that a loss outside the module is taken to hold."""
    outside = (each for each in step.tangents.values() if each not in step.results)
    return [4 * sizes(math.prod(each.layout.shape)) for each in outside] * _LOSS_TEMPORARIES


class Rehearsal:
    """Plays a plan in the usual training loop, which drops the gradients after the optimizer's
    step."""

    def __init__(self, table: Table, sizes: Sizes, prices: Prices, schedule: Schedule) -> None:
        step, problem = table.step, table.problem(prices)
        requested = allocator.current().request_behind if table.cards else int
        self._sizes = list(map(requested, problem.sizes))
        self._runs = [
            (problem.step(index), requested(problem.step(index).workspace), dying)
            for index, dying in zip(schedule, simulate(problem, schedule).frees, strict=True)
        ]
        self._turn = schedule.index(len(step.forward))
        self._gradients = {table.index[step.gradients[each].buffer] for each in step.trained}
        last = {b: at for at, (op, _, _) in enumerate(self._runs) for b in op.inputs + op.outputs}
        self._finished, self._last_read = defaultdict(list), defaultdict(list)
        for gradient in self._gradients:
            self._finished[last[gradient]].append(gradient)
        for output in {table.index.get(ref.buffer, -1) for ref in step.outputs} - {-1}:
            self._last_read[last[output]].append(output)
        self._loss = loss_temporaries(step, sizes)

    def play(self, pool: Pool, optimizer: Needs, micro_batches: int, keeps_outputs: bool) -> int:
        """By how many bytes training overflows `pool`. With `keeps_outputs`, a step's outputs live
        until the next forward returns, and otherwise only until its own backward."""
        outputs: list[Any] = []
        for step in range(_STEPS):
            gradients = []
            for batch in range(micro_batches):
                live = self._step(pool, outputs, batch > 0, keeps_outputs)
                gradients += [live.pop(each) for each in self._gradients & live.keys()]
                outputs = list(live.values())
                if step == 0:
                    pool.release()
            if step == 0:
                for size in optimizer.state:
                    pool.allocate(size)
            for block in (*map(pool.allocate, optimizer.temporaries), *gradients):
                pool.free(block)
        return pool.overflow_bytes

    def _step(
        self, pool: Pool, earlier_outputs: list[Any], accumulates: bool, keeps_outputs: bool
    ) -> dict[int, Any]:
        live: dict[int, Any] = {}
        for position, (operator, workspace, dying) in enumerate(self._runs):
            scratch = []
            if position == self._turn:
                for block in earlier_outputs:
                    pool.free(block)
                scratch = list(map(pool.allocate, self._loss))
            reused = [live.pop(each) for each in operator.overwrites if each in dying]
            for buffer in reversed(operator.outputs[len(operator.outputs) - len(reused) :]):
                live[buffer] = reused.pop()
            for buffer in operator.outputs:
                if buffer not in live:
                    live[buffer] = pool.allocate(self._sizes[buffer])
            if workspace:
                scratch.append(pool.allocate(workspace))
            added = self._finished.get(position, ()) if accumulates else ()
            added = [*added, *(() if keeps_outputs else self._last_read.get(position, ()))]
            for block in scratch + [live.pop(each) for each in (*dying, *added) if each in live]:
                pool.free(block)
        return live
