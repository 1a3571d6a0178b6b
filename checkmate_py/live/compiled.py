"""Keep the user's `torch.compile` in force under a limit.

In forward, each graph that Inductor has compiled stands on the tape as one operator, which can be
rerun like any other. In backward it runs as written. Its generated module takes its buffers through
the dispatcher meanwhile, so that the tape makes room for each.

A graph with atomic additions, a collective, a custom operator that is not allowed, sizes that
depend on values, or a large input that it edits runs only once. When those nearly fill the budget,
later layers run uncompiled. So does a call that covers much of the model, until a step has shown
room for it, unless it has a checkpoint round it or inside, or uses `flex_attention`.
"""

import contextlib
import functools
import math
import operator
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _inductor, _torch
from ..costs import rates, store
from ..costs.kernel import indexed
from ..costs.rates import Work
from ..ir import autocasting, draws, tensors_in
from ..ir.blocks import BlockOp, Kind
from ..ir.descriptions import Description
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.patching import Patches, Replacement, patched
from . import deferring
from .conditions import Conditions
from .demands import Demand
from .keys import Arguments, is_ordinary
from .reach import is_large, reached_by, saves_memory
from .signatures import Signature
from .tape import Tape
from .traits import Traits, as_called, traits_of
from .watching import Watch, is_off_tape, tape_left, watch_in_force

_SHOWN = "compiled"
_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]
_ITEM = torch.ops.aten._local_scalar_dense.default
_PATCHES = "checkmate_py_patches"  # among a generated module's globals, so that they go with it
_SMALL_BYTES = 2**16  # of an input that a graph writes, if it is to be copied for reruns
_SPARE_GRAPHS = 3  # room for one more, and for the like of it to run and rerun uncompiled
_TRIAL_BYTES = 2**28  # what Triton overwrites to clear a GPU's cache before it times a kernel


def hold(tape: Tape) -> None:
    """Until `release`, since backward may run a block's compiled code again."""
    _OF_CALLS.hold(tape)
    if _inductor.is_loaded():
        _of_graphs().hold(tape)


def release(tape: Tape) -> None:
    _OF_CALLS.release(tape)
    _FOR_RERUNS.release(tape)
    if _inductor.is_loaded():
        _of_graphs().release(tape)


@functools.cache
def _of_graphs() -> Patches:
    """It imports Inductor, which a step that compiles nothing can do without."""
    return Patches(
        (*_inductor.compiling_place(), _compiling), (*_inductor.graph_call_place(), _call_graph)
    )


def _run_backward(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo guards the patch of `Module.__call__` that it has traced through in forward. Without
    one in backward, a block's rerun would compile again."""
    with patched((nn.Module, "__call__", operator.call)):
        return engine(*args, **kwargs)


_FOR_RERUNS = Patches((torch.autograd, _torch.ENGINE_CALL, _run_backward))


def _choose(from_stance: Any, callback: Any, /) -> Any:
    """The callback under which a call of compiled code runs, or None to run it uncompiled."""
    chosen = from_stance(callback)
    if callback is None or chosen is None:
        return chosen
    for each in set(_OF_CALLS.owners()).difference(_of_graphs().owners()):
        _of_graphs().hold(each)
    watch = watch_in_force()
    is_limited = watch is not None or is_off_tape()
    if not is_limited or (call := _inductor.compiled_call(sys._getframe())) is None:
        return chosen
    tape = None if watch is None or watch.is_backward or is_off_tape() else watch.find()
    if not _inductor.allocates_in_python(callback) or (tape and not _stays_compiled(tape, *call)):
        _inductor.excuse_fullgraph()
        return None
    if (left := tape_left()) is not None:
        _FOR_RERUNS.hold(left)
    return chosen and _inductor.skipping(chosen, lambda path: path.startswith(_PACKAGE))


_OF_CALLS = Patches((*_inductor.stance_place(), _choose))


def _stays_compiled(tape: Tape, function: Any, args: tuple[Any, ...]) -> bool:
    if not tape.profiles.for_memory:  # the given plan is one for its operators
        return False
    reach = reached_by(function, args)
    if not deferring.make_real_if_it_fits(tape, reach.tensors):  # uncompiled, it can have tiles
        return False
    if tape.survey is not None:  # a rerun could not tell what was chosen here
        _FOR_RERUNS.hold(tape)
        for module in reach.modules:
            tape.survey.before_module(module)
        return True
    if not torch.is_grad_enabled():
        return True
    if not is_large(reach, tape.scopes.model):
        return not (reach.modules and _is_filling_up(tape)) or saves_memory(reach)
    if saves_memory(reach):
        return True
    with _torch.function_modes_off():
        signature = Signature(function, args)
    key = signature.owner, signature.form
    known = tape.profiles.roomy.get(key, ())
    if any(all(map(operator.le, signature.lengths, each)) for each in known):
        return True
    tape.contents.step.uncompiled.append((key, signature.lengths))
    return False


def _is_filling_up(tape: Tape) -> bool:
    """Whether graphs that cannot be rerun are about to leave no room for the rest of the step."""
    nbytes, enforcer = tape.contents.step.kept_graph_bytes, tape.enforcer
    room = enforcer.ceiling.most_bytes - enforcer.undroppable_bytes() if nbytes else math.inf
    return room < _SPARE_GRAPHS * nbytes


def learn(tape: Tape, most_bytes: float) -> None:
    """A step has ended. If the budget has room for all that it saved, beside its peak, then the
    calls that it ran uncompiled may run compiled from now on."""
    usage, roomy = tape.enforcer.usage, tape.profiles.roomy
    if usage.saved_bytes + usage.peak_bytes <= most_bytes < math.inf:
        for key, lengths in tape.contents.step.uncompiled:
            others = (e for e in roomy.get(key, ()) if not all(map(operator.le, e, lengths)))
            roomy[key] = [*others, lengths]


@contextlib.contextmanager
def _compiling(callbacks: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    with _unwatched(), callbacks(*args, **kwargs):
        yield


def _tune(bench: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _unwatched():
        return bench(*args, **kwargs)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """The compiler's trials are no part of the step. They get what room can be made."""
    watch, modes = watch_in_force(), _torch.dispatch_modes()
    if watch is not None and (tape := watch.find()) is not None and tape.ledger.on_card:
        with tape.lock, _torch.modes_off(), _torch.function_modes_off():
            tape.enforcer.make_room(0, _TRIAL_BYTES + 2 * tape.enforcer.usage.largest_bytes)
    try:
        _torch.set_modes([each for each in modes if not isinstance(each, Watch | _Inspection)])
        yield
    finally:
        _torch.set_modes(modes)


def _call_graph(call: Any, graph: Any, inputs: list[Any], /) -> Any:
    """A graph empties `inputs`, so that each is freed at its last use."""
    watch = watch_in_force()
    tape = None if watch is None or _torch.makes_fakes() else watch.find()
    if watch is None or tape is None or _inductor.generated_names(graph) is None:
        return call(graph, inputs)
    with _torch.function_modes_off():
        if not watch.is_backward:
            return with_cleanup(_GraphCall(tape, partial(call, graph), graph, inputs).stand)
        written = [inputs[place] for place in _inductor.written_inputs(graph)]
        _forgive_versions(tape, written)
        _announce_writes(written)
    return with_cleanup(partial(_run_counted, partial(call, graph), graph, inputs))


def _forgive_versions(tape: Tape, written: list[Tensor]) -> None:
    """The wrappers of compiled code count an edit before it is made."""
    for key in set(map(_torch.storage_id, filter(is_ordinary, written))):
        for source in tape.contents.sources_in(key):
            if source.witness is not None and source.version == _torch.version(source.witness) - 1:
                source.version += 1


def _announce_writes(written: list[Tensor]) -> None:
    """An edit of none of its elements has the tape save each one's value, if a rerun needs that."""
    for tensor in filter(is_ordinary, written):
        with _torch.below_autograd(), _torch.versions_preserved([tensor]):
            tensor.as_strided((0,), (1,)).zero_()


def _run_counted(call: Any, graph: Any, inputs: list[Any], cleanup: Cleanup) -> Any:
    names = _inductor.generated_names(graph)
    assert names is not None
    patches = names.get(_PATCHES)
    if patches is None:
        holder = _Names()
        holder.__dict__ = names
        places: list[Replacement] = [
            (holder, name, partial(_allocate, device))
            for name, device in _inductor.ALLOCATORS.items()
            if name in names  # torch 2.16 binds only those that the module uses
        ]
        if _inductor.runs_on_gpu(graph):
            places.append((*_inductor.tuning_place(), _tune))
        patches = names[_PATCHES] = Patches(*places)
    cleanup.add(patches.release, cleanup)
    patches.hold(cleanup)
    return call(inputs)


class _Names:
    """Has the globals of a generated module as its attributes."""


def _allocate(device: str, original: Any, shape: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    if watch_in_force() is None:
        return original(shape, stride, dtype)
    with _torch.function_modes_off():
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)


@dataclass
class _Facts:
    """What the operators that a graph calls have shown of it."""

    repeats: bool
    is_random: bool = False
    is_asynchronous: bool = False
    varies: bool = False


_facts: dict[str, _Facts] = {}  # by the graph's name, once a call of it has ended


class _Inspection(_torch.TorchDispatchMode):
    """Notes the facts of a graph as it runs, and the demands of its operators."""

    supports_higher_order_operators = True

    def __init__(self, facts: _Facts, setting_key: int) -> None:
        super().__init__()
        self._facts, self._setting_key = facts, setting_key
        self.works: list[Work] = []
        self.allocated_bytes = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, facts, kwargs = as_called(traits_of(op)), self._facts, kwargs or {}
        result = autocasting.bound(op, traits.autocast)(*args, **kwargs)
        if not traits.is_free:
            given = Arguments(traits, args, kwargs, self._setting_key)
            is_random = traits.known.is_random
            facts.is_random |= is_random
            facts.repeats &= (is_random and traits.known.is_pure) or traits.repeats(
                args, kwargs, given.on_card
            )
            facts.is_asynchronous |= traits.is_asynchronous
            facts.varies |= op is _ITEM or traits.depends_on_values(args)
            if (demand := store.entries.get(given.key)) is not None:
                self.works.append(demand.work)
                self.allocated_bytes += demand.output_bytes
        return result


@dataclass(frozen=True, slots=True)
class _GraphTraits(Traits):
    may_rerun: bool = True

    def repeats(self, args: tuple[Any, ...], kwargs: dict[str, Any], on_card: bool) -> bool:
        return self.may_rerun and not torch.is_inference_mode_enabled()


class _Rerun:
    """A call of a graph, as it can be repeated. It draws what it drew, and writes only copies."""

    def __init__(self, call: Any, written: list[int], conditions: Conditions | None) -> None:
        self._call, self._written, self.conditions = call, written, conditions

    def __call__(self, *args: Any) -> Any:
        inputs = [each.clone() if n in self._written else each for n, each in enumerate(args)]
        return with_cleanup(partial(self._run, inputs))

    def _run(self, inputs: list[Any], cleanup: Cleanup) -> Any:
        if self.conditions is not None:
            self.conditions.impose(cleanup)
        return self._call(inputs)


class _GraphCall:
    """One call of a graph in forward, from its start until it stands on the tape."""

    def __init__(self, tape: Tape, call: Any, graph: Any, inputs: list[Any]) -> None:
        self._tape, self._call, self._graph, self._inputs = tape, call, graph, inputs
        self._name = f"compiled_{_inductor.graph_key(graph)}"
        self._is_new = self._name not in _facts
        self._facts = _facts.get(self._name) or _Facts(not _inductor.has_atomics(graph))
        self._written = [*_inductor.written_inputs(graph), *_inductor.donated_inputs(graph)]
        self._made: list[Tensor] = []
        self._extra_bytes = 0

    def stand(self, cleanup: Cleanup) -> Any:
        tape, facts = self._tape, self._facts
        args, may_rerun = self._arguments()
        cleanup.add(_torch.set_modes, modes := _torch.dispatch_modes())
        _torch.set_modes([each for each in modes if type(each) is not Watch])
        rerun = _Rerun(self._call, self._written, None)
        op, known = BlockOp(_SHOWN, Kind.COMPILED, None), Description(is_pure=True)
        traits = _GraphTraits(op, rerun, known, name=self._name, may_rerun=may_rerun)
        result = tape.forward(traits, args, {}, partial(self._run, rerun))
        with _torch.modes_off():
            for cell in map(tape.contents.cell_of, self._made):
                if facts.varies or not facts.repeats:
                    tape.contents.keep(cell.value)
                cell.is_exposed |= facts.is_asynchronous
        if tape.survey is not None:
            tape.survey.is_steady &= not facts.varies
            if facts.is_asynchronous:
                tape.survey.object_to("it uses a collective or another stream")
        return result

    def _arguments(self) -> tuple[tuple[Any, ...], bool]:
        """What the tape is to take for its arguments, and whether it may be rerun on those. In
        place of each that it writes, such as a norm's statistics, there is a copy."""
        args, facts = list(self._inputs), self._facts
        written = [args[place] for place in self._written]
        may_rerun = facts.repeats and not facts.varies
        may_rerun &= all(isinstance(each, Tensor | int | float) for each in args)
        may_rerun &= all(each.nbytes <= _SMALL_BYTES and each.is_contiguous() for each in written)
        may_rerun &= len(set(map(_torch.storage_id, filter(is_ordinary, written)))) == len(written)
        _forgive_versions(self._tape, written)
        for place in self._written:
            with _torch.below_autograd():
                args[place] = args[place].clone() if may_rerun else None
            if may_rerun:
                self._extra_bytes += self._tape.ledger.size(args[place].nbytes, args[place].device)
        _announce_writes(written)
        return tuple(args), may_rerun

    def _run(
        self, rerun: _Rerun, traits: _GraphTraits, key: tuple[Any, ...], *_: Any
    ) -> tuple[Any, Demand]:
        enforcer, facts = self._tape.enforcer, self._facts
        known: Any = store.entries.get(key)
        if is_known := known is not None and known.is_sure and not self._is_new:
            enforcer.make_room(enforcer.counted(known.total_bytes, known.device))
        if self._is_new or facts.is_random:
            with _torch.modes_off():
                rerun.conditions = Conditions()
        if is_known:
            result, demand = enforcer.call(traits, key, self._call, (self._inputs,), {})
        else:
            result, demand = with_cleanup(self._measure)
            store.put(key, demand)
            _facts[self._name] = facts
        if rerun.conditions is not None:
            with _torch.modes_off():
                rerun.conditions.settle(uses_fsdp=False)
        self._made = self._new_among(result)
        if facts.varies or not (facts.repeats and traits.may_rerun):
            step = self._tape.contents.step
            step.kept_graph_bytes = max(step.kept_graph_bytes, demand.total_bytes)
        return result, demand

    def _new_among(self, result: Any) -> list[Tensor]:
        blocks = self._tape.ledger.blocks
        tensors = (each for _, each in tensors_in(result) if is_ordinary(each))
        return [each for each in tensors if _torch.storage_id(each) not in blocks]

    def _measure(self, cleanup: Cleanup) -> tuple[Any, Demand]:
        """Run it with room made for each of its buffers, none of which the tape remembers."""
        tape, enforcer, ledger = self._tape, self._tape.enforcer, self._tape.ledger
        device = torch.device("cpu")
        if _inductor.runs_on_gpu(self._graph):
            cards = (e.device for e in self._inputs if isinstance(e, Tensor) and e.is_cuda)
            device = next(cards, indexed(torch.device("cuda")))
        enforcer.counted(0, device)
        for place in self._written:
            ledger.block_of(self._inputs[place].untyped_storage(), counts=False)
        older = dict(ledger.blocks)
        read_bytes = sum(each.nbytes for each in self._inputs if isinstance(each, Tensor))
        inspection = _Inspection(self._facts, tape.current_setting_key())
        cleanup.enter(tape.unrecorded())
        cleanup.add(_torch.set_modes, modes := _torch.dispatch_modes())
        _torch.set_modes([*modes, Watch(lambda: tape, is_backward=True), inspection])
        mark, start = enforcer.mark(), time.perf_counter_ns()
        result = _run_counted(self._call, self._graph, self._inputs, cleanup)
        time_ns, peak_bytes = time.perf_counter_ns() - start, enforcer.rise_since(mark)
        _torch.set_modes(modes)
        output_bytes = 0
        for _, tensor in tensors_in(result):
            block = ledger.blocks.get(_torch.storage_id(tensor)) if is_ordinary(tensor) else None
            if block is not None and older.get(block.key) is not block:
                output_bytes += block.nbytes
                ledger.leave(tensor.untyped_storage())
        workspace_bytes = max(peak_bytes - output_bytes, 0) + self._extra_bytes
        if self._facts.is_random and device.type == "cpu":
            workspace_bytes += 2 * draws.CPU_STATE_BYTES
        work = _sum_of(inspection.works, read_bytes + 2 * inspection.allocated_bytes)
        estimate_ns = rates.of(device, "profile").ns(work)
        is_sure = not self._facts.varies and ledger.on_card == (device.type == "cuda")
        demand = Demand(device, output_bytes, workspace_bytes, estimate_ns, is_sure, time_ns, work)
        return result, demand


def _sum_of(works: list[Work], moved_bytes: int) -> Work:
    """Its own kernels are taken to read its inputs, and to write and read each buffer once."""
    largest = max(works, default=Work())
    moved_bytes = max(moved_bytes, sum(each.moved_bytes for each in works))
    return Work(sum(each.flops for each in works), moved_bytes, largest.precision)
