"""Run an executable under autograd: one node for the outputs, then a chain of pieces of backward.

With a single node every gradient would arrive at the end, too late for DistributedDataParallel to
overlap its transfers and too many at once for gradient accumulation. Each piece instead hands
over the gradients that are ready. An empty token links it to the next, and the token's gradient
carries the backward that is under way.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..capture.trace import Capture
from ..ir import kernels, leaves, map_leaves, switches
from ..offload.copies import storing_in
from ..planning.solution import Solution
from ..tracing import writes
from ..tracing.refusal import refusal
from . import links
from .claim import Claim
from .edits import edited_error
from .fallback import Fallback
from .pending import Pending, Turn
from .repeating import RandomStates, copied_sources
from .replay import Replay

Pattern = tuple[int, ...]
"""The outputs that get a gradient."""


_PASS, _KEPT = "_checkmate_pass", "_checkmate_kept"  # attributes of a token's gradient
_SECOND_TIME = (
    "Trying to backward through the graph a second time, after its saved values have been freed."
    " Specify retain_graph=True if you need to backward through the graph a second time."
)


@dataclass
class _Pass:
    """One backward through the chain. Each step of `running` adds one piece to `handed`.

    `chain` owns the pieces' nodes. A zero-bubble pipeline drops the output between its two halves,
    and in torch 2.11 the Python objects that it keeps of the nodes do not keep them alive.
    """

    running: Iterator[None] | None
    handed: list[Sequence[Tensor | None]]
    chain: Tensor
    done: int = 0


class _RetainedToken(Tensor):
    """The token of a backward that retains its graph. Torch 2.11's pipeline hands back
    `sum([token])`, which must still carry the token's pass."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    def __radd__(self, other: Any) -> Tensor:
        return self


class Execution:
    """One forward, and the backward passes that follow it.

    It runs by the solution of its `claim`, which `pending` has admitted. `solution_for` gives the
    solution for gradients of other outputs than that expects, and is told if that must fit.
    `replay` serves what a plan's backward cannot, which is refused without one.
    """

    def __init__(
        self,
        claim: Claim,
        pending: Pending,
        sources: list[Tensor],
        solution_for: Callable[[Pattern, bool], Solution],
        replay: Replay | None = None,
    ) -> None:
        solution, self._claim, self._pending = claim.solution, claim, pending
        prepared, executable = solution.prepared, solution.executable
        self._solution, self._solution_for = solution, solution_for
        self._prepared, self._executable = prepared, executable
        self._step, self._sources, self._sizes = prepared.step, sources, solution.sizes.values
        self.device = prepared.table.device
        self._pieces: list[tuple[int, ...]] = list(executable.pieces)
        self._replay = replay
        self._strides: list[Any] | None = None
        self._states: list[Any] = []
        self._spent = self._has_given_up = self._has_hooks = False
        self.after_backward: Callable[[], None] | None = None

    @property
    def holds_saved(self) -> bool:
        return not (self._spent or self._has_given_up or self._fallback.reason)

    def give_up_saved(self) -> None:
        """Free what forward saved, on the host too. Any later backward runs forward again."""
        if self.holds_saved:
            self._has_given_up, self._states = True, []
            self._fallback.drop_saved()

    def competes_with(self, other: "Execution") -> bool:
        """Whether it awaits its backward on the device of `other`, under another budget."""
        return (
            not self._spent and self.device == other.device and self._pending is not other._pending
        )

    def start(self, capture: Capture, switched: switches.Switches) -> Sequence[Tensor]:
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
        # In autograd's sight, since writing an edited input back gives it another history.
        self._before = {index: source(index).clone() for index in copied_sources(self._solution)}
        lineage = capture.outcome.lineage
        self._fallback = Fallback(
            self._solution, lineage, self._sources, self._before, self._replay
        )
        self._random = RandomStates(self._prepared)
        if self._replay is not None:
            self._replay.before_forward(capture, self._prepared, self._sources, self._random)
        outputs = _apply_outputs(self, token)
        self._random.after_forward()
        self._claim.after_forward(self, outputs)
        if lineage.parents:
            return links.linked(self._fallback, lineage, outputs, self._sources)
        return outputs

    def forward(self, ctx: Any) -> tuple[Tensor, ...]:
        step, sources, executable = self._step, self._sources, self._executable
        if writes.has_listeners():
            writes.before_write(map(sources.__getitem__, self._unversioned))
        with _torch.below_autograd(), _torch.autocast_off(), storing_in(self._solution.pool):
            outputs, saved, self._states, self._record = executable.forward(
                sources, self._sizes, None
            )
        self._record_versions = _torch.versions(self._recorded_tensors()) if step.held else []
        self._fallback.after_forward(ctx, outputs, self._unversioned)
        if _torch.has_saved_tensor_hooks():
            self._strides = [None if each is None else each.stride() for each in saved]
        # Autograd forbids editing a view that a Function returns. Links make the views anew.
        outputs = list(map(Tensor.detach, outputs))
        ctx.owner, ctx.output_count = self._fallback, step.differentiable
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*outputs[step.differentiable :])
        return tuple(outputs)

    def begin_backward(self, ctx: Any, gradients: Sequence[Tensor | None]) -> Tensor:
        """Set a backward going, and return the token's gradient for the first piece."""
        tangents = {index: each for index, each in enumerate(gradients) if each is not None}
        if self._backward_state.dicts and (change := self._backward_state.change()):
            raise refusal(
                f"a custom backward reads {change}, which has changed since forward began",
                "Change it before forward, or make it a buffer.",
            )
        another_head = self._spent and tangents.keys() <= frozenset().union(*self._awaited)
        if self._spent and not (another_head and self._sources):
            raise RuntimeError(_SECOND_TIME)
        retains = _torch.keeps_graph()
        self._pending.before_backward(self._claim, retains)
        runs_forward = (
            another_head or self._has_given_up or tangents.keys() != self._step.tangents.keys()
        )
        sources = self._fallback.sources_for_plan(runs_forward)
        if self._fallback.reason is not None:
            self._states, self._record = [], []
        saved, states = list(ctx.saved_tensors) if self.holds_saved else [], self._states
        turn = None
        if sources is not None and tangents:
            turn = self._turn(tuple(tangents), runs_forward, retains)
        _torch.release_saved_tensors(ctx)
        _torch.at_end_of_backward(self._end_backward)
        if self.after_backward:
            _torch.at_end_of_backward(self.after_backward)
        if not retains:
            self._spent = True
            self._awaited = [head for head in self._awaited if head.isdisjoint(tangents)]
        recorded, is_last = self._recorded_tensors(), self._spent and not self._awaited
        as_in_forward: Any = contextlib.nullcontext
        if switches.read() != self._switches:
            as_in_forward = partial(switches.set_to, self._switches)
        handed: list[Sequence[Tensor | None]] = []
        self._has_hooks = False
        if sources is None:
            running = self._hand_over(self._fallback.gradients(tangents), handed)
        elif turn is None:
            running = self._hand_over({}, handed)
        elif runs_forward:
            if recorded and _torch.versions(recorded) != self._record_versions:
                raise edited_error("an output")
            record = self._record if is_last else map_leaves(_copied, self._record)
            running = self._backward_again(turn, tangents, record, handed, as_in_forward)
        else:
            self._has_hooks = _torch.any_gradient_hooks(self._sources)
            running = self._executable.backward(
                sources,
                self._sizes,
                self._fit_for_backward(saved, [] if is_last else recorded),
                states,
                _affordable(turn, tangents),
                handed,
                as_in_forward,
            )
        if self._spent:  # a retained loss must not hold on to host memory
            self._states = []
        if is_last:
            self._record = []
        return self._token(_Pass(running, handed, ctx.chain))

    def _turn(self, pattern: Pattern, runs_forward: bool, retains: bool) -> Turn:
        """Find the room for a backward. Autograd lets go of what was saved if it must."""
        claim, pending = self._claim, self._pending
        if not runs_forward:
            turn = pending.turn(claim, retains)
        elif set(pattern) == self._step.tangents.keys():
            turn = pending.turn_again(claim, claim.plan)
        else:
            turn = pending.turn_again(claim, self._solution_for(pattern, pending.must_fit(claim)))
        if turn.frees_saved or (runs_forward and self._solution.result.host_peak):
            self.give_up_saved()
        return turn

    def _token(self, carried: _Pass) -> Tensor:
        token = torch.empty(0, dtype=torch.float32, device=self.device)
        if _torch.keeps_graph():
            token = token.as_subclass(_RetainedToken)
        setattr(token, _PASS, carried)
        return token

    def _recorded_tensors(self) -> list[Tensor]:
        return list(filter(torch.is_tensor, leaves(self._record))) if self._step.held else []

    def _fit_for_backward(self, saved: list[Any], needed_later: list[Tensor]) -> list[Any]:
        """`saved`, with copies of whatever backward edits and someone else may still read."""
        if self._strides is not None:  # hooks may give back other strides, or their own tensors
            pairs = zip(saved, self._strides, strict=True)
            saved = [each if each is None else kernels.conform(each, old) for each, old in pairs]
        is_shared = self._strides is not None or self.holds_saved
        storages = set(map(_torch.storage_id, needed_later))
        if is_shared or storages:
            for index in self._executable.overwritten:
                if is_shared or _torch.storage_id(saved[index]) in storages:
                    saved[index] = saved[index].clone()
        return saved

    def _backward_again(
        self,
        turn: Turn,
        tangents: dict[int, Tensor],
        record: list[Any],
        handed: list[Sequence[Tensor | None]],
        as_in_forward: Callable[[], Any],
    ) -> Iterator[None]:
        """What forward saved is gone or does not serve these outputs, so run it again first."""
        executable = turn.solution.executable
        sources, saved, states = self._forward_again(turn.solution, record)
        given = _affordable(turn, tangents)
        tangents.clear()
        running = executable.backward(
            sources, self._sizes, saved, states, given, handed, as_in_forward
        )
        has_hooks = _torch.any_gradient_hooks(self._sources)
        ends = {source: end for end, piece in enumerate(executable.pieces, 1) for source in piece}
        found: dict[int, Tensor | None] = {}
        done = 0
        for number, piece in enumerate(self._pieces, start=1):  # its own pieces may be others
            end = max((ends.get(source, 0) for source in piece), default=0)
            while done < (len(executable.pieces) if number == len(self._pieces) else end):
                if has_hooks and number > 1:
                    self._fallback.check_unedited(done, executable.reads)
                next(running)
                found.update(zip(executable.pieces[done], handed.pop(), strict=True))
                done += 1
            handed.append([found.pop(source, None) for source in piece])
            yield

    def _forward_again(
        self, solution: Solution, record: list[Any]
    ) -> tuple[list[Tensor], list[Any], list[Any]]:
        """Run forward with no effects. Returns the sources for backward, and what was saved."""
        volatile, is_recorded = self._prepared.volatile, self._step.differentiable > 1
        sources = [
            self._before.get(index, source).clone() if index in volatile else source
            for index, source in enumerate(self._sources)
        ]
        rewound = contextlib.nullcontext() if is_recorded else self._random.rewound()
        with switches.set_to(self._switches), storing_in(solution.pool), rewound:
            saved, states = solution.executable.forward(sources, self._sizes, iter(record))[1:3]
            if not (is_recorded or self._random.has_drawn_the_same()):
                raise refusal(
                    "forward must run again to keep to the budget, but another thread has drawn"
                    " from its random generator meanwhile",
                    "Give that thread a generator of its own, or raise the budget.",
                )
        record.clear()
        for index in self._unversioned:  # eager's backward reads these as they are by now
            sources[index] = self._sources[index]
        return sources, saved, states

    def _hand_over(
        self, found: dict[int, Tensor], handed: list[Sequence[Tensor | None]]
    ) -> Iterator[None]:
        for piece in self._pieces:
            handed.append([found.pop(source, None) for source in piece])
            yield

    def next_piece(self, index: int, token: Tensor | None) -> list[Tensor | None]:
        """The gradient of the next piece's token, and then those of this piece's sources.

        A zero-bubble pipeline runs a piece once for the input's gradient, keeps the gradient that
        came to it, and runs it again from that for the weights'. So while the graph is retained,
        `token` keeps the answer, which lives only as long as someone holds the token.
        """
        carried: _Pass | None = getattr(token, _PASS, None)
        kept = vars(token).pop(_KEPT, None) if carried else None
        if carried and kept and not self._spent:
            if carried.running and carried.done == index + 1:  # the later pieces have yet to run
                self._fallback.check_unedited(0)
            return kept
        if carried is None or carried.running is None or carried.done != index:
            raise refusal("a part of a plan's backward is run out of its turn", 'Use mode="live".')
        if self._has_hooks and index:
            self._fallback.check_unedited(index)
        with _torch.below_autograd(), _torch.autocast_off():
            next(carried.running)
        carried.done += 1
        is_retained, following = _torch.keeps_graph(), None
        if carried.done < len(self._pieces):
            following = self._token(carried) if is_retained else token
        else:
            carried.running = None
            self._end_backward()
        answer = [following, *carried.handed.pop()]
        answer += [None] * (1 + len(self._pieces[index]) - len(answer))
        if is_retained:
            setattr(token, _KEPT, answer)
        return answer

    def _end_backward(self) -> None:
        """`autograd.grad` may stop before the last piece, and a retained loss holds the chain."""
        if self._spent and not self._awaited:
            self._fallback.close()
            self._sources, self._before, self._replay = [], {}, None


def _affordable(turn: Turn, tangents: dict[int, Tensor]) -> list[Tensor]:
    """The incoming gradients, each copied to its planned strides if its own would cost too much.
    One that is a single value expanded, as from `sum()`, leaves its own room for a copy."""
    given, solution = [], turn.solution
    for index, tangent in tangents.items():
        stride = tuple(map(solution.sizes, solution.prepared.step.tangents[index].layout.stride))
        is_free = tangent.stride() == stride or not any(tangent.stride())
        keeps = is_free or solution.bytes_for_other_strides <= turn.room_bytes
        given.append(tangent if keeps else kernels.conform(tangent, list(stride)))
    return given


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


class _Outputs(torch.autograd.Function):
    """The autograd node from which a plan's outputs come. Its backward only sets the chain going:
    autograd holds a node's incoming gradients until the node returns."""

    @staticmethod
    def forward(ctx: Any, execution: Execution, token: Tensor) -> tuple[Tensor, ...]:
        ctx.execution, ctx.chain = execution, token
        ctx.set_materialize_grads(False)
        return execution.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor]:
        return None, ctx.execution.begin_backward(ctx, gradients)


class _Piece(torch.autograd.Function):
    """The autograd node for one piece of backward, which hands over that piece's gradients."""

    @staticmethod
    def forward(ctx: Any, execution: Execution, index: int, token: Any, *sources: Tensor) -> Tensor:
        ctx.execution, ctx.index = execution, index
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=execution.device)

    @staticmethod
    def backward(ctx: Any, token: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.execution.next_piece(ctx.index, token)


_apply_outputs, _apply_piece = _torch.bare_apply(_Outputs), _torch.bare_apply(_Piece)
