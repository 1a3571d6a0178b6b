"""The blocks of a live plan, for the summary."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from ..ir import Call
from ..ir.blocks import BlockOp, StepWithBlocks, results, tier
from ..planning.solution import Solution
from ..text import printable

_MOST_LINES = 6


def rows(plan: Solution) -> dict[str, str]:
    step = plan.prepared.step
    if not isinstance(step, StepWithBlocks):
        return {}
    found = {
        "Blocks": _in_brief(plan),
        "No block": _listed([f"{name}: {reason}" for name, reason in step.on_tape]),
        "No graph": _listed([f"{name}: {reason}" for name, reason in step.no_graph]),
    }
    return {name: text for name, text in found.items() if text}


def _listed(lines: list[str]) -> str:
    rest = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n".join([*map(printable, lines[:_MOST_LINES]), *rest])


def _parts(calls: Sequence[Call], first: int) -> list[int]:
    """The places of the calls that stand for one block."""
    later = takewhile(
        lambda place: calls[place].op in (tier, results), range(first + 1, len(calls))
    )
    return [first, *later]


def _in_brief(plan: Solution) -> str:
    calls, runs = plan.prepared.step.forward, Counter(plan.result.schedule)
    blocks = {place: call.op for place, call in enumerate(calls) if isinstance(call.op, BlockOp)}
    if not blocks:
        return ""
    ways = {place: f"{op.__name__} ({op.way})" for place, op in blocks.items()}
    parts = {place: _parts(calls, place) for place in blocks}
    whole = Counter(way for place, way in ways.items() if runs[place] > 1)
    thinned = (p for p in blocks if runs[p] == 1 and any(runs[each] > 1 for each in parts[p]))
    partly = Counter(map(ways.__getitem__, thinned))
    lines = [
        f"{n} of {way}, {whole[way]} rerun" + (f" and {partly[way]} in part" if partly[way] else "")
        for way, n in Counter(ways.values()).items()
    ]
    pace = plan.pace
    rerunnable = [each for place in blocks if calls[place].rerunnable for each in parts[place]]
    card_ns = pace.plain.card_ns + sum(pace.problem.operators[each].cost for each in rerunnable)
    host_ns = pace.plain.host_ns + sum(pace.host_ns[each] for each in rerunnable)
    share = max(pace.times(plan.result.schedule)) / max(card_ns, host_ns, 1)
    lines = [_listed(lines), f"{share:.2f} of the time of checkpointing each (predicted)"]
    if not plan.prepared.is_exact:
        lines.append("results differ from eager's by rounding")
    return "\n".join(lines)
