"""The few lines that `print(plan)` gives."""

from collections import Counter

from ..budget import format_bytes
from ..costs import allocator
from ..offload.calls import calls_of
from ..planning.floor import outputs_advice
from ..planning.history import History
from ..planning.room import EXPANDABLE
from ..planning.solution import Solution
from ..text import commonest, printable
from . import blocks, groups, hosted, offload, pace, tiles

_KINDS_SHOWN = 4
_WORTH_A_HINT = 0.05  # of the budget


def rows(solution: Solution, reason: str | None = None) -> dict[str, str]:
    """`reason` is why the plan is a live one."""
    step, result, room = solution.prepared.step, solution.result, solution.room
    baseline, budget = solution.baseline_peak_bytes, solution.budget_bytes
    weights, inputs, adam = map(format_bytes, solution.besides)
    is_timed = solution.costs == "profile" and solution.prepared.can_be_timed
    timed = "measured" if is_timed else "estimated"
    is_tiled = solution.prepared.tiling is not None
    bound = "lower bound with these tiles" if is_tiled else "lower bound"
    found = {
        "Peak": f"{format_bytes(baseline)} in eager, {format_bytes(result.peak)} planned"
        f" ({result.peak / max(baseline, 1):.0%}); budget {format_bytes(budget)}",
        "Extra time": f"{solution.overhead:+.1%}, from {timed} operator times",
        **({"Step time": step_time} if (step_time := pace.in_brief(solution)) else {}),
        "Gap": f"{result.gap:.2%} to the proved {bound} ({result.status})",
        "Solver": _solver(solution),
        "Recomputed": _reruns(solution),
        **blocks.rows(solution),
        **({"Tiles": tiles.in_brief(solution)} if is_tiled else {}),
        **({"Offloaded": offload.in_brief(solution)} if solution.link else {}),
        **({"Fused": groups.in_brief(solution)} if solution.prepared.fusion else {}),
        "Counted": "activations, kernel workspace, outputs and new gradients",
        "Not counted": f"weights ({weights}), inputs ({inputs}), optimizer state ({adam} for Adam)",
    }
    if solution.prepared.mode == "live":
        found = {"Mode": f"live, because {printable(reason)}" if reason else "live", **found}
    elif result.solver != "none":
        found["Solver"] += ", on a captured graph"
    if solution.hosted is not None:
        del found["Not counted"]
        found["On the host"] = hosted.in_brief(solution.hosted)
        found["Budget"] = hosted.budget(solution.hosted)
    elif room is None:
        total = format_bytes(budget + sum(solution.besides))
        found["In all"] = f"{total}: the budget, weights, inputs and Adam's state"
    else:
        found["Budget"] = room.describe(budget)
    if solution.prepared.abstract:
        found["Counted"] = "activations, outputs and new gradients"
        found["Budget" if room else "In all"] += (
            "\nkernel workspace is not counted" if room else ", but not kernel workspace"
        )
    if (lost := _lost_to_blocks(solution)) > _WORTH_A_HINT * budget:
        found["Hint"] = (
            f"{format_bytes(lost)} is set aside for the allocator's fragments;\n{EXPANDABLE} would"
            " let the plan use most of it"
        )
    if advice := outputs_advice(solution):
        found["Outputs"] = advice.replace(": ", ":\n", 1)
    if any(each.layout.shape for each in step.tangents.values() if each not in step.results):
        found["Note"] = (
            "a loss computed outside the module is not counted; on large logits it\n"
            "can double the peak, so compute it in forward"
        )
    return found


def _solver(solution: Solution) -> str:
    """An integer solver starts from what the heuristics find, and may be spared or outdone."""
    methods, asked = solution.result.solver, solution.asked
    if methods == "none":
        return "none: no search was needed"
    if asked in ("cpsat", "cbc") and asked not in methods.split("+"):
        return f"{asked}, whose best schedule came from {methods}"
    return methods


def _lost_to_blocks(solution: Solution) -> int:
    """What a plan with reruns cannot use, for want of expandable segments."""
    if allocator.current().expandable or not solution.overhead:
        return 0
    room = solution.room
    headroom = room.first_budget - solution.budget_bytes if room and room.rules else 0
    return headroom + History(solution).allowance_bytes


def _reruns(solution: Solution) -> str:
    step = solution.prepared.step
    calls = calls_of(solution.prepared.table, solution.result.schedule)
    runs = Counter(call.repeats or call for call in calls)
    kinds = Counter(call.label for call, count in runs.items() if count > 1)
    if not kinds:
        return "nothing"
    total = sum(not call.is_marker for call in step.forward)
    return f"{kinds.total()} of {total} forward operators ({commonest(kinds, _KINDS_SHOWN)})"
