"""Put a call that has run on the tape as one operation, which can run it again."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .. import _torch
from ..ir import Call
from ..ir.blocks import BlockOp, Graph, Kind
from ..ir.descriptions import Description
from ..tracing.bundles import bundled
from ..tracing.tensors import witness_of
from ..tracing.writes import Original
from . import saving
from .block_frame import BlockFrame
from .conditions import Conditions
from .ending import Epilogue
from .frame import Frame
from .keys import geometry_of, is_ordinary, storage_ids
from .profiles import Profile
from .reads import Reads
from .recipe import Kept, Operand, Recipe
from .scripts import Script
from .signatures import Signature
from .tape import Tape
from .traits import Traits
from .values import Cell, Operation, Value

_UNDESCRIBED = Description()


@dataclass(eq=False)
class FirstRun:
    """The first run of a block. All but its first seven fields are filled in as it goes.

    Attributes:
        saved: What autograd saved, or None if some of that has been dropped already.
        made: By their places in the result, the tensors whose storages it made.
        read, witnesses, earlier: As in `Reads`.
        was_watched: It was under the tape's dispatch mode.
        graph, spared_bytes: As in `BlockOp`.
    """

    kind: Kind
    function: Callable[..., Any]
    args: tuple[Any, ...]
    args_for_reruns: tuple[Any, ...]
    signature: Signature
    position: Hashable
    conditions: Conditions | None
    script: Script | None = None
    saved: list[Kept | None] | None = None
    bundle_bytes: int = 0
    made: dict[int, Tensor] = field(default_factory=dict)
    read: list[Tensor] = field(default_factory=list)
    witnesses: list[Tensor] = field(default_factory=list)
    earlier: dict[int, Original] = field(default_factory=dict)
    was_watched: bool = False
    may_rerun: bool = True
    graph: Graph | None = None
    spared_bytes: int = 0


def stand(tape: Tape, run: FirstRun, frame: Frame, profile: Profile) -> None:
    """For a block that runs its own Python."""
    run.may_rerun &= run.kind is not Kind.FUNCTION
    operands = operands_of(tape, run) if run.may_rerun else {}
    tensors, saved = list(operands.values()), run.saved
    if saved and tensors:
        _refer_to_operands(saved, tensors)
    if run.may_rerun:
        frame.recipe = recipe = _recipe(tape, run, operands, profile)
        recipe.forms, recipe.whole_bytes = frame.forms, profile.demand.total_bytes
    run.saved, whole = None, bundled(saved or [], max(run.bundle_bytes, 1))
    put_on_tape(tape, run, frame, profile, tensors, whole)
    if run.may_rerun:
        recipe.bundle = weakref.ref(frame.value)
        if profile.may_chain and frame.tickets:
            numbers = range(frame.last_save, frame.nodes.stop)
            recipe.epilogue = Epilogue(run.made, numbers, frame.before)
    if saved is None:
        frame.value.leave()


def put_on_tape(
    tape: Tape,
    run: FirstRun,
    frame: BlockFrame,
    profile: Profile,
    tensors: list[Tensor],
    whole: Tensor,
) -> None:
    """`tensors` are its operands, and `whole` is its bundle."""
    contents, step, record = tape.contents, tape.contents.step, tape.contents.step.record
    values = [contents.cell_of(each).value for each in tensors]
    origins = (each.number - step.base for each in values)
    step.note((run.position, run.signature.lengths, run.graph, run.bundle_bytes, *origins))
    op = BlockOp(run.signature.name, run.kind, run.graph, run.spared_bytes)
    if record is not None:
        call = Call(op, record.refs(tensors, {})[0], scope=tape.scopes.name)
    new = _new_values(tape, run, whole)
    bundle = new[0][1]
    frame.before = [each.grad_fn for each in run.signature.tensors if each.grad_fn is not None]
    if (recipe := frame.recipe) is not None:
        operation = _operation(tape, Traits(op, recipe, _UNDESCRIBED), tensors, values)
        operation.demand, operation.only_in_turn = profile.demand, not profile.may_chain
        for origin, value, _ in new if profile.may_chain else new[:1]:
            value.producer = operation
            operation.made.append((origin, weakref.ref(value)))
            if value is not bundle:
                recipe.results[origin[0]] = weakref.ref(value)
                value.storage = value.find() if value.is_kept else None
    else:
        step.kept_bytes += profile.kept_bytes
    if record is not None:
        for each in filter(is_ordinary, run.read):  # off the tape, nothing has told it of these
            if contents.cell_of(each).value.number < 0:
                record.refs([each], {})
        record.block(call, run.may_rerun, profile.demand, run.position, new, profile.may_chain)
    frame.operands = [saving.claim_as_it_is(tape, each) for each in tensors]
    frame.bundle, frame.profile = saving.claim_bundle(tape, bundle), profile
    tape.frames.add(frame)


def _refer_to_operands(saved: list[Kept | None], operands: list[Tensor]) -> None:
    """What lies in an operand is only its geometry there from now on."""
    places = {key: place for place, key in enumerate(storage_ids(operands))}
    present: dict[int, Any] = {index: each for index, each in enumerate(saved) if each}
    keys = storage_ids([each.tensor for each in present.values()])
    for (index, (tensor, witness, version)), key in zip(present.items(), keys, strict=True):
        if key in places and is_ordinary(tensor):
            witness = witness_of(tensor) if witness is tensor else witness
            saved[index] = Kept(geometry_of(tensor, places[key]), witness, version)


def _new_values(tape: Tape, run: FirstRun, whole: Tensor) -> list[tuple[Any, Value, Tensor | None]]:
    """The bundle, and then the results. Each comes with its place in what a rerun returns."""
    contents, ledger = tape.contents, tape.ledger
    storage = whole.untyped_storage()
    bundle = contents.new_value(ledger.enter(storage), storage.nbytes(), (run.position, 0))
    bundle.is_bundle, bundle.storage = True, storage
    new: list[tuple[Any, Value, Tensor | None]] = [((0,), bundle, None)]
    for place, tensor in run.made.items():
        block = ledger.block_of(storage := tensor.untyped_storage())
        if block.cell is None:
            block.cell = Cell(contents.new_value(block, storage.nbytes(), (run.position, len(new))))
            contents.arm(block.cell, tensor)
            new.append(((place + 1,), block.cell.value, tensor))
    return new


def operands_of(tape: Tape, run: FirstRun) -> dict[int, Tensor]:
    """By id, the arguments that the step has made, and that nothing else of the call holds."""
    found = {}
    for each in run.args:
        is_plain = type(each) is Tensor and is_ordinary(each) and not vars(each)
        if is_plain and id(each) not in run.signature.in_function:
            cell = tape.ledger.blocks[_torch.storage_id(each)].cell
            if cell is not None and cell.value.number >= 0:
                found[id(each)] = each
    return found


def arguments_of(run: FirstRun, operands: dict[int, Tensor]) -> list[Any]:
    places = {key: place for place, key in enumerate(operands)}
    return [
        Operand(places[id(each)], each.requires_grad) if id(each) in places else each
        for each in run.args_for_reruns
    ]


def _recipe(tape: Tape, run: FirstRun, operands: dict[int, Tensor], profile: Profile) -> Recipe:
    assert run.conditions is not None
    run.conditions.settle(profile.uses_fsdp)
    read, args = [e for e in run.read if id(e) not in operands], arguments_of(run, operands)
    reads = Reads(read, run.witnesses, run.earlier)
    return Recipe(tape, run.function, args, run.conditions, reads, run.script, run.was_watched)


def _operation(tape: Tape, traits: Traits, tensors: list[Tensor], values: list[Value]) -> Operation:
    args = [geometry_of(each, place) for place, each in enumerate(tensors)]
    operation = Operation(traits, tape.setting, args, {}, has_grad=True, operands=[*values])
    operation.number, operation.is_block = tape.contents.count, True
    for value, tensor in zip(values, tensors, strict=True):
        if value not in operation.inputs:
            operation.inputs.append(value)
            value.readers.append(weakref.ref(operation))
            if value.producer is None:
                operation.pins.append(tensor.untyped_storage())
    return operation
