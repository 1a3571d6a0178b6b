"""What is fused in a plan, for the summary."""

from ..fusion import choosing
from ..planning.solution import Solution


def in_brief(plan: Solution) -> str:
    prepared = plan.prepared
    ops = [call.op for call, _ in choosing.sites(prepared.step, plan.sizes)]
    groups = [op for op in ops if op.is_compiled or prepared.abstract]
    inside = sum(not call.writes for op in groups for call in op.body.forward)
    parts = [f"{inside} operators in {len(groups)} groups, {len(set(groups))} of them distinct"]
    if prepared.fusion and prepared.fusion[0]:
        parts.append("channels last")
    brief = "; ".join(parts)
    if prepared.tiling:  # the line on tiles says that results differ
        return brief
    return f"{brief}\nresults differ from eager's by rounding"
