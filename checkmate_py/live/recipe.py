"""Run a block's Python again, to refill what autograd saved in it or to make its results anew."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..regions.edits import RerunError
from ..tracing.bundles import bundled
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.tensors import with_history
from .conditions import Conditions
from .ending import Epilogue
from .keys import Geometry
from .reads import Reads, edited_error
from .scripts import Script
from .tape import Tape
from .values import Value
from .watching import AS_EAGER, Watch, off_tape

Form = tuple[Any, torch.dtype]
_ADVICE = (
    " when backward ran it again: it must take the same path both times, so move what changes out"
    " of it"
)


class Kept(NamedTuple):
    """A saved tensor. The version counter of `witness` should stay at `version`.

    One that lies in a block's operand is only its geometry there, so that the tape can drop that.
    """

    tensor: Tensor | Geometry
    witness: Tensor
    version: int


class Operand(NamedTuple):
    """Stands, among a block's arguments, for a tensor that the tape may drop."""

    place: int
    requires_grad: bool


class _Enough(Exception):
    """Ends a rerun at its last saved tensor, as torch's own checkpoint does."""


def form_of(tensor: Tensor) -> Form:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


_make_kept = partial(tuple.__new__, Kept)


def kept(tensor: Tensor) -> Kept:
    """Without its history, since that leads to the node that saved it."""
    if type(tensor) is not torch.nn.Parameter:
        tensor = tensor.detach()
    return _make_kept((tensor, tensor, _torch.version(tensor)))


def as_it_is_now(argument: Any) -> Any:
    """A list of features may grow after the call, or in it."""
    return argument.copy() if type(argument) in (list, dict) else argument


def tensors_of(result: Any) -> list[Tensor]:
    return [each for each in _torch.tree_leaves(result) if isinstance(each, Tensor)]


class Recipe:
    """One call of a block, as it can be repeated. Calling it is the block's `Operation`.

    Attributes:
        forms: Those of the tensors that autograd saved, in order.
        whole_bytes: What a run takes if all of those are kept.
        was_watched: Its first run was under a dispatch mode, where torch takes other paths.
        results: Each value that it returned, by its place among `tensors_of` the result.
        epilogue: How it came to those after its last saved tensor.
    """

    def __init__(
        self,
        tape: Tape,
        function: Callable[..., Any],
        args: list[Any],
        conditions: Conditions,
        reads: Reads,
        script: Script | None,
        was_watched: bool,
    ) -> None:
        self._tape, self._function, self._args = weakref.ref(tape), function, args
        self._conditions, self._script = conditions, script
        self.reads, self.was_watched = reads, was_watched
        self.forms: list[Form] = []
        self.whole_bytes = 0
        self.bundle: Callable[[], Value | None] = lambda: None
        self.results: dict[int, weakref.ref[Value]] = {}
        self.epilogue: Epilogue | None = None

    def __call__(self, *operands: Tensor) -> dict[int, Tensor]:
        """By number, the bundle and then the result's tensors. It leaves out those if none is
        missing, and the bundle if that is not asked for and there is little room."""
        tape, bundle, saved = self._tape(), self.bundle(), list[Kept | None]()
        assert tape is not None
        enforcer, is_planned = tape.enforcer, tape.contents.step.follows
        values = filter(None, (each() for each in self.results.values()))
        is_wanted = any((each.saves or each.locks) and each.find() is None for each in values)
        may_spare = self.was_watched and not (is_planned or (bundle and bundle.locks))
        if may_spare and not enforcer.has_room(self.whole_bytes):
            bundle, is_wanted = None, True
        else:
            enforcer.make_room(self.whole_bytes)

        def save(tensor: Tensor) -> None:
            if bundle is not None:
                saved.append(kept(tensor))

        with tape.unrecorded():
            watch = Watch(lambda: tape, is_backward=True) if self.was_watched else None
            result = self.run(operands, save, watch, is_wanted)
        tape.ledger.read_allocator()
        found = dict(enumerate(tensors_of(result), 1))
        return found if bundle is None else found | {0: bundled(saved, bundle.size)}

    def run(
        self,
        operands: Sequence[Tensor],
        save: Callable[[Tensor], None],
        watch: Watch | None,
        is_whole: bool = False,
    ) -> Any:
        """Call `save` with each tensor that autograd saves. Only a whole run has a result."""
        if self.reads.is_lost():
            raise edited_error()
        forms, count, last_save, savers = self.forms, 0, 0, [save]

        def pack(tensor: Tensor) -> None:
            nonlocal count, last_save
            if count >= len(forms) or form_of(tensor) != forms[count]:
                first = _described(forms[count]) if count < len(forms) else "nothing more"
                raise _mismatch(first, _described(form_of(tensor)))
            savers[0](tensor)
            count, last_save = count + 1, _torch.next_node_number()
            if count == len(forms) and not is_whole:
                raise _Enough

        try:
            result = with_cleanup(partial(self._run, operands, pack, watch))
        finally:
            savers.clear()  # `pack` lives as long as any tensor that a hook keeps of the rerun
        if count < len(forms):
            raise _mismatch(f"{len(forms)} tensors", str(count))
        if is_whole and self.epilogue is not None:
            numbers = range(last_save, _torch.next_node_number())
            with _torch.modes_off(), _torch.function_modes_off():
                if not self.epilogue.is_taken_by(tensors_of(result), numbers):
                    raise RerunError(f"a checkpointed function ended in another way{_ADVICE}")
        return result

    def _run(self, operands: Any, pack: Any, watch: Watch | None, cleanup: Cleanup) -> Any:
        cleanup.enter(_torch.autograd_on())
        cleanup.enter(_torch.function_modes_on())
        with _torch.modes_off(), _torch.function_modes_off():
            places = {each for each in self._args if type(each) is Operand}
            given = {each: operands[each.place].detach() for each in places}
            # A leaf would live as long as any tensor that a hook keeps of the rerun.
            given |= {each: with_history(given[each]) for each in places if each.requires_grad}
        off_tape(cleanup, pack, _never_unpacked)
        if watch is not None:
            cleanup.add(AS_EAGER.release, cleanup)
            AS_EAGER.hold(cleanup)
            _torch.set_modes([*_torch.dispatch_modes(), watch])
        self.reads.restore(cleanup)
        self._conditions.impose(cleanup)
        if self._script is not None:
            self._script.begin(cleanup, is_rerun=True)
        with contextlib.suppress(_Enough):
            args = (given[each] if type(each) is Operand else each for each in self._args)
            return self._function(*map(as_it_is_now, args))
        return None


def _never_unpacked(_: None) -> Tensor:
    raise _mismatch("its tensors for backward", "took a gradient of its own")


def _described(form: Form) -> str:
    return f"a tensor of shape {None if form[0] is None else list(form[0])} in {form[1]}"


def _mismatch(first: str, again: str) -> RerunError:
    return RerunError(f"a checkpointed function saved {first} in forward, but {again}{_ADVICE}")
