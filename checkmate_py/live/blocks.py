"""Let a call stand on the tape as one operator: a *block*. docs/internals.md has the design.

A call is first *surveyed*: it runs on the tape like any code. If it may be a block, what the tape
has noted of it is then replaced by one operation, which runs its Python again. Once its backward
has been measured too, a call that is alike and no longer runs off the tape, at eager's speed.
"""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..ir import Call, draws
from ..ir.blocks import BlockOp
from ..ir.descriptions import Description
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.tensors import witness_of
from . import saving
from .collapse import Start
from .conditions import Conditions
from .demands import Demand
from .frame import Frame, unpack
from .keys import geometry_of, is_ordinary
from .profiles import Profile
from .recipe import Kept, Operand, Recipe, bundled, tensors_of
from .signatures import Signature
from .survey import Survey
from .tape import Tape
from .traits import Traits
from .values import Cell, Operation, Value
from .watching import off_tape

CHECKPOINT, FUNCTION = "checkpoint", "custom function"

_OPAQUE_SHARE = 1 / 8  # of what a call saves: if the tape must keep more, a block serves better
_LEAST_OPERATORS = 32  # in a custom function that is worth taking off the tape
_KEPT_SHARE = 1 / 16  # of the budget, for all that such functions make the step keep


def call(tape: Tape, kind: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`function(*args)`, as a block if it can be one. One of kind `FUNCTION` is never rerun."""
    return with_cleanup(_BlockCall(tape, kind, function, args).run)


class _BlockCall:
    """One call that may be a block, from its start until it stands on the tape."""

    def __init__(
        self, tape: Tape, kind: str, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> None:
        self._tape, self._kind, self._function, self._args = tape, kind, function, args
        with _torch.function_modes_off():
            self._signature = signature = Signature(function, args)
        visits = tape.contents.step.visits
        visits[signature.owner] += 1
        self._position = signature.owner, visits[signature.owner]
        self._key: Hashable = self._position, signature.form, tape.current_setting_key()
        self._frame, self._conditions = Frame(tape), Conditions(signature.cells)

    def run(self, cleanup: Cleanup) -> Any:
        tape, frame = self._tape, self._frame
        with _torch.modes_off(), _torch.function_modes_off():
            tape.contents.check_those_let_go()
            for each in filter(is_ordinary, self._signature.tensors):
                tape.contents.entrust(each, cleanup)
            self._input_bytes = sum(
                each.nbytes for each in self._signature.tensors if is_ordinary(each)
            )
        cleanup.add(lambda: frame.bundle is None and frame.dissolve())
        profile = tape.profiles.nearest(self._key, self._signature.lengths)
        parts = profile and profile.parts()
        if profile is not None and parts is None:
            tape.profiles.forget(self._key)
        elif profile is not None and parts is not None and self._may_leave_the_tape(profile):
            return self._run_off_tape(profile, *parts)
        return self._run_surveyed()

    def _may_leave_the_tape(self, profile: Profile) -> bool:
        """Only a GPU's allocator can say what code that nobody watches has left behind."""
        tape, enforcer = self._tape, self._tape.enforcer
        is_wanted = tape.profiles.for_speed and tape.ledger.on_card and profile.is_steady
        if not is_wanted or tape.contents.step.record is not None or tape.is_on_side_stream():
            return False
        if self._kind == FUNCTION and not self._may_be_kept(profile):
            return False
        enforcer.make_room(0, profile.demand.total_bytes)
        return tape.ledger.held_bytes + profile.demand.total_bytes <= enforcer.ceiling.most_bytes

    def _may_be_kept(self, profile: Profile) -> bool:
        step, most = self._tape.contents.step, self._tape.enforcer.ceiling.most_bytes
        return step.kept_bytes + _kept_bytes(profile) <= _KEPT_SHARE * most < math.inf

    def _run_off_tape(self, profile: Profile, modules: list[Any], weights: list[Any]) -> Any:
        tape, frame, signature = self._tape, self._frame, self._signature
        ledger, first_node = tape.ledger, _torch.next_node_number()
        tape.enforcer.make_room(profile.demand.total_bytes)
        ledger.follow_allocator(tape.enforcer.cards.used)
        self._conditions.add(filter(None.__ne__, modules) if None in modules else modules)
        read = [*map(signature.tensors.__getitem__, profile.reads)]
        read += [each for each in weights if each is not None]
        frame.expected_saves = profile.saves
        with _torch.function_modes_off():
            versions = _torch.versions(read)

        def work(cleanup: Cleanup) -> Any:
            cleanup.add(ledger.read_allocator)
            off_tape(cleanup, frame.pack, unpack, tape)
            return self._function(*self._args)

        result = with_cleanup(work)
        with _torch.modes_off(), _torch.function_modes_off():
            is_clean = _torch.versions(read) == versions and not frame.has_unpacked_early
            older = profile.outside.union(map(_torch.storage_id, filter(is_ordinary, read)))
            nbytes = _bytes_made(tape, frame.saved, older)
            is_alike = len(frame.saved) == profile.saves
            is_alike &= profile.uses_fsdp or nbytes <= profile.bundle_bytes
            frame.is_sure = is_clean and is_alike
            if frame.is_sure:
                nbytes = min(nbytes, profile.bundle_bytes)
                frame.spare_bytes = profile.bundle_bytes - nbytes
                frame.spare_bytes += max(profile.input_bytes - self._input_bytes, 0)
            else:
                tape.profiles.forget(self._key)
            made = {
                place: each
                for place, each in enumerate(tensors_of(result))
                if is_ordinary(each)
                and (key := _torch.storage_id(each)) not in ledger.blocks
                and key not in older
            }
            frame.nodes = range(first_node, _torch.next_node_number())
            saved, frame.saved = frame.saved, []
            self._stand(profile, saved, nbytes, made, (read, []), False, is_clean)
        ledger.read_allocator()
        tape.enforcer.notice(ledger.held_bytes, f"{signature.name} took more than it had before")
        tape.contents.step.has_left_the_tape = True
        return result

    def _run_surveyed(self) -> Any:
        tape, frame, step = self._tape, self._frame, self._tape.contents.step
        start, first_node = Start(tape), _torch.next_node_number()
        survey = Survey(tape.contents.count, self._conditions)

        def work(cleanup: Cleanup) -> Any:
            cleanup.add(setattr, tape, "survey", tape.survey)
            tape.survey = survey
            _torch.push_saved_tensor_hooks(cleanup.add, frame.pack_on_tape, unpack)
            return self._function(*self._args)

        result = with_cleanup(work)
        survey.end()
        if frame.has_unpacked_early or tape.contents.step is not step:
            survey.object_to("it takes a gradient itself")
        if self._kind == FUNCTION and len(survey.demands) < _LEAST_OPERATORS:
            tape.profiles.brief.add(self._function.__self__)  # type: ignore[attr-defined]
            return result
        if not frame.tickets:
            return result
        with _torch.modes_off(), _torch.function_modes_off():
            tape.contents.check_those_let_go()
            tickets = [each() for each in frame.tickets]
            claims = [each and each.held for each in tickets]
            made = start.made_among(tensors_of(result))
            profile = self._profile(survey, start, claims, made)
            if not self._is_worth_it(profile):
                return result
            if survey.objection is not None:
                step.on_tape.setdefault(self._signature.name, survey.objection)
                return result
            frame.empty()
            saved = start.collapse(claims, made)
            known = tape.profiles.nearest(self._key, profile.lengths)
            if known is not None and known.lengths == profile.lengths:
                profile.expected_bytes = known.after_bytes
            tape.profiles.add(self._key, profile)
            step.profiles.append(profile)
            frame.nodes = range(first_node, _torch.next_node_number())
            lasting, passing = self._apart(survey, start)
            self._stand(profile, saved, profile.bundle_bytes, made, (lasting, passing), True, True)
            start.record_the_rest()
        return result

    def _is_worth_it(self, profile: Profile) -> bool:
        tape, profiles = self._tape, self._tape.profiles
        if tape.contents.step.follows:  # the plan is one for its operators
            return False
        if profile.is_opaque and self._kind != FUNCTION:
            return True
        if self._kind == FUNCTION and not (profile.is_steady and self._may_be_kept(profile)):
            return False
        is_on_card = profile.demand.device.type == "cuda" and not tape.is_on_side_stream()
        is_wanted = profiles.for_speed and is_on_card
        return is_wanted and not profiles.is_too_large(self._key, profile.lengths)

    def _apart(self, survey: Survey, start: Start) -> tuple[list[Tensor], list[Tensor]]:
        """What it has read of the tensors that it was given or holds, and witnesses of the rest."""
        given = [each for each in self._signature.tensors if _is_read(each, survey)]
        known = set(map(_torch.storage_id, filter(is_ordinary, given)))
        others = [each for key, each in survey.outside.items() if key not in known]
        lasting = [each for each in others if each.grad_fn is None]
        return given + lasting, [witness_of(each) for each in others if each.grad_fn is not None]

    def _profile(
        self, survey: Survey, start: Start, claims: list[Any], made: dict[int, Tensor]
    ) -> Profile:
        tape, signature, modules = self._tape, self._signature, self._conditions.modules
        size = tape.ledger.size
        device = next((e.device for e in survey.demands if e.device.type == "cuda"), _CPU)
        bundle_bytes = sum(size(each.size, device) for each in start.saved_among(claims))
        storages = {_torch.storage_id(each): each.untyped_storage() for each in made.values()}
        output_bytes = bundle_bytes + sum(size(s.nbytes(), s.device) for s in storages.values())
        peak_bytes = tape.enforcer.rise_since(start.mark)
        if device == _CPU:
            peak_bytes += 2 * draws.CPU_STATE_BYTES
        demand = Demand.of_all(survey.demands, device, output_bytes, peak_bytes)
        buffers = {id(b) for each in modules for b in each.buffers(recurse=False)}
        outside, given = (
            survey.outside.values(),
            set(map(_torch.storage_id, filter(is_ordinary, signature.tensors))),
        )
        hidden = [each for key, each in survey.outside.items() if key not in given]
        return Profile(
            signature.lengths,
            list(map(weakref.ref, modules)),
            [weakref.ref(e) for e in outside if _torch.is_weight(e) or id(e) in buffers],
            [place for place, each in enumerate(signature.tensors) if _is_read(each, survey)],
            frozenset(survey.outside),
            len(claims),
            bundle_bytes,
            self._input_bytes,
            survey.trained_bytes,
            demand,
            survey.uses_fsdp,
            may_chain=not survey.uses_fsdp and not start.is_exposed(made.values()),
            is_steady=survey.is_steady and not any(map(_has_hidden_history, hidden)),
            is_opaque=start.undroppable_bytes() > _OPAQUE_SHARE * bundle_bytes,
        )

    def _stand(
        self,
        profile: Profile,
        saved: list[Kept | None] | None,
        nbytes: int,
        made: dict[int, Tensor],
        read: tuple[list[Tensor], list[Tensor]],
        was_watched: bool,
        may_rerun: bool,
    ) -> None:
        """Put the call on the tape as one operation. `saved` is None if some of it is gone."""
        tape, frame, signature = self._tape, self._frame, self._signature
        contents, step, record = tape.contents, tape.contents.step, tape.contents.step.record
        may_rerun &= self._kind != FUNCTION
        operands = self._operands() if may_rerun else {}
        tensors = list(operands.values())
        values = [contents.cell_of(each).value for each in tensors]
        step.note((self._position, signature.lengths, *(v.number - step.base for v in values)))
        op = BlockOp(signature.name, self._kind)
        call = Call(op, record.refs(tensors, {})[0] if record else (), scope=tape.scopes.name)
        operation = None
        if may_rerun:
            frame.recipe = recipe = self._recipe(operands, read, profile.uses_fsdp)
            recipe.was_watched, recipe.bundle_bytes = was_watched, max(nbytes, 1)
            operation = _operation(tape, Traits(op, recipe, Description()), tensors, values)
            operation.demand, operation.only_in_turn = profile.demand, not profile.may_chain
        else:
            step.kept_bytes += _kept_bytes(profile)
        storage = bundled(saved or [], max(nbytes, 1)).untyped_storage()
        bundle = contents.new_value(
            tape.ledger.enter(storage), storage.nbytes(), (self._position, 0)
        )
        bundle.is_bundle = True
        new: list[tuple[Any, Value, Tensor | None]] = [((0,), bundle, None)]
        for place, tensor in made.items():
            block = tape.ledger.block_of(tensor.untyped_storage())
            if block.cell is None:
                position = self._position, len(new)
                block.cell = Cell(
                    contents.new_value(block, tensor.untyped_storage().nbytes(), position)
                )
                contents.arm(block.cell, tensor)
                new.append(((place + 1,), block.cell.value, tensor))
        if operation is not None:
            operation.number = contents.count
            for origin, value, _ in new if profile.may_chain else new[:1]:
                value.producer = operation
                operation.made.append((origin, weakref.ref(value)))
                if value is not bundle:
                    recipe.results[origin[0]] = weakref.ref(value)
                    value.storage = value.find() if value.is_kept else None
        if record is not None:
            record.block(call, may_rerun, profile.demand, self._position, new, profile.may_chain)
        frame.operands = [saving.pack(tape, each) for each in tensors]
        frame.bundle, frame.profile = saving.claim_bundle(tape, bundle), profile
        if saved is None:
            bundle.leave()
        frame.before = [each.grad_fn for each in signature.tensors if each.grad_fn is not None]
        tape.frames.add(frame)

    def _operands(self) -> dict[int, Tensor]:
        """By id, the arguments that the step has made, and that nothing else of the call holds."""
        blocks, found = self._tape.ledger.blocks, {}
        for each in self._args:
            is_plain = type(each) is Tensor and is_ordinary(each) and not vars(each)
            if is_plain and id(each) not in self._signature.in_function:
                cell = blocks[_torch.storage_id(each)].cell
                if cell is not None and cell.value.number >= 0:
                    found[id(each)] = each
        return found

    def _recipe(
        self, operands: dict[int, Tensor], read: tuple[list[Tensor], list[Tensor]], uses_fsdp: bool
    ) -> Recipe:
        places = {key: place for place, key in enumerate(operands)}
        args = [
            Operand(places[id(each)], each.requires_grad) if id(each) in places else each
            for each in self._args
        ]
        self._conditions.settle(uses_fsdp)
        recipe = Recipe(self._tape, self._function, args, self._conditions)
        recipe.forms = self._frame.forms
        recipe.watch([each for each in read[0] if id(each) not in places], read[1])
        return recipe


_CPU = torch.device("cpu")


def _operation(tape: Tape, traits: Traits, tensors: list[Tensor], values: list[Value]) -> Operation:
    args = [geometry_of(each, place) for place, each in enumerate(tensors)]
    operation = Operation(traits, tape.setting, args, {}, has_grad=True, operands=[*values])
    for value, tensor in zip(values, tensors, strict=True):
        if value not in operation.inputs:
            operation.inputs.append(value)
            value.readers.append(weakref.ref(operation))
            if value.producer is None:
                operation.pins.append(tensor.untyped_storage())
    return operation


def _kept_bytes(profile: Profile) -> int:
    return profile.demand.output_bytes + profile.input_bytes


def _is_read(tensor: Tensor, survey: Survey) -> bool:
    return not is_ordinary(tensor) or _torch.storage_id(tensor) in survey.outside


def _has_hidden_history(tensor: Tensor) -> bool:
    """Whether a gradient would leave the block by a way that its arguments do not show. A weight's
    cast, which autocast keeps for later calls, leads nowhere else."""
    following = () if tensor.grad_fn is None else tensor.grad_fn.next_functions
    return any(node is not None and not hasattr(node, "variable") for node, _ in following)


def _bytes_made(tape: Tape, saved: list[Kept | None], older: frozenset[int]) -> int:
    tensors = (each.tensor for each in saved if each is not None and is_ordinary(each.tensor))
    distinct = {_torch.storage_id(each): each for each in tensors}
    blocks, size = tape.ledger.blocks, tape.ledger.size
    return sum(
        size(each.untyped_storage().nbytes(), each.device)
        for key, each in distinct.items()
        if key not in older and key not in blocks
    )
