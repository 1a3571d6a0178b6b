"""Stand round each backward that passes through a live step. The backward itself is autograd's."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import _torch
from ..capture.formulas import eager_backward
from ..capture.sandbox import capturing
from ..tracing.cleanup import Cleanup, with_cleanup
from .conditions import autocast
from .edits import EditListener
from .keys import is_ordinary
from .passage import Passage
from .tape import Tape
from .watching import Watch, is_off_tape, watch_in_force


class Pending(Protocol):
    """A tape whose backward may yet come, as its limit offers it."""

    tape: Tape
    edits: EditListener
    counts_outside: bool

    def is_forward_running(self) -> bool: ...
    def resumed(self) -> contextlib.AbstractContextManager[Any]: ...
    def finish(self, has_failed: bool) -> None: ...


def run_backward(
    pending: Sequence[Pending], engine: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`args` begin with the gradients, `retain_graph`, `create_graph` and the inputs."""
    run, watch = partial(engine, roots, *args, **kwargs), watch_in_force()
    if not pending or is_off_tape() or capturing() or (watch is not None and watch.is_backward):
        return run()
    with _torch.function_modes_off():
        starts = [each.grad_fn if isinstance(each, Tensor) else each.node for each in roots]
    passage = Passage(frame for each in pending for frame in each.tape.frames)
    running = next((each for each in pending if each.is_forward_running()), None)
    may_skip = len(pending) == 1 and not args[2] and not (running and _is_inner(running, kwargs))
    is_under_autocast = any(is_on for _, is_on in autocast())
    if not (args[2] or (running and _is_inner(running, kwargs))):
        holds = [each.tape.profiles.before_backward(is_under_autocast) for each in pending]
        may_skip &= all(holds)
    nodes, entries = passage.nodes_behind(starts, lambda frame: may_skip and frame.is_sure)
    owners = _owners(pending, [*nodes, *entries])
    if not (involved := list(dict.fromkeys(owners.values()))):
        return run()
    is_inner = running is not None and (running not in involved or _is_inner(running, kwargs))

    def watched(cleanup: Cleanup) -> Any:
        for each in involved:
            _watch(cleanup, each.tape)
        if args[2] or is_inner:  # it is a part of forward, since more will be made from it
            host = running or involved[0]
            if passage.passes_through(nodes):  # graphs could not give such a step eager's bits
                host.tape.profiles.for_speed = False
            cleanup.enter(host.resumed())
            cleanup.enter(eager_backward(nodes))
            host.tape.contents.step.has_inner_backward = True
            return run()
        between = passage.nodes_behind(starts, bool)[0] if passage.has_stretches else nodes
        form = hash((*(node.name() for node in between), args[1], *_places(args[3], between)))
        weights, ended = [node for node in nodes if hasattr(node, "variable")], threading.Event()
        for each in involved:
            cleanup.add(_end, each, ended)
            _turn(each, form)
        cleanup.enter(eager_backward(nodes))
        _add_hooks(cleanup, nodes, starts, owners, weights)
        cleanup.add(_torch.set_modes, modes := _torch.dispatch_modes())
        ours = Watch(_TapeFinder(owners, involved, nodes), is_backward=True)
        users = [each for each in modes if each is not watch]
        if passage.has_stretches:
            for each in involved:
                cleanup.add(setattr, each.tape, "passage", each.tape.passage)
                each.tape.passage = passage
        if is_selective := bool(entries):
            _watch_only(cleanup, involved[0].tape, ours, nodes, entries)
        for each_list in nodes, between, entries, starts, weights:
            each_list.clear()
        _torch.set_modes(users if is_selective else [*users, ours])
        found = run()
        passage.end()
        _torch.set_modes(modes)
        for weight, gradient in zip(args[3], found or (), strict=False):
            if isinstance(weight, Tensor):
                for each in involved:
                    _note_gradient(each.tape, weight, [gradient], is_stored=False)
        ended.set()
        return found

    return with_cleanup(watched)


def _is_inner(running: Pending, kwargs: dict[str, Any]) -> bool:
    """Whether a backward that this forward starts is a part of it, and not the step's own."""
    is_outermost = running.tape.scopes.depth == 0 and running.counts_outside
    return not (is_outermost and kwargs.get("accumulate_grad"))


def _watch_only(
    cleanup: Cleanup, tape: Tape, watch: Watch, nodes: list[Any], entries: list[Any]
) -> None:
    """Watch these nodes and no others, and tell the tape's passage of each of the `entries`.
    Autograd puts a thread's modes back after each node, so none has to be taken off."""

    def resume(*_: Any) -> None:
        if watch_in_force() is None:
            _torch.set_modes([*_torch.dispatch_modes(), watch])

    def resume_for(numbers: range = range(0)) -> None:
        resume()
        found = [_torch.running_node()]
        for node in found:
            following = (each for each, _ in node.next_functions if each and each not in found)
            for each in [e for e in dict.fromkeys(following) if _torch.node_number(e) in numbers]:
                cleanup.add(each.register_prehook(resume).remove)
                found.append(each)

    cleanup.add(setattr, tape, "resume_watching", tape.resume_watching)
    tape.resume_watching = resume_for
    for node in nodes:
        cleanup.add(node.register_prehook(resume).remove)
    for node in entries:
        cleanup.add(node.register_prehook(tape.passage).remove)


def _places(inputs: Sequence[Any], nodes: list[Any]) -> list[int]:
    """Where in the graph the gradients are wanted, if not everywhere."""
    places = {node: place for place, node in enumerate(nodes)} if inputs else {}
    with _torch.function_modes_off(), _torch.modes_off():
        edges = (get_gradient_edge(each) if isinstance(each, Tensor) else each for each in inputs)
        return [places.get(each.node, -1) for each in edges]


def _owners(pending: Sequence[Pending], nodes: list[Any]) -> dict[int, Pending]:
    """By number, for the nodes that a tape saw made."""
    numbers = set(map(_torch.node_number, nodes))
    owners: dict[int, Pending] = {}
    for each in pending:
        for span in each.tape.spans:
            few, many = sorted((span, numbers), key=len)
            owners.update((number, each) for number in few if number in many)
    return owners


class _TapeFinder:
    """Finds the tape that the running node counts towards. A gradient is stored, FSDP's last work
    is done, and a backward inside a node runs, for the tape that came before."""

    def __init__(
        self, owners: dict[int, Pending], involved: list[Pending], nodes: list[Any]
    ) -> None:
        others = next((each.tape for each in involved if each.counts_outside), None)
        self._only = others if len(involved) == 1 else None
        self._last, self._current = involved[0].tape, others
        if self._only is None:
            self._tapes = {
                node: owner.tape if (owner := owners.get(_torch.node_number(node))) else others
                for node in nodes
            }

    def __call__(self) -> Tape | None:
        if self._only is not None:
            return self._only
        node = _torch.running_node()
        if node is None or hasattr(node, "variable"):
            return self._last
        self._current = self._tapes.get(node, self._current)
        self._last = self._current or self._last
        return self._current


def _watch(cleanup: Cleanup, tape: Tape) -> None:
    def leave(watchers: int) -> None:
        tape.watchers = watchers
        if not tape.saves:
            tape.on_empty(tape)

    cleanup.add(leave, tape.watchers)
    tape.watchers += 1


def _turn(pending: Pending, form: int) -> None:
    tape, contents = pending.tape, pending.tape.contents
    pending.edits.before_backward()
    tape.ledger.resume()
    tape.read_settings()  # the switches or the threads may have changed since forward
    contents.seal()
    if (step := contents.step).opening is not None:
        step.turn(form)
        if step.record is not None:
            step.record.turn()
    else:  # this backward belongs to a forward that an earlier one has already ended
        step.record = tape.ledger.freed = None
    contents.release()
    tape.enforcer.in_backward = True


def _end(pending: Pending, ended: threading.Event) -> None:
    """Unless the backward has `ended`, nothing is learnt from it."""
    tape = pending.tape
    tape.enforcer.in_backward = False
    tape.ledger.read_allocator()
    tape.enforcer.offloading.give_up_fetches()
    for value in tape.contents.values():  # a part of the graph may never be used
        if not value.saves and value.producer is not None:
            value.storage = None
    pending.finish(has_failed=not ended.is_set())


def _add_hooks(
    cleanup: Cleanup,
    nodes: list[Any],
    starts: list[Any],
    owners: dict[int, Pending],
    weights: list[Any],
) -> None:
    def owner(node: Any) -> Pending | None:
        return None if node is None else owners.get(_torch.node_number(node))

    outside = (node for node in nodes if owner(node) is None)
    entries = {*starts, *(each for node in outside for each, _ in node.next_functions)}
    for node in entries:
        if pending := owner(node):
            cleanup.add(node.register_prehook(partial(_count_arrivals, pending.tape)).remove)
    for pending in dict.fromkeys(owners.values()):
        if pending.tape.contents.step.record is not None:
            for node in weights:
                hook = partial(_note_gradient, pending.tape, node.variable)
                cleanup.add(node.register_prehook(hook).remove)


def _count_arrivals(tape: Tape, gradients: Sequence[Tensor | None]) -> None:
    ledger, record = tape.ledger, tape.contents.step.record
    with tape.lock, _torch.function_modes_off():
        for each in gradients:
            if each is not None and is_ordinary(each):
                storage = each.untyped_storage()
                if _torch.key_of(storage) not in ledger.blocks:
                    tape.enforcer.make_room(ledger.size(storage.nbytes(), storage.device))
                    block = ledger.enter(storage)
                    if record is not None:
                        record.arrive(block, each)


def _note_gradient(
    tape: Tape, weight: Tensor, gradients: Sequence[Tensor | None], is_stored: bool = True
) -> None:
    record, gradient = tape.contents.step.record, gradients[0]
    with tape.lock, _torch.function_modes_off():
        if (
            record is not None
            and gradient is not None
            and all(map(is_ordinary, (weight, gradient)))
        ):
            block = tape.ledger.blocks.get(_torch.storage_id(gradient))
            is_added = is_stored and weight.grad is not None and is_ordinary(weight.grad)
            record.gradient(weight, block, is_added)
