"""What the solvers are asked, in integers and with no framework."""

from dataclasses import dataclass
from functools import cached_property

from ..errors import InputError

Schedule = tuple[int, ...]
"""Operator indices in execution order. An index that appears again is a rerun."""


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
class Problem:
    """Operators in the order of their first runs, and the size of each buffer.

    `results` are the buffers that stay alive to the end. `backward_start` is the index of the
    first operator of backward, if that is known. With `reorder`, first runs may leave their order.
    Nothing may be rerun until every operator before `rerun_start` has had its first run.
    """

    operators: tuple[Operator, ...]
    sizes: tuple[int, ...]
    results: frozenset[int] = frozenset()
    backward_start: int | None = None
    reorder: bool = False
    rerun_start: int = 0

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
