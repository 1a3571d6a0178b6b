"""`Limit`: a context in which any code runs for real, and which holds it to a budget."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..deferred.operands import Held
from ..errors import UnsupportedError
from ..planning.plans import Planner
from ..tracing import marks, writes
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.patching import Patches
from . import backward, compiled, devices, forcing, patches, products, saving
from .adviser import Adviser
from .edits import EditListener
from .keys import is_ordinary
from .record import Record
from .scopes import Names, Scopes
from .step import LiveStep
from .survey import is_fsdp_at_work
from .tape import Tape, Token
from .watching import AS_EAGER, Watch, forward_tape, is_live, is_off_tape, tape_left, watch_in_force

_MOST_SPANS = 1024

_THREAD = threading.local()


def _sessions() -> dict["Limit", "_Session"]:
    """This thread's. Autograd numbers its nodes by thread, and a tape knows its own by number."""
    return vars(_THREAD).setdefault("sessions", {})


def _run_backward(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    return backward.run_backward(list(_sessions().values()), engine, *args, **kwargs)


_WHILE_PENDING = Patches(
    (torch.autograd, _torch.ENGINE_CALL, _run_backward),
    (torch.UntypedStorage, "resize_", patches.resize),
)


def _register_hook(register: Any, tensor: Tensor, /, hook: Any) -> Any:
    """A weight's hook outlives the step, and so is no part of it."""
    tape = forward_tape()
    session = next((each for each in _sessions().values() if each.tape is tape), None)
    with _torch.function_modes_off():
        is_the_steps = not (isinstance(hook, _Hook) or _torch.is_weight(tensor))
    if is_the_steps and session is not None:
        hook = session.governing(hook)
    elif is_the_steps and (left := tape_left()) is not None:
        hook = partial(_hook_in_block, left, hook)
    return register(tensor, hook)


def _hook_in_block(tape: Tape, hook: Callable[..., Any], /, *args: Any) -> Any:
    """It runs before its node's own hooks, and FSDP gathers a unit's weights in it."""
    if tape.passage is not None:
        tape.passage()
    return hook(*args)


_OF_HOOKS = Patches(
    (Tensor, "register_hook", _register_hook),
    (Tensor, "register_post_accumulate_grad_hook", _register_hook),
)


class _Hook:
    """A hook that forward has put on a tensor. It may run a forward and a backward of its own, as
    a cached contrastive loss does. So the step stays open for it, even with nothing saved."""

    def __init__(
        self, hook: Callable[..., Any], find: Callable[[], "_Session"], claim: saving.Saved
    ) -> None:
        self.__wrapped__, self._find = hook, find
        self._claim: saving.Saved | None = claim

    def __call__(self, *args: Any) -> Any:
        def governed(cleanup: Cleanup) -> Any:
            self._find().before_hook(cleanup)
            return self.__wrapped__(*args)

        try:
            return with_cleanup(governed)
        finally:
            self._claim = None


class Limit:
    """Holds the code that runs inside it, and the backward of that, to a budget.

    With a `root`, it stands for calls of that module, and a loss outside them is not counted.
    """

    def __init__(self, planner: Planner, root: nn.Module | None = None) -> None:
        self.adviser, self.names, self.counts_outside = Adviser(planner), Names(root), root is None
        self.cards: set[torch.device] = set()  # those that its steps have run on

    @contextlib.contextmanager
    def applied(self, beside_bytes: int = 0) -> Iterator[None]:
        """`beside_bytes` of the budget have gone already, so nothing is learnt from this step."""
        if is_live():
            yield
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a live step cannot be recorded in a CUDA graph, since it decides what to recompute"
                ' as it runs. Use mode="graph".'
            )
        if (last := self.adviser.solution) is not None and last.pool is not None:
            last.pool.grow_to(last.result.host_peak)
        session = _sessions().get(self) or _Session(self)
        entered: Any = session.entered()
        try:
            with contextlib.closing(entered.gen), entered:  # Ctrl-C may keep it from ending
                if beside_bytes:
                    session.begin_beside(beside_bytes)
                yield
                tape = session.tape
                if tape.deferred:
                    forcing.settle(tape, self.counts_outside)
                    for each in Held.living if tape.profiles.has_met_fsdp else ():
                        if each.is_weight:  # it may now be copy-on-write, and FSDP will free it
                            _WHILE_PENDING.hold(each.tensor.untyped_storage())
                if tape.saves and tape.saves_only_meta and not tape.contents.has_read_weights:
                    raise devices.unsupported("meta")  # that is the step, and not work on the side
                tape.contents.step.check_forward()
        except RuntimeError as error:  # TorchScript puts an error of its own in place of ours
            if "TorchScript" in str(error) and (make := session.tape.enforcer.usage.error):
                raise make() from error
            raise


class _Session:
    """A limit's tape on one thread, from the first forward until autograd holds nothing of it."""

    def __init__(self, limit: Limit) -> None:
        self._limit, self.counts_outside, self._home = limit, limit.counts_outside, _sessions()
        warner, profiles = limit.adviser.warner, limit.adviser.profiles
        self.tape = Tape(
            limit.names, limit.cards, warner, profiles, self._close_if_idle, limit.applied
        )
        self._first_node: int | None = None  # while forward runs
        self._is_step_open = False
        self.tape.enforcer.offload_to(limit.adviser.planner.request.offload)
        self.edits = EditListener(self.tape)

    def is_forward_running(self) -> bool:
        return self._first_node is not None

    def resumed(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.is_forward_running() else self.entered(True)

    def governing(self, hook: Callable[..., Any]) -> _Hook:
        limit, home = self._limit, self._home  # by a second backward, this session may have closed
        self.tape.saves_only_meta = False
        if self.tape.survey is not None and not is_fsdp_at_work():
            self.tape.survey.object_to("it puts a hook on a tensor")
        return _Hook(hook, lambda: home.get(limit) or _Session(limit), saving.claim(self.tape))

    def before_hook(self, cleanup: Cleanup) -> None:
        """Until `cleanup` runs, whatever forward this thread runs is inside the limit."""
        if self.tape.resume_watching is not None and _torch.running_node() is not None:
            self.tape.resume_watching()
        watch, adviser = watch_in_force(), self._limit.adviser
        budget = adviser.planner.request.budget
        if watch is None:
            self._interpose(cleanup)
        elif not watch.is_backward:
            if watch.find() is self.tape:
                self._visit(cleanup)
        # "auto" and a share have no size until they have seen a whole step.
        elif adviser.solution or not (budget.auto or budget.share is not None):
            patches.when_grad_is_enabled(cleanup, partial(self._interpose, cleanup))

    def _visit(self, cleanup: Cleanup) -> None:
        """A GPU's hooks run on autograd's thread, which has its own numbers for nodes."""
        if self._limit not in (here := _sessions()) and here is not self._home:
            cleanup.add(here.pop, self._limit, None)
            cleanup.add(setattr, self.tape, "spans", self.tape.spans)
            here[self._limit] = self
            self.tape.spans = [*self.tape.spans, range(_torch.next_node_number(), 2**62)]

    def _interpose(self, cleanup: Cleanup) -> None:
        """Begin a step in the middle of a backward. It is on the same tape, so what the backward
        holds is counted and can be dropped. That then goes on with no plan."""
        enforcer = self.tape.enforcer

        def go_on(first_node: int | None, in_backward: bool) -> None:
            self._first_node, enforcer.in_backward = first_node, in_backward
            self._begin(is_open=False)

        self._visit(cleanup)
        cleanup.add(go_on, self._first_node, enforcer.in_backward)
        if self.is_forward_running():  # its span, which is the last, will take in this one
            cleanup.add(setattr, self.tape, "spans", list(self.tape.spans))
        cleanup.add(setattr, self, "counts_outside", self.counts_outside)
        cleanup.add(_torch.set_modes, modes := _torch.dispatch_modes())
        _torch.set_modes([each for each in modes if type(each) is not Watch])
        self.counts_outside, enforcer.in_backward = True, False
        enforcer.offloading.give_up_fetches()
        enforcer.warn_if_over()
        self._begin(is_open=True)
        cleanup.enter(self.entered(joins=True))

    @contextlib.contextmanager
    def entered(self, joins: bool = False) -> Iterator[None]:
        cleanup, has_failed = Cleanup(), True
        try:
            cleanup.add(lambda: self._leave(has_failed))
            self._enter(cleanup, joins)
            yield
            has_failed = False
        finally:
            try:
                cleanup.run()
            finally:
                cleanup.run()

    def _enter(self, cleanup: Cleanup, joins: bool) -> None:
        tape = self.tape
        self._first_node = _torch.next_node_number()
        tape.spans[:] = [*tape.spans[-_MOST_SPANS:], range(self._first_node, 2**62)]
        self._home[self._limit] = self
        _WHILE_PENDING.hold(self)
        compiled.hold(tape)
        writes.listen(self.edits, reads_statistics=False)
        self.edits.before_forward()
        tape.ledger.resume()
        if not joins and not self._is_step_alive():
            self._begin(is_open=True, is_fresh=True)
        tape.set_modes(tuple(_torch.dispatch_modes()))
        for card in tape.enforcer.cards.enter():
            tape.enforcer.turn_to(card)
        for each in patches.IN_FORWARD, AS_EAGER, _OF_HOOKS, products.PATCHES:
            cleanup.add(each.release, cleanup)
            each.hold(cleanup)
        cleanup.add(marks.listener.set, marks.listener.get())
        marks.listener.set(self._mark)
        # The user's own hooks say where saved tensors go, and ours would hide them.
        if _torch.saved_tensor_hooks_allowed() and not _torch.has_saved_tensor_hooks():
            pack = partial(saving.pack, tape)
            cleanup.add(_torch.remove_saved_tensor_hooks, pack)
            torch.autograd.graph.saved_tensors_hooks(pack, saving.unpack).__enter__()
        watch = Watch(lambda: tape, is_backward=False)
        cleanup.add(watch.remove)
        cleanup.enter(watch)

    def _is_step_alive(self) -> bool:
        """Whether a forward of this step still awaits its backward, so that the next joins it."""
        opening = self.tape.contents.step.opening
        return self._is_step_open and opening is not None and opening() is not None

    def _begin(self, is_open: bool, is_fresh: bool = False) -> None:
        """With `is_fresh`, what earlier steps have left with the user is no longer counted."""
        tape, adviser = self.tape, self._limit.adviser
        contents, ledger = tape.contents, tape.ledger
        contents.release()
        ledger.freed = None
        if is_fresh:
            tape.new_data = {
                key: each for key, each in tape.new_data.items() if each[1].value.saves
            }
            ledger.write_off({v.block.key for v in contents.values() if v.block is not None})
        record = Record(ledger) if adviser.wants_record and is_open else None
        contents.begin(LiveStep(contents.count, adviser.guides, record, not adviser.has_only_tried))
        contents.step.drops_spare = adviser.planner.request.always_recompute
        tape.forward_token, tape.scopes = Token(), Scopes(self._limit.names)
        self._is_step_open = is_open
        tape.enforcer.restart(adviser.ceiling())
        tape.enforcer.is_timing = record is not None or not ledger.on_card

    def begin_beside(self, nbytes: int) -> None:
        contents, enforcer = self.tape.contents, self.tape.enforcer
        self.tape.ledger.freed = None
        contents.begin(LiveStep(contents.count, (), None))
        enforcer.restart(replace(enforcer.ceiling, on_overflow="warn"))
        enforcer.ledger.take(nbytes)

    def finish(self, has_failed: bool) -> None:
        tape = self.tape
        step = tape.contents.step
        try:
            tape.enforcer.warn_if_over()
            if step.has_turned and not has_failed:
                self._limit.adviser.learn(step, tape.enforcer)
                compiled.learn(tape, self._limit.adviser.ceiling().most_bytes)
        finally:
            self._begin(is_open=self.is_forward_running())

    def _leave(self, has_failed: bool) -> None:
        tape, step = self.tape, self.tape.contents.step
        try:
            if self._first_node is not None:
                tape.spans[-1:] = [range(self._first_node, _torch.next_node_number())]
            tape.contents.seal()
            tape.ledger.read_allocator()
            if tape.saves and self.edits.reads_statistics():
                writes.listen(self.edits, reads_statistics=True)
            if has_failed:
                self._is_step_open = False
            elif step.has_inner_backward and not tape.saves:  # it was all done inside
                step.turn(0)
                if step.record is not None:
                    step.record.turn()
                self._limit.adviser.learn(step, tape.enforcer)
            budget = self._limit.adviser.planner.request.budget
            # Evaluation may use what "auto" has left free for the gradients.
            if tape.saves or step.has_inner_backward or not budget.auto or budget.total:
                tape.enforcer.warn_if_over()
        finally:
            self._first_node, tape.forward_token = None, Token()
            self._close_if_idle(tape)

    def _mark(self, tensor: Tensor) -> None:
        with _torch.modes_off(), _torch.function_modes_off():
            if self.tape.survey is not None:
                self.tape.survey.object_to("it marks a tensor")
            if is_ordinary(tensor) and not is_off_tape():
                self.tape.contents.keep(self.tape.contents.cell_of(tensor).value, is_marked=True)

    def _close_if_idle(self, tape: Tape) -> None:
        is_idle = not (tape.saves or tape.watchers or self.is_forward_running())
        if is_idle and self._home.get(self._limit) is self:
            _WHILE_PENDING.release(self)
            compiled.release(tape)
            writes.stop_listening(self.edits)
            del self._home[self._limit]
            tape.ledger.close()
            tape.new_data.clear()
            tape.contents.begin(LiveStep(0, (), None))
            tape.on_empty = lambda tape: None
