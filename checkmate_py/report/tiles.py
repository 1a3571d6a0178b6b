"""What a plan's tile loops are, for the summary and the explanation."""

from dataclasses import dataclass

from ..budget import format_bytes
from ..passes import tiles
from ..planning.solution import Solution
from ..text import abridged, printable, table

HEADER = "Tile loop in", "Pass", "Rows", "In a tile", "Workspace", "Operators"
_PLACES_SHOWN = 2


@dataclass(frozen=True)
class TileLoop:
    """One loop. It goes through `rows` along its axis, `rows_in_a_tile` at a time."""

    module: str
    phase: str
    rows: int
    rows_in_a_tile: int
    workspace_bytes: int
    operators: int

    def cells(self) -> tuple[str, ...]:
        counts = f"{self.rows:,}", f"{self.rows_in_a_tile:,}"
        name, workspace = _place(self.module), format_bytes(self.workspace_bytes)
        return name, self.phase, *counts, workspace, str(self.operators)


def tile_loops(plan: Solution) -> tuple[TileLoop, ...]:
    step = plan.prepared.step
    if plan.prepared.tiling is None:
        return ()
    workspaces = dict(zip(step.calls, plan.prices.workspace_bytes, strict=True))
    forward, found = frozenset(step.forward), []
    for call in tiles.loops_of(step):
        rows = call.op.extent(plan.sizes.values)
        phase = "forward" if call in forward else "backward"
        counts = rows, min(call.args[0], rows), workspaces[call], len(call.op.body.forward)
        found.append(TileLoop(call.scope, phase, *counts))
    return tuple(found)


def as_table(loops: tuple[TileLoop, ...]) -> str:
    return table([HEADER, *(each.cells() for each in loops)], "<<>>>>")


def in_brief(plan: Solution) -> str:
    """The loops with the most workspace are named."""
    loops, tiling = tile_loops(plan), plan.prepared.tiling
    ranked = sorted(loops, key=lambda each: -each.workspace_bytes)
    places = list(dict.fromkeys(_place(each.module) for each in ranked))
    count = "1 loop" if len(loops) == 1 else f"{len(loops)} loops"
    text = f"{count} ({abridged(places, _PLACES_SHOWN)})\nresults differ from eager's by rounding"
    return f"{text}; forward makes the head's gradients" if tiling and tiling.early else text


def _place(scope: str) -> str:
    return printable(scope) or "the module itself"
