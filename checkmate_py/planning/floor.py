"""What holds a step's lowest peak up, and what the user can do about it."""

import math
from collections import Counter

from ..budget import format_bytes
from ..ir import boundary
from ..text import printable
from .history import History
from .solution import Solution

_WORTH_NAMING = 0.1  # of the peak
GRADIENTS_ADVICE = (
    "Freeze some weights or train adapters, since a smaller batch does not shrink gradients"
)
SMALLER_ADVICE = "Use a smaller batch or shorter inputs"


def advice(plan: Solution) -> str:
    """A few sentences, the last without its full stop. `plan` is one at or near the lowest peak."""
    history, step = History(plan), plan.prepared.step
    runs, peak = history.runs, history.peak_position
    run = history.peak_run
    call, where = run.call.first or run.call, _place(run.call.scope)
    operator = "the outputs' gradients" if call.op is boundary else f"{call.label} in {where}"
    own = {*call.made, *(ref.buffer for ref in call.refs)}
    outputs = {ref.buffer for ref in step.outputs if ref.layout.shape}  # a loss may hold more
    outputs |= {each for each in step.tangents.values() if each.layout.shape}
    sources = (each for index, each in enumerate(step.sources) if step.is_weight(index))
    weights = [plan.sizes.layout(each.layout).shape for each in sources]
    weights = [shape for each in weights if len(each) > 1 for shape in (each, each[::-1])]
    layouts = [ref.layout for ref in call.refs] + [buffer.layout for buffer in call.made]
    operands = [plan.sizes.layout(each).shape for each in layouts]
    of_weights = sum(math.prod(shape) for shape in operands if shape in weights)
    is_weighty = 2 * of_weights > sum(map(math.prod, operands))
    # Kernels repack their operands, and the batch has no say in a copy of a weight.
    parts = Counter({"repacking" if is_weighty else "workspace": runs[peak].workspace_bytes})
    makers: dict[str, Counter[str]] = {}
    for life in history.lives:
        if life.counts_at(peak):
            buffer, maker = plan.prepared.table.buffers[life.buffer], runs[life.first].call
            kind = (
                "gradients" if life.is_parameter_gradient
                else "outputs" if buffer in outputs
                else "weights" if plan.sizes.layout(buffer.layout).shape in weights
                else "operator" if buffer in own
                else "marked" if buffer in step.marked
                else "others"
            )  # fmt: skip
            parts[kind] += life.nbytes
            if maker.op is not boundary:
                makers.setdefault(kind, Counter())[maker.scope] += life.nbytes

    def most_from(kind: str) -> str:
        return _place(makers[kind].most_common(1)[0][0]) if kind in makers else _place("")

    meanings = {
        "gradients": (
            f"the weights' gradients (most for {most_from('gradients')})",
            GRADIENTS_ADVICE,
        ),
        "weights": (
            f"casts of weights and parts of their gradients (most for {most_from('weights')})",
            "Freeze those weights, and store them in the dtype that they are used in, since a"
            " smaller batch shrinks neither",
        ),
        "outputs": (
            f"the outputs, such as logits, and their gradients (most from {most_from('outputs')})",
            f"{SMALLER_ADVICE}, or compute the loss in forward and return only that",
        ),
        "operator": (
            f"the tensors of one operator, {operator}",
            f"{SMALLER_ADVICE}, or have {where} work through its input in parts",
        ),
        "workspace": (f"the workspace of {operator}", SMALLER_ADVICE),
        "repacking": (
            f"the workspace of {operator}",
            f"Split {where} into smaller layers, since that operator works mostly on weights,"
            " which a smaller batch does not shrink",
        ),
        "marked": ("the values marked to be kept", "Mark fewer values with mark_checkpoint"),
        "others": (
            f"tensors that are needed later (most from {most_from('others')})",
            SMALLER_ADVICE,
        ),
    }
    ranked = parts.most_common()
    named = [
        f"{format_bytes(size)} is {meanings[kind][0]}"
        for place, (kind, size) in enumerate(ranked)
        if not place or size >= _WORTH_NAMING * plan.peak_bytes
    ]
    text = f"Of that, {'; '.join(named)}. {meanings[ranked[0][0]][1]}"
    return f"{text}. {unneeded}" if (unneeded := outputs_advice(plan)) else text


def outputs_advice(plan: Solution) -> str:
    """The `outputs=` to pass, if results that get no gradient are a large part of the peak."""
    step, index = plan.prepared.step, plan.prepared.table.index
    needed = dict.fromkeys(step.names[each] for each in step.tangents if step.names)
    pairs = list(zip(step.names, step.outputs, strict=False))
    spared = {ref.buffer: name for name, ref in pairs if ref.buffer in index}
    for name, ref in pairs:
        if name is None or name in needed:
            spared.pop(ref.buffer, None)
    size = sum(plan.sizes(buffer.nbytes) for buffer in spared)
    if None in needed or not spared or size < _WORTH_NAMING * plan.peak_bytes:
        return ""
    return (
        f"The results that get no gradient ({', '.join(map(repr, dict.fromkeys(spared.values())))})"
        f" hold {format_bytes(size)}: if they are not needed, pass outputs={list(needed)!r}"
    )


def _place(scope: str) -> str:
    return printable(scope) or "the module itself"
