"""What must hold of every `Step`. The tests check it after each pass."""

from collections.abc import Callable, Iterator

import torch

from checkmate_py.ir.step import Buffer, Ref, Step, View


def linted(rewrite: Callable[[Step], Step]) -> Callable[[Step], Step]:
    """A pass that raises, under its own name, if it leaves a fault."""

    def checked(step: Step) -> Step:
        step = rewrite(step)
        if fault := next(faults(step), None):
            raise AssertionError(f"after the pass {rewrite.__name__}, {fault}")
        return step

    return checked


def faults(step: Step) -> Iterator[str]:
    made: set[Buffer] = set()
    for call in step.calls:
        for ref in call.refs:
            if ref.buffer.source is None and ref.buffer not in made:
                yield f"{call.name} reads a buffer that no earlier call makes"
            if not _is_where_it_says(ref):
                yield f"{call.name} reads a view that has another layout than it states"
        if not made.isdisjoint(call.made):
            yield f"{call.name} makes a buffer that an earlier call makes"
        if not {ref.buffer for ref in call.refs}.issuperset(old for old, _ in call.writes):
            yield f"{call.name} writes a buffer that is not among its arguments"
        made.update(call.made)
    if any(buffer.source is None for buffer in step.results - made):
        yield "no call makes one of the results"
    if not set(step.forward).issuperset(step.held):
        yield "a held call is not in forward"


def _is_where_it_says(ref: Ref) -> bool:
    """Selecting and slicing are what move a view's start, and what passes make views with."""
    view: View | None = ref.view
    if view is None or view.op not in (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor):
        return True
    shape, stride, offset, *_ = Ref(ref.buffer, view.parent).layout
    if not all(isinstance(each, int | None) for each in (*shape, *stride, offset, *view.args)):
        return True
    true = view.op(torch.empty_strided(shape, stride, device="meta"), *view.args, **view.kwargs)
    stated = view.layout.shape, view.layout.offset
    return not true.numel() or (true.shape, offset + true.storage_offset()) == stated
