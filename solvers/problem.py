"""What the solvers are asked, in integers and with no framework."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..errors import InputError

Schedule = tuple[int, ...]
"""Operator indices in execution order. An index that appears again is a rerun.

With a `HostPool`, the indices past the operators' stand for transfers: see `Problem.transfer`.
"""

STORE, FETCH, WAIT = range(3)


@dataclass(frozen=True)
class Operator:
    """One step of work, which reads some buffers and makes others.

    While it runs, its inputs, all its outputs and its workspace are in memory. The exception is
    an input in `overwrites`: if this run is its last reader, an output takes its place or it is
    freed early, and it is not counted. Otherwise the operator works on a copy, and both are.
    """

    name: str
    cost: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    workspace: int = 0
    rerunnable: bool = True
    overwrites: tuple[int, ...] = ()


@dataclass(frozen=True)
class HostPool:
    """A second pool, in which buffers of forward can wait for backward.

    `copy_costs[b]` is how long the link takes to carry buffer b one way, or None if b must stay.
    The link carries one buffer at a time, in the order in which they were started, beside the
    operators. Stores end before forward's last operator, and fetches start after it, so the pool
    holds all that is stored at once. With `stores_late`, the solvers start no store while forward
    has yet to read its buffer.
    """

    capacity: int
    copy_costs: tuple[int | None, ...]
    stores_late: bool = False


class Transfer(NamedTuple):
    """A step of a schedule that moves a buffer. `STORE` or `FETCH` starts a copy, and `WAIT` ends
    it. The buffer is held in between."""

    kind: int
    buffer: int


@dataclass(frozen=True)
class Problem:
    """What a solver is asked: operators in the order of their first runs, and each buffer's size.

    `results` are the buffers that stay alive to the end. `backward_start` is the index of the
    first operator of backward, if that is known. With `reorder`, first runs may leave their order.
    Nothing may be rerun until every operator before `rerun_start` has had its first run.
    A `host` pool needs `backward_start`.
    """

    operators: tuple[Operator, ...]
    sizes: tuple[int, ...]
    results: frozenset[int] = frozenset()
    backward_start: int | None = None
    reorder: bool = False
    rerun_start: int = 0
    host: HostPool | None = None

    def __post_init__(self) -> None:
        if any(size < 0 for size in self.sizes):
            raise InputError("a buffer has a negative size")
        made: set[int] = set()
        for operator in self.operators:
            self._check(operator, made)
            made.update(operator.outputs)
        if made != set(range(len(self.sizes))):
            raise InputError("the operators' outputs must be exactly the buffers that have a size")
        if not self.results <= made:
            raise InputError("a result is not a buffer of the problem")
        if not 0 <= (self.backward_start or 0) <= len(self.operators):
            raise InputError(f"backward_start {self.backward_start} is not an operator's index")
        if not 0 <= self.rerun_start <= len(self.operators):
            raise InputError(f"rerun_start {self.rerun_start} is not an operator's index")
        if self.rerun_start and self.reorder:
            raise InputError("rerun_start cannot be combined with reorder")
        if self.host is not None:
            self._check_host(self.host)

    def _check_host(self, host: HostPool) -> None:
        if not self.backward_start or self.reorder or self.rerun_start > self.backward_start:
            raise InputError(
                "a host pool needs backward_start, no later rerun_start, and no reorder"
            )
        if len(host.copy_costs) != len(self.sizes):
            raise InputError("a host pool needs a copy cost, or None, for each buffer")
        if host.capacity < 0 or any(cost and cost < 0 for cost in host.copy_costs):
            raise InputError("a host pool has a negative capacity or copy cost")

    def _check(self, operator: Operator, made: set[int]) -> None:
        buffers = operator.inputs + operator.outputs
        if operator.cost < 0 or operator.workspace < 0:
            fault = "has a negative cost or workspace"
        elif not made.issuperset(operator.inputs):
            fault = "reads a buffer that no earlier operator makes"
        elif not made.isdisjoint(operator.outputs):
            fault = "makes a buffer that an earlier operator makes"
        elif len(set(buffers)) != len(buffers):
            fault = "lists a buffer twice"
        elif not set(operator.overwrites) <= set(operator.inputs):
            fault = "overwrites a buffer that it does not read"
        else:
            return
        raise InputError(f"operator {operator.name!r} {fault}")

    @cached_property
    def producers(self) -> tuple[int, ...]:
        """For each buffer, the operator that makes it."""
        found = {b: i for i, operator in enumerate(self.operators) for b in operator.outputs}
        return tuple(found[buffer] for buffer in range(len(self.sizes)))

    @cached_property
    def base_cost(self) -> int:
        """The cost of running each operator once."""
        return sum(operator.cost for operator in self.operators)

    @property
    def plain_schedule(self) -> Schedule:
        """Each operator once, in order."""
        return tuple(range(len(self.operators)))

    @property
    def turn(self) -> int:
        """The index of forward's last operator."""
        return (self.backward_start or 0) - 1

    @cached_property
    def movable(self) -> dict[int, int]:
        """The copy cost of each buffer that could gain by waiting in the host pool."""
        return {
            buffer: cost
            for buffer, cost in enumerate(self.host.copy_costs if self.host else ())
            if self.host is not None
            and cost is not None
            and 0 < self.sizes[buffer] <= self.host.capacity
            and self.producers[buffer] < self.turn
            and buffer not in self.results
        }

    def index_of(self, kind: int, buffer: int) -> int:
        """The index of a transfer in a schedule. `kind` is 0 to store, 1 to fetch and 2 to wait."""
        return len(self.operators) + 3 * buffer + kind

    def transfer(self, index: int) -> Transfer | None:
        """The kind and the buffer that an index in a schedule stands for; None for an operator."""
        return transfer_at(index, len(self.operators))

    def step(self, index: int) -> Operator:
        """The operator at `index`. A transfer is given as an operator that takes no time."""
        if index < len(self.operators):
            return self.operators[index]
        buffer, kind = divmod(index - len(self.operators), 3)
        inputs, outputs = ((), (buffer,)) if kind == FETCH else ((buffer,), ())
        return Operator(("store", "fetch", "wait")[kind], 0, inputs, outputs)


def transfer_at(index: int, operators: int) -> Transfer | None:
    """`Problem.transfer`, for a problem with so many `operators`."""
    buffer, kind = divmod(index - operators, 3)
    return None if buffer < 0 else Transfer(kind, buffer)
