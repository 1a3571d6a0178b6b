"""A solution, turned into what a live step does: keep these values, and rerun those there."""

from dataclasses import dataclass
from typing import NamedTuple

from ..planning.solution import Miss, Solution
from ..solvers import simulate
from ..solvers.problem import FETCH
from .record import Record
from .scopes import ModulePosition


class Move(NamedTuple):
    """One action of a plan in backward. Start to fetch the `coming`. Have one of `wanted` made
    again, if there are any, and then let go of `dying`."""

    wanted: tuple[int, ...]
    dying: frozenset[int]
    coming: tuple[int, ...] = ()


class Stage(NamedTuple):
    """What to do when autograd asks for the value `first`."""

    first: int
    moves: tuple[Move, ...]


@dataclass(eq=False)
class Guide:
    """A plan in the form that a live step follows. Values are numbered from the step's start.

    Attributes:
        trail: The step's signature after each event of forward, by which it is recognized.
        backward: The signature of its autograd graph.
        stored: The values that wait in host memory.
        fits: Whether the solution is within the budget. If not, it is only advice.
        refusal: What to raise for this step, if it has been seen not to fit in any way.
        keeps_by_position: For a step that is like this one, but not the same.
        levels_by_position: How many tiers of each layer's bundle it drops.
    """

    solution: Solution
    trail: list[int]
    backward: int
    kept: frozenset[int]
    keeps_by_position: dict[ModulePosition, bool]
    levels_by_position: dict[ModulePosition, int]
    stages: list[Stage]
    stored: frozenset[int] = frozenset()
    fits: bool = True
    refusal: Miss | None = None

    @classmethod
    def of(
        cls, solution: Solution, record: Record, base: int, trail: list[int], backward: int
    ) -> "Guide":
        table, schedule = solution.prepared.table, solution.result.schedule
        problem, turn = table.problem(solution.prices), len(table.step.forward)
        frees = simulate(problem, schedule).frees
        numbers = {table.index[each]: number - base for number, each in record.buffers.items()}

        def numbered(buffers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(numbers[each] for each in buffers if each in numbers)

        start = schedule.index(turn) + 1
        dropped = {each for dying in frees[:start] for each in dying}
        stages: list[Stage] = []
        moves: list[Move] = []
        for index, dying in zip(schedule[start:], frees[start:], strict=True):
            if transfer := problem.transfer(index):
                moved, spent = numbered((transfer.buffer,)), frozenset(numbered(dying))
                moves.append(
                    Move((), spent, moved) if transfer.kind == FETCH else Move(moved, spent)
                )
                continue
            operator = problem.operators[index]
            if index > turn and (reads := numbered(operator.inputs)):
                stages.append(Stage(reads[0], tuple(moves)))
                moves = []
            wanted = () if index > turn else numbered(operator.outputs)
            moves.append(Move(wanted, frozenset(numbered(dying))))
        kept = frozenset(number for buffer, number in numbers.items() if buffer not in dropped)
        by_position = {
            position: table.index[each] not in dropped
            for each, position in record.positions.items()
        }
        levels = {
            record.positions[bundle]: max(
                (at for at, each in enumerate(tiers, 1) if table.index[each] in dropped), default=0
            )
            for bundle, tiers in record.tiers.items()
        }
        stored = numbered(tuple(each.buffer for i in schedule if (each := problem.transfer(i))))
        return cls(solution, trail, backward, kept, by_position, levels, stages, frozenset(stored))
