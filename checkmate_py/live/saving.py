"""What autograd is given in place of each tensor that it saves, and how it gets the tensor back."""

import weakref

import torch
from torch import Tensor

from .. import _inductor, _torch
from ..errors import BudgetWarning
from ..notices import Notice
from ..offload.copies import bytes_of
from ..tracing.tensors import witness_of
from . import devices, remaking
from .keys import Geometry, geometry_of, is_ordinary, plain
from .sparse import is_sparse, parts_of
from .tape import Tape, Token
from .values import Cell, Value

_UNEDITED = torch.empty(0, device="cpu")
_UNWATCHED = Notice(
    BudgetWarning,
    "unwatched backward",
    "checkmate_py: this backward was not started by torch.autograd on the thread that ran forward,"
    " so its memory is not watched, and it may be over the budget",
)


class Saved:
    """What autograd holds in place of a tensor. `tensor` is the saved one if there is no `cell`,
    and otherwise a witness of its version."""

    __slots__ = (
        "__weakref__", "cell", "forward", "geometry", "is_fixed", "origin", "scope", "tape",
        "tensor", "version",
    )  # fmt: skip
    cell: Cell | None
    forward: Token
    geometry: Geometry
    is_fixed: bool
    origin: tuple[int, int]  # the tensor's identity, and the number of the next node
    scope: str
    tape: Tape
    tensor: Tensor
    version: int

    def __del__(self) -> None:
        tape = self.tape
        if self.cell is not None:
            self._release(self.cell.value)
        tape.saves -= 1
        if not tape.saves:
            tape.on_empty(tape)

    def _release(self, value: Value) -> None:
        value.saves, value.fixed = value.saves - 1, value.fixed - self.is_fixed
        # Once backward has begun it may serve a rerun, and goes with the last that needs it.
        is_listed = value.block is not None and value.block.cell is not None
        if not value.saves and is_listed and not (value.is_kept and value.producer is not None):
            value.storage = None

    def take_result(self, copy_number: int, result: Tensor) -> None:
        """Autograd copies the input of an in-place ReLU6, though its result would serve as well."""
        value = self.tape.contents.cell_of(result).value
        if self.cell is None or self.cell.value.number != copy_number or not value.is_armed:
            return
        if (result.shape, result.stride()) == self.geometry[1:3]:
            self._release(self.cell.value)
            self.cell.value.storage, self.cell, self.is_fixed = None, Cell(value), True
            self.geometry = self.geometry._replace(offset=result.storage_offset())
            _hold(self.tape, value)
            value.saves, value.fixed = value.saves + 1, value.fixed + 1
            value.witness, value.version = witness_of(result), _torch.version(result)


def claim(tape: Tape) -> Saved:
    """For as long as this lives, the forward that is running awaits its backward."""
    saved = Saved()
    saved.tape, saved.cell = tape, None
    tape.saves += 1
    saved.forward = tape.forward_token
    if tape.contents.step.opening is None:
        tape.contents.step.opening = weakref.ref(saved.forward)
    return saved


def claim_bundle(tape: Tape, bundle: Value) -> Saved:
    step = tape.contents.step
    bundle.storage = bundle.find() if step.holds(bundle) else None
    tape.enforcer.evictor.bundles.add(bundle)
    tape.saves_only_meta = False
    tape.enforcer.usage.saved_bytes += bundle.size
    saved = claim(tape)
    saved.cell, saved.is_fixed, saved.scope, bundle.saves = Cell(bundle), False, tape.scopes.name, 1
    return saved


def claim_as_it_is(tape: Tape, tensor: Tensor) -> Saved:
    """For a block's operand. Unlike what autograd saves, it does not follow later edits."""
    saved = pack(tape, tensor)
    assert saved.cell is not None
    value = saved.cell.value
    value.witness, value.version, value.fixed = saved.tensor, saved.version, value.fixed + 1
    saved.cell, saved.is_fixed, saved.tensor, saved.version = Cell(value), True, _UNEDITED, 0
    return saved


def pack(tape: Tape, tensor: Tensor) -> Saved:
    cell = None
    with _torch.function_modes_off():
        version = _torch.version(tensor)
        view = plain(tensor)
        tape.saves_only_meta &= view is None and tensor.is_meta and not devices.is_fake(tensor)
        if view is None:
            devices.check(tensor)
            if is_sparse(tensor):
                tape.saved_parts |= parts_of(tensor)
            held = tensor if tensor.grad_fn is None else tensor.detach()
        else:
            with _torch.modes_off():
                is_counted = tape.enforcer.in_backward and not tape.is_rerunning
                cell = None if is_counted else tape.contents.cell_of(view)
                if cell is None or cell.value.number < 0:
                    cell = None
                    held = tensor if _is_older(tape, tensor) else tensor.detach()
                else:
                    held, geometry = witness_of(view), geometry_of(tensor, 0, view is not tensor)
                    _hold(tape, cell.value)
                    tape.contents.watch_until_let_go(cell.value)
    saved = claim(tape)
    saved.cell, saved.tensor, saved.version = cell, held, version
    if cell is not None:
        cell.value.saves += 1
        saved.is_fixed, tape.last_saved = False, weakref.ref(saved)
        saved.origin = _torch.identity(tensor), _torch.next_node_number()
        saved.geometry, saved.scope = geometry, tape.scopes.name
    return saved


def _is_older(tape: Tape, tensor: Tensor) -> bool:
    """Whether to save the tensor itself, so as to follow `tensor.data = ...` as autograd does. One
    that the saving node has just written would hold that node, and so itself."""
    maker = tensor.grad_fn
    return maker is None or not tape.spans or _torch.node_number(maker) not in tape.spans[-1]


def _hold(tape: Tape, value: Value) -> None:
    step, usage = tape.contents.step, tape.enforcer.usage
    step.note(max(value.number - step.base, -1))
    if tape.is_on_side_stream():  # a rerun there would have to wait for the main stream
        tape.contents.keep(value)
    if step.holds(value):
        value.storage = value.find()
    if not value.saves and value.block is not None:
        usage.saved_bytes += value.block.nbytes
        usage.largest_bytes = max(usage.largest_bytes, value.block.nbytes)


def note_new_data(tape: Tape, tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`. A node that saved `tensor` as an input would then see the new data."""
    with _torch.function_modes_off(), _torch.modes_off():
        if not (isinstance(data, Tensor) and is_ordinary(tensor)):
            return
        key, maker = _torch.identity(tensor), tensor.grad_fn
        if (earlier := tape.new_data.get(key)) is not None and earlier[0]() is tensor:
            earlier[3:] = [data.detach()]
        elif (cell := tape.contents.cell_of(tensor)).value.saves:
            first = -1 if maker is None else _torch.node_number(maker) + 2
            readers = range(first, _torch.next_node_number() + 1)
            tape.new_data[key] = [weakref.ref(tensor), cell, readers, data.detach()]


def unpack(saved: Saved, is_for_node: bool = True) -> Tensor:
    tape, cell = saved.tape, saved.cell
    with _torch.function_modes_off():
        if (version := _torch.version(saved.tensor)) != saved.version:
            shape = list(saved.tensor.shape if cell is None else saved.geometry.shape)
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                f" inplace operation: a tensor of shape {shape} is at version {version}; expected"
                f" version {saved.version} instead"
            )
        if cell is None:
            return saved.tensor
        if tape.new_data and (found := tape.new_data.get(saved.origin[0])):
            _, old, readers, data = found
            if old is cell and saved.origin[1] in readers:
                return data
        with tape.lock:
            storage = _fetch(tape, cell, saved.scope, is_for_node)
            with _torch.modes_off():
                return saved.geometry.on(storage)


def read(tape: Tape, claims: list[Saved]) -> None:
    """A block's backward begins, which needs all of these."""
    values = [each.cell.value for each in claims if each.cell is not None]
    record = tape.contents.step.record
    if _is_staged(tape, values[0], claims[0].scope) and record is not None:
        for value in values:
            record.read(value)


def _is_staged(tape: Tape, value: Value, scope: str) -> bool:
    """Whether the step's own backward asks for it. If that begins a stage, the plan acts now."""
    step, enforcer, node = tape.contents.step, tape.enforcer, _torch.running_node()
    enforcer.now = value.number
    enforcer.offloading.finish_stores()
    is_staged = enforcer.in_backward and step.base <= value.number < step.forward_end
    if is_staged and node is not None and step.enters(_torch.node_number(node)):
        if step.record is not None:
            step.record.stage(node.name(), scope)
        step.begin_stage(value, enforcer)
    elif node is not None and not tape.watchers:
        enforcer.warner.warn(_UNWATCHED)
    return is_staged


def storage_of(tape: Tape, value: Value) -> torch.UntypedStorage:
    """It is made again if it has been dropped."""
    enforcer = tape.enforcer
    if (storage := value.find()) is None or (value.fixed and not remaking.is_at_hand(value)):
        if isinstance(operations := remaking.missing_operations(value), Value):
            raise remaking.lost_error(operations)
        with enforcer.unmeasured():
            remaking.remake(value, operations, enforcer.ledger, enforcer.make_room)
        del operations
        storage = value.find()
    assert storage is not None
    if storage.nbytes() < value.size:
        raise remaking.lost_error(value)
    return storage


def _fetch(tape: Tape, cell: Cell, scope: str, is_for_node: bool) -> torch.UntypedStorage:
    step, value, node = tape.contents.step, cell.value, _torch.running_node()
    is_staged = _is_staged(tape, value, scope)
    storage = storage_of(tape, value)
    if step.record is not None and (is_staged or not step.has_turned):
        step.record.read(value)
    is_custom = is_for_node and node is not None and not _torch.is_builtin_node(node)
    # Compiled code writes only over what it alone has seen.
    if is_custom and any(value.followers()) and not _inductor.is_compiled_node(node):
        return _copy_for_custom_backward(tape, value, storage)
    if not tape.enforcer.in_backward and tape.watchers:  # the tape notes this backward's operators
        assert value.block is not None
        value.block.cell = cell
    return storage


def _copy_for_custom_backward(
    tape: Tape, value: Value, storage: torch.UntypedStorage
) -> torch.UntypedStorage:
    """Fused kernels write their gradients over what they saved, which a rerun may yet read."""
    tape.enforcer.make_room(tape.ledger.size(value.size, storage.device))
    with _torch.modes_off():
        copy = bytes_of(storage).clone().untyped_storage()
    tape.contents.appear(tape.ledger.enter(copy))
    return copy
