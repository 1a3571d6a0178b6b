"""A layer's program with tiles or fused groups. It differs from eager by rounding.

Eager's memory says nothing of it, and may not fit. So its kernels are measured one by one, as a
whole graph's are, and it never has to run on the tape.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import _torch
from ..capture.layers import Arrival, LayerStep
from ..costs.rates import Work
from ..costs.table import Prices
from ..guards.shapes import Geometry
from ..ir import Buffer, Call, Output, Ref, Step
from ..ir.blocks import Graph
from ..ir.loops import Loop
from ..ir.sizes import Sizes
from ..lowering import plain
from ..lowering.lifetimes import Lifetimes
from ..passes.shrink import each_call
from ..planning.prepared import Prepared
from .programs import ExactProgram, LayerProgram, Sized, SizedBackward
from .tiers import held_bytes, works_of

_NEAR = 1.25  # a call takes the measurements of one that is up to this many times larger


class Need(NamedTuple):
    """What one call takes, beside its inputs and the weights.

    Attributes:
        output_bytes: What it saves and returns, which `forward_bytes` includes.
        after_bytes: What its backward takes beyond what it saved and the incoming gradients.
        whole_bytes: The most that it holds at any time.
        workspace_bytes: The most that one of forward's kernels takes.
        hidden_bytes: As in the `Sized` that it is for.
    """

    forward_bytes: int
    output_bytes: int
    after_bytes: int
    whole_bytes: int
    workspace_bytes: int
    hidden_bytes: int


def as_a_whole(layer: LayerStep) -> Step:
    """With one gradient for each source, as the passes expect. It makes its own casts."""
    step, backward, totals = layer.step, list[Call](), dict[int, Ref]()
    places = {each: place for place, call in enumerate(step.backward) for each in call.made}
    ready: dict[int, list[int]] = {}
    for use, ref in step.gradients.items():
        ready.setdefault(places.get(ref.buffer, -1), []).append(use)

    def call(op: object, args: tuple[Ref, ...], **kwargs: Any) -> Ref:
        layout = args[0].layout._replace(offset=0, **kwargs)
        layout = layout if layout.is_dense() else layout.row_major()
        made = Buffer(layout, layout.nbytes)
        backward.append(Call(op, args, kwargs, (Output(made),)))
        return Ref(made)

    for place in range(-1, len(step.backward)):
        backward += step.backward[max(place, 0) : place + 1]
        for use in ready.get(place, ()):
            source, term = layer.uses[use], step.gradients[use]
            if (dtype := step.sources[source].layout.dtype) != term.layout.dtype:
                term = call(_torch.aten._to_copy.default, (term,), dtype=dtype)
            if (total := totals.get(source)) is not None:
                term = call(_torch.aten.add.Tensor, (total, term))
            totals[source] = term
    return replace(step, backward=(*backward,), gradients=totals)


def _as_repeated(call: Call) -> list[Call]:
    """A norm starts again from its input, and a loop has a form that moves no statistics."""
    return [] if call.is_marker else [call if isinstance(call.op, Loop) else call.first or call]


class InexactProgram(LayerProgram):
    """One `form` of the step of an exact program. It hands over all its gradients at its end."""

    def __init__(self, exact: ExactProgram, form: Prepared, sizes: Sizes) -> None:
        self.graph, self._form = Graph(form.tiling is not None, form.fusion is not None), form
        step = each_call(form.step, lambda call: [] if call.is_marker else [call.first or call])
        uses, gradients = tuple(step.gradients), dict(enumerate(step.gradients.values()))
        step = replace(step, gradients=gradients, held=(), inputs=exact.inputs)
        self._ours = ours = Lifetimes(step, uses, ())
        again = replace(step, forward=each_call(form.step, _as_repeated).forward)
        super().__init__(exact.capture, LayerStep(step, uses, {}), ours, sizes, again)
        self._backward, self._needs = (
            plain.backward_of(ours, self.saved, True),
            dict[tuple[int, ...], Need](),
        )

    def _size(self, geometry: Geometry, sizes: Sizes) -> Sized:
        sized, code = self.sized_forward(geometry, sizes, 0), self._backward
        sized.backwards[None] = SizedBackward(code, sized.dimensions(code), (), [self.uses])
        return sized

    def arrival(self, sized: Sized, gradients: Sequence[torch.Tensor | None]) -> Arrival | None:
        """It is given zeros for a gradient that is missing, and copies one with other strides."""
        return None

    def backward(self, sized: Sized, arrival: Arrival | None) -> SizedBackward | None:
        return sized.backwards.get(arrival)

    def backward_works(self, sized: Sized) -> list[Work]:
        return works_of(self._ours.step.backward, sized.sizes)

    def known_need(self, sized: Sized) -> Need | None:
        """That of this size, or of one that is a little larger."""
        values, least_bytes = sized.sizes.values, sized.hidden_bytes
        larger = (
            need
            for known, need in self._needs.items()
            if all(map(operator.le, values, known)) and need.hidden_bytes <= _NEAR * least_bytes
        )
        return self._needs.get(values) or min(larger, default=None)

    def is_measured(self, sized: Sized) -> bool:
        return sized.sizes.values in self._needs

    def least_need(self, sized: Sized) -> Need:
        """Without the kernels' workspace. Nothing is run."""
        return self._need(sized, self._form.shapes.price(sized.sizes, "estimate"))

    def need(self, sized: Sized) -> Need:
        """It runs each kernel that has not been measured at this size."""
        prices = self._form.table.price(sized.sizes, "estimate")
        found = self._needs[sized.sizes.values] = self._need(sized, prices)
        return found

    def _need(self, sized: Sized, prices: Prices) -> Need:
        """Others may hold the incoming gradients, and each may have to be copied."""
        ours, table, turn, sizes = self._ours, self._form.table, self._ours.turn, sized.sizes
        pairs = zip(table.step.calls, prices.workspace_bytes, strict=True)
        workspaces = [nbytes for call, nbytes in pairs if not call.is_marker]
        workspaces.insert(turn, 0)

        def nbytes(buffer: Buffer) -> int:
            return max(prices.buffer_bytes[table.index[buffer]], held_bytes(sizes, buffer))

        spans, end = ours.spans(), len(workspaces)
        lasting = {ref.buffer for ref in (*ours.step.outputs, *ours.step.gradients.values())}
        spans |= {each: range(spans[each].start, end) for each in lasting & spans.keys()}
        memory = ours.memory(spans, nbytes)
        held = [each + workspace for each, workspace in zip(memory, workspaces, strict=True)]
        tangent_bytes = sum(map(nbytes, spans.keys() & ours.step.tangents.values()))
        inputs = (ours.step.sources[each] for each in self.uses if each < table.step.inputs)
        sum_bytes = max(map(partial(_extent_bytes, sizes), inputs), default=0)  # autograd's own
        top_bytes = max(*held[turn:], memory[-1] + sum_bytes) + tangent_bytes
        output_bytes = memory[turn] - tangent_bytes
        forward_bytes = max(*held[:turn], output_bytes)
        return Need(
            forward_bytes,
            output_bytes,
            top_bytes - memory[turn],
            max(forward_bytes, top_bytes),
            max(workspaces[:turn]),
            sized.hidden_bytes,
        )


def _extent_bytes(sizes: Sizes, source: Buffer) -> int:
    return held_bytes(sizes, replace(source, nbytes=source.layout.nbytes))
