"""Run an executable under autograd: one node for the outputs, then a chain of pieces of backward.

With a single node every gradient would arrive at the end, too late for DistributedDataParallel to
overlap its transfers and too many at once for gradient accumulation. Each piece instead hands
over the gradients that are ready. An empty token links it to the next.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..capture.trace import Capture
from ..ir import kernels, leaves, map_leaves, switches
from ..planning.solution import Solution
from ..tracing.refusal import refusal

Pattern = tuple[int, ...]
"""The outputs that get a gradient."""


class Execution:
    """One forward, and the backward passes that follow it.

    `solution_for` gives the solution for gradients of other outputs than `solution` expects.
    """

    def __init__(
        self, solution: Solution, sources: list[Tensor], solution_for: Callable[[Pattern], Solution]
    ) -> None:
        prepared, executable = solution.prepared, solution.executable
        self._solution, self._solution_for = solution, solution_for
        self._prepared, self._executable = prepared, executable
        self._step, self._sources, self._sizes = prepared.step, sources, solution.sizes.values
        self.device = prepared.table.device
        self._pieces: list[tuple[int, ...]] = list(executable.pieces)
        self._running: Iterator[None] | None = None
        self._handed: list[Sequence[Tensor | None]] = []
        self._strides: list[Any] | None = None
        self._spent = False
        self.after_backward: Callable[[], None] | None = None

    def awaits_backward_on(self, other: "Execution") -> bool:
        """Whether it still holds what its forward saved, on the device of `other`."""
        return not self._spent and self.device == other.device

    def start(self, capture: Capture, switched: switches.Switches) -> tuple[Tensor, ...]:
        """Run forward, and return outputs that lead back to the sources."""
        self._switches = switched
        self._unversioned, self._backward_state = capture.unversioned, capture.backward_state
        self._awaited = capture.heads  # each may have a backward of its own
        pieces, gradients, receivers = self._pieces, self._step.gradients, capture.receivers
        if len(receivers) != len(gradients):
            pieces[-1] += tuple(source for source in receivers if source not in gradients)
        token, source = None, self._sources.__getitem__
        for index in reversed(range(len(pieces))):
            token = _apply_piece(self, index, token, *map(source, pieces[index]))
        return _apply_outputs(self, token)

    def forward(self, ctx: Any) -> tuple[Tensor, ...]:
        step, sources, executable = self._step, self._sources, self._executable
        self._watched: Sequence[int] = executable.rereads
        with _torch.below_autograd(), _torch.autocast_off():
            if step.differentiable > 1:
                self._before = {index: sources[index].clone() for index in self._prepared.replayed}
            outputs, saved, self._states, self._record = executable.forward(
                sources, self._sizes, None
            )
        self._record_versions = _torch.versions(self._recorded_tensors()) if step.held else []
        if step.differentiable > 1:
            self._watched = range(len(sources))
        self._versions = _torch.versions(list(map(sources.__getitem__, self._watched)))
        if _torch.has_saved_tensor_hooks():
            self._strides = [None if each is None else each.stride() for each in saved]
        for index, make_distinct in self._prepared.output_aliases:
            outputs[index] = make_distinct(outputs[index])
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*outputs[step.differentiable :])
        return tuple(outputs)

    def begin_backward(self, ctx: Any, gradients: Sequence[Tensor | None]) -> None:
        if torch.is_grad_enabled():
            raise refusal(
                "double backward (create_graph=True) cannot pass through a plan",
                "Call the original module for that term, or compute it inside forward.",
            )
        tangents = {index: each for index, each in enumerate(gradients) if each is not None}
        if self._backward_state.dicts and (change := self._backward_state.change()):
            raise refusal(
                f"a custom backward reads {change}, which has changed since forward began",
                "Change it before forward, or make it a buffer.",
            )
        another_head = self._spent and tangents.keys() <= frozenset().union(*self._awaited)
        saved = [] if another_head else list(ctx.saved_tensors)
        _torch.release_saved_tensors(ctx)
        _torch.at_end_of_backward(self._end_backward)
        if self.after_backward:
            _torch.at_end_of_backward(self.after_backward)
        if not _torch.keeps_graph():
            self._spent = True
            self._awaited = [head for head in self._awaited if head.isdisjoint(tangents)]
        recorded, is_last = self._recorded_tensors(), self._spent and not self._awaited
        as_in_forward: Any = contextlib.nullcontext
        if switches.read() != self._switches:
            as_in_forward = partial(switches.set_to, self._switches)
        if another_head or tangents.keys() != self._step.tangents.keys():
            if recorded and _torch.versions(recorded) != self._record_versions:
                raise _edited_error("an output")
            record = self._record if is_last else map_leaves(_copied, self._record)
            other = self._solution_for(tuple(tangents)) if tangents else None
            self._running = self._backward_otherwise(other, tangents, record, as_in_forward)
        else:
            self._check_versions(self._executable.rereads)
            self._running = self._executable.backward(
                self._sources,
                self._sizes,
                self._fit_for_backward(saved, [] if is_last else recorded),
                self._states,
                _affordable(self._solution, tangents),
                self._handed,
                as_in_forward,
            )
        if is_last:
            self._record = []

    def _recorded_tensors(self) -> list[Tensor]:
        return list(filter(torch.is_tensor, leaves(self._record))) if self._step.held else []

    def _fit_for_backward(self, saved: list[Any], needed_later: list[Tensor]) -> list[Any]:
        """`saved`, with copies of whatever backward edits and someone else may still read."""
        if self._strides is not None:  # hooks may give back other strides, or their own tensors
            pairs = zip(saved, self._strides, strict=True)
            saved = [each if each is None else kernels.conform(each, old) for each, old in pairs]
        is_shared = self._strides is not None or _torch.keeps_graph()
        storages = set(map(_torch.storage_id, needed_later))
        for index in self._executable.overwritten if is_shared or storages else ():
            if is_shared or _torch.storage_id(saved[index]) in storages:
                saved[index] = saved[index].clone()
        return saved

    def _check_versions(self, indices: Sequence[int]) -> None:
        now = _torch.versions(list(map(self._sources.__getitem__, self._watched)))
        if now == self._versions:
            return
        for index, old, new in zip(self._watched, self._versions, now, strict=True):
            if old != new and index in indices and index not in self._unversioned:
                shape = list(self._sources[index].shape)
                raise _edited_error(f"a weight, buffer or input of shape {shape}")

    def _backward_otherwise(
        self,
        solution: Solution | None,
        tangents: dict[int, Tensor],
        record: list[Any],
        as_in_forward: Callable[[], Any],
    ) -> Iterator[None]:
        """What forward saved does not serve these outputs, so run it again, with no effects."""
        found: dict[int, Tensor] = {}
        if solution is not None:
            executable, volatile = solution.executable, self._prepared.volatile
            self._check_versions([index for index in self._watched if index not in volatile])
            sources = [
                self._before.get(index, source).clone() if index in volatile else source
                for index, source in enumerate(self._sources)
            ]
            with switches.set_to(self._switches):
                saved, states = executable.forward(sources, self._sizes, iter(record))[1:3]
            given, handed = _affordable(solution, tangents), []  # type: ignore[var-annotated]
            tangents.clear()
            record.clear()
            running = executable.backward(
                sources, self._sizes, saved, states, given, handed, as_in_forward
            )
            for piece, _ in zip(executable.pieces, running, strict=True):
                found.update(zip(piece, handed.pop(), strict=True))
        for piece in self._pieces:
            self._handed.append([found.pop(source, None) for source in piece])
            yield

    def next_piece(self, index: int) -> list[Tensor | None]:
        assert self._running is not None
        with _torch.below_autograd(), _torch.autocast_off():
            next(self._running)
        gradients = list(self._handed.pop())
        if index == len(self._pieces) - 1:
            self._end_backward()
        return gradients + [None] * (len(self._pieces[index]) - len(gradients))

    def _end_backward(self) -> None:
        """`autograd.grad` may stop before the last piece, and a retained loss holds the chain."""
        self._running = None
        if self._spent and not self._awaited:
            self._sources, self._before = [], {}


def _affordable(solution: Solution, tangents: dict[int, Tensor]) -> list[Tensor]:
    """The incoming gradients, each copied to its planned strides if its own would cost too much.
    One that is a single value expanded, as from `sum()`, leaves its own room for a copy."""
    given = []
    for index, tangent in tangents.items():
        stride = tuple(map(solution.sizes, solution.prepared.step.tangents[index].layout.stride))
        is_free = tangent.stride() == stride or not any(tangent.stride())
        keeps = is_free or solution.has_room_for_other_strides
        given.append(tangent if keeps else kernels.conform(tangent, list(stride)))
    return given


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _edited_error(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace"
        f" operation: {what} changed between the planned module's forward and its backward"
    )


class _Outputs(torch.autograd.Function):
    """Its backward only sets the chain going: autograd holds a node's incoming gradients until
    the node returns."""

    @staticmethod
    def forward(ctx: Any, execution: Execution, token: Tensor) -> tuple[Tensor, ...]:
        ctx.execution = execution
        ctx.set_materialize_grads(False)
        return execution.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        ctx.execution.begin_backward(ctx, gradients)
        return None, None


class _Piece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, execution: Execution, index: int, token: Any, *sources: Tensor) -> Tensor:
        ctx.execution, ctx.index = execution, index
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=execution.device)

    @staticmethod
    def backward(ctx: Any, token: None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.execution.next_piece(ctx.index)


_apply_outputs, _apply_piece = _torch.bare_apply(_Outputs), _torch.bare_apply(_Piece)
