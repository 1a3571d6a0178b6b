"""What is fused in a plan, for the summary."""

from ..fusion import choosing
from ..ir import products
from ..ir.groups import Group
from ..planning.solution import Solution


def in_brief(plan: Solution) -> str:
    prepared = plan.prepared
    ops = [call.op for call, _ in choosing.calls_in(prepared.step, plan.sizes)]
    groups = [op for op in ops if isinstance(op, Group) and (op.is_compiled or prepared.abstract)]
    inside = sum(not call.writes for op in groups for call in op.body.forward)
    parts = [f"{inside} operators in {len(groups)} groups, {len(set(groups))} of them distinct"]
    if prepared.fusion and prepared.fusion[0]:
        parts.append("channels last")
    if count := sum(op in products.ORIGINALS for op in ops):
        parts.append(f"{count} products by oneDNN")
    return "; ".join(parts) + "\nresults differ from eager's by rounding" * (not prepared.tiling)
