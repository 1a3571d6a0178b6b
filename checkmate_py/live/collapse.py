"""Sum up a call that has run on the tape, and take back what the tape has noted of it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..ir import draws
from ..tracing.tensors import witness_of
from .conditions import Conditions
from .demands import Demand
from .keys import is_ordinary
from .ledger import Block
from .profiles import Profile
from .recipe import Kept
from .saving import Saved
from .settings import ModuleSettings
from .signatures import Signature
from .survey import Survey
from .tape import Tape
from .values import Value

_CPU, _CAST = torch.device("cpu"), _torch.aten._to_copy.default
_OPAQUE_SHARE = 1 / 8  # of what a call saves: if the tape must keep more, a block serves better


class Surveyed:
    """Make it as a call begins. The values that the tape makes until `end` are the call's own.

    Attributes:
        nodes: The numbers of its autograd nodes.
        made: By their places in its result, the tensors whose storages it has made.
    """

    def __init__(
        self, tape: Tape, survey: Survey, signature: Signature, conditions: Conditions
    ) -> None:
        self.survey, self._signature, self._conditions = survey, signature, conditions
        self._tape, self._step, usage = tape, tape.contents.step, tape.enforcer.usage
        self._first, self._place = tape.contents.count, self._step.place()
        self._usage = usage.saved_bytes, usage.largest_bytes
        self._calls = self._step.record.place() if self._step.record else 0
        self._lasting: dict[int, Block] = {}
        self._read: list[Any] = []
        self._mark = tape.enforcer.mark()
        self.nodes, self.made = range(_torch.next_node_number(), 0), dict[int, Tensor]()

    def end(self, results: list[Tensor]) -> None:
        self.survey.end()
        self.nodes = range(self.nodes.start, _torch.next_node_number())
        with _torch.function_modes_off():
            self.made = {n: t for n, t in enumerate(results) if is_ordinary(t) and self._is_own(t)}

    def _own(self) -> list[Value]:
        values = (each() for each in self._step.values[self._first - self._step.base :])
        return [each for each in values if each is not None and each.number >= 0]

    def _is_own(self, tensor: Tensor) -> bool:
        block = self._tape.ledger.blocks.get(_torch.storage_id(tensor))
        return bool(block and block.cell and block.cell.value.number >= self._first)

    def _is_read(self, tensor: Tensor) -> bool:
        return not is_ordinary(tensor) or _torch.storage_id(tensor) in self.survey.outside

    def profile(self) -> Profile:
        tape, survey, signature = self._tape, self.survey, self._signature
        size, own, modules = tape.ledger.size, self._own(), self._conditions.modules
        device = next((e.device for e in survey.demands if e.device.type == "cuda"), _CPU)
        bundle_bytes = sum(size(each.size, device) for each in own if each.saves)
        storages = {_torch.storage_id(each): each.untyped_storage() for each in self.made.values()}
        output_bytes = bundle_bytes + sum(size(s.nbytes(), s.device) for s in storages.values())
        peak_bytes = tape.enforcer.rise_since(self._mark)
        if device == _CPU:
            peak_bytes += 2 * draws.CPU_STATE_BYTES
        buffers = {id(b) for each in modules for b in each.buffers(recurse=False)}
        given = set(map(_torch.storage_id, filter(is_ordinary, signature.tensors)))
        hidden = [each for key, each in survey.outside.items() if key not in given]
        leaves = (each.find() for each in own if each.producer is None)
        kept_bytes = sum(each.nbytes() for each in leaves if each and not _torch.is_viewed(each))
        is_exposed = any(tape.contents.cell_of(each).is_exposed for each in self.made.values())
        weights = (e for e in survey.outside.values() if _torch.is_weight(e) or id(e) in buffers)
        return Profile(
            ModuleSettings(modules),
            list(map(weakref.ref, weights)),
            [place for place, each in enumerate(signature.tensors) if self._is_read(each)],
            [weakref.ref(each.untyped_storage()) for each in hidden if not _torch.is_weight(each)],
            bundle_bytes,
            signature.nbytes,
            survey.trained_bytes,
            Demand.of_all(survey.demands, device, output_bytes, peak_bytes),
            survey.uses_fsdp,
            survey.reads_statistics,
            may_chain=not (survey.uses_fsdp or is_exposed),
            is_steady=survey.is_steady and not any(map(_has_hidden_history, hidden)),
            is_opaque=kept_bytes > _OPAQUE_SHARE * bundle_bytes,
        )

    def escaped_bytes(self) -> int:
        """What other code holds of its making, beside its results and autocast's casts."""
        returned = set(map(_torch.storage_id, self.made.values()))
        values = (e for e in self._own() if not (e.producer and e.producer.traits.op is _CAST))
        storages = (storage for each in values if (storage := each.find()) is not None)
        held = (e for e in storages if _torch.is_viewed(e) and _torch.key_of(e) not in returned)
        return sum(each.nbytes() for each in held)

    def has_repeatable_ending(self) -> bool:
        return self.survey.ending.can_be_repeated(self._signature, self._conditions.modules)

    def reads(self) -> tuple[list[Tensor], list[Tensor]]:
        """What it has read of the tensors that it was given or holds, and witnesses of the rest."""
        given = list(filter(self._is_read, self._signature.tensors))
        known = set(map(_torch.storage_id, filter(is_ordinary, given)))
        others = [each for key, each in self.survey.outside.items() if key not in known]
        lasting = [each for each in others if each.grad_fn is None]
        return given + lasting, [witness_of(each) for each in others if each.grad_fn is not None]

    def collapse(self, claims: list[Saved | None]) -> list[Kept | None] | None:
        """Empty `claims`, and give what they stood for. None if some of that has been dropped."""
        tape, step, usage = self._tape, self._step, self._tape.enforcer.usage
        own, returned = self._own(), set(map(_torch.storage_id, self.made.values()))
        viewed = (each.block for each in own if (s := each.find()) and _torch.is_viewed(s))
        self._lasting = {each.key: each for each in viewed if each and each.key not in returned}
        is_whole = all(c.cell.value.find() is not None for c in claims if c and c.cell)
        saved = [_kept(each) if each else None for each in claims] if is_whole else None
        claims.clear()
        for value in own:
            tape.contents.disown(value)
        step.go_back(self._place)
        usage.saved_bytes, usage.largest_bytes = self._usage
        if step.record is not None:
            self._read, loose = step.record.go_back(self._calls, self._first)
            self._lasting |= {each.key: each for each in loose}
        return saved

    def record_the_rest(self) -> None:
        """After the block's own operation: what else it has freed, and what it has left behind."""
        if (record := self._step.record) is not None:
            record.hold(self._read)
            for block in self._lasting.values():
                record.appear(block)


def _kept(saved: Saved) -> Kept:
    if saved.cell is None:
        return Kept(saved.tensor, saved.tensor, saved.version)
    storage = saved.cell.value.find()
    assert storage is not None
    return Kept(saved.geometry.on(storage), saved.tensor, saved.version)


def _has_hidden_history(tensor: Tensor) -> bool:
    """Whether a gradient would leave the block by a way that its arguments do not show. A weight's
    cast, which autocast keeps for later calls, leads nowhere else."""
    following = () if tensor.grad_fn is None else tensor.grad_fn.next_functions
    return any(node is not None and not hasattr(node, "variable") for node, _ in following)
