"""Decide whether a plan's backward can serve, and hand over to eager's autograd if it cannot."""

import weakref
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..capture.lineage import Lineage
from ..costs.memory import block_bytes
from ..lowering.reads import Reads
from ..planning.solution import Solution
from ..tracing.refusal import refusal
from . import links
from .edits import Edits, described, edited_error
from .replay import Replay
from .replayed import Replayed

_DOUBLE_BACKWARD = "backward was called with create_graph=True"
_INNER_GRADIENT = "the gradient of an output from which another is computed was asked for"
_EDITED = "a weight or an input was changed between forward and backward"
_GO_LIVE = 'Use mode="live", or call the original module for that term.'


class Fallback:
    """Hands the backward of one graph call to eager's autograd, where the plan's cannot serve.

    Without a `replay`, what only eager can serve is refused.

    Attributes:
        reason: Why the plan's backward has been given up for this call, if it has.
        hooked, asked: As in `links.Owner`.
    """

    def __init__(
        self,
        solution: Solution,
        lineage: Lineage,
        sources: list[Tensor],
        before: dict[int, Tensor],
        replay: Replay | None,
    ) -> None:
        executable = solution.executable
        assert executable.reads is not None
        self._solution, self._reads, self._rereads = solution, executable.reads, executable.rereads
        self._lineage, self._sources, self._before, self._replay = lineage, sources, before, replay
        self.reason: str | None = None
        self.hooked: set[int] = set()
        self.asked: set[int] = set()
        self._edits: Edits | None = None
        self._touched: set[int] = set()  # when backward began
        self._through_links: tuple[int, Replayed | None] = -1, None  # by the backward's number

    def after_forward(self, ctx: Any, outputs: list[Tensor], unversioned: Set[int]) -> None:
        """`ctx` is the node that holds what forward saved."""
        self._edits = Edits(self._sources, outputs, self._reads, unversioned)
        self._node, self._is_packed = weakref.ref(ctx), _torch.has_saved_tensor_hooks()

    def close(self) -> None:
        """No backward can come any more."""
        if self._edits is not None:
            self._edits.close()
            links.release(self)
        self._sources, self._before, self._replay, self._edits = [], {}, None, None

    def sources_for_plan(self, runs_forward: bool) -> list[Tensor] | None:
        """The sources with the values that the plan needs, or None if `gradients` must serve."""
        if torch.is_grad_enabled() and self._replay is None:
            raise refusal(
                "double backward (create_graph=True) cannot pass through a plan", _GO_LIVE
            )
        if self.reason or torch.is_grad_enabled():
            return None
        assert self._edits is not None
        reads, sources = self._reads, self._sources
        edits = self._edits.of_sources(self._unwritten() if runs_forward else self._rereads)
        needs_both = bool(outputs := self._edits.of_outputs())  # the old values, and the new
        if any(each.old is None for each in outputs.values()):
            raise edited_error("an output")
        for index, edit in edits.items():
            if not (runs_forward or edit.is_assigned or index in reads.again):
                continue  # only the operators of eager's own backward read it
            if edit.old is None:
                raise edited_error(described(sources[index]))
            needs_both |= runs_forward or index in reads.eagers
            sources = [*sources[:index], edit.old, *sources[index + 1 :]]
        if needs_both:
            self._give_up(_EDITED)
            return None
        self._touched = self._edits.touched(self._unwritten() if runs_forward else reads.again)
        return sources

    def check_unedited(self, piece: int, reads: Reads | None = None) -> None:
        """A gradient's hook may have edited a source that the rest of backward reads. Give `reads`
        if that is not the backward of the plan that forward ran by."""
        reads = reads or self._reads
        if self._edits is not None and not self.reason and piece < len(reads.by_piece):
            edited = self._edits.touched(reads.by_piece[piece]) - self._touched
            for index in edited & reads.again:
                raise edited_error(described(self._sources[index]))

    def parents_gradients(self, index: int, gradient: Tensor) -> Sequence[Tensor | None] | None:
        """What output `index` hands to each of its parents, or None while the links are idle."""
        if self._through_links[0] != _torch.backward_number():
            inner = {each for parents in self._lineage.parents.values() for each in parents}
            replayed = None
            if self._edits is not None and not inner.isdisjoint(self.hooked | self.asked):
                self._give_up(_INNER_GRADIENT)
                replayed = self._replayed(is_split=True, is_hooked=bool(inner & self.hooked))
                _torch.at_end_of_backward(self._leave_links)
            self._through_links = _torch.backward_number(), replayed
        replayed = self._through_links[1]
        return None if replayed is None else replayed.parents_gradients(index, gradient)

    def gradients(self, tangents: dict[int, Tensor]) -> dict[int, Tensor]:
        """By source, from eager's autograd."""
        number, replayed = self._through_links
        self._leave_links()
        if replayed is not None and number == _torch.backward_number():
            return replayed.gradients(tangents, is_cut=True)
        return self._replayed(is_split=torch.is_grad_enabled()).gradients(tangents, is_cut=False)

    def drop_saved(self) -> None:
        """Free what forward saved, even if the graph is retained."""
        if not self._is_packed and (ctx := self._node()) is not None:
            _torch.drop_saved_tensors(ctx)

    def _leave_links(self) -> None:
        self._through_links = -1, None

    def _give_up(self, reason: str) -> None:
        """What forward kept for the plan's backward makes room for the second forward."""
        if self._replay is None:
            raise refusal(f"{reason}, which a plan's backward cannot serve", _GO_LIVE)
        if self.reason is None and (ctx := self._node()) is not None:
            self.drop_saved()
            _torch.release_saved_tensors(ctx)
        self.reason = self.reason or reason

    def _replayed(self, is_split: bool, is_hooked: bool = False) -> Replayed:
        """Forward's own Python, run again. If backward `is_split`, parts of it run separately."""
        assert self._replay is not None and self._edits is not None
        reason, held = self.reason, self._bytes_at_turn()
        if reason is None:
            reason, held = _DOUBLE_BACKWARD, self._solution.peak_bytes
        if hides_hooks := is_hooked and torch.is_grad_enabled():
            reason += f", and {_DOUBLE_BACKWARD}"
        edits = self._edits.of_sources(self._unwritten()), self._edits.of_outputs()
        return self._replay.run(reason, held, self._before, *edits, is_split, hides_hooks)

    def _bytes_at_turn(self) -> int:
        """What the outputs take, and the gradients that autograd holds for them."""
        prepared, sizes = self._solution.prepared, self._solution.sizes
        outputs = prepared.step.outputs
        held = [each.nbytes for each in {ref.buffer for ref in outputs} if each.source is None]
        held += [ref.layout.nbytes for ref in outputs[: prepared.step.differentiable]]
        return sum(block_bytes(sizes(each), prepared.table.device) for each in held)

    def _unwritten(self) -> Set[int]:
        return set(range(len(self._sources))) - self._solution.prepared.volatile
