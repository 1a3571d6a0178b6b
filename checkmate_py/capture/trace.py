"""Capture a module's forward once, and its backward for any choice of outputs."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .. import _torch
from ..errors import CheckmateError, UnsupportedError
from ..guards.audit import Stopped
from ..guards.guard import Guard, Invocation
from ..guards.questions import Answers
from ..guards.shapes import Shapes
from ..guards.state import Watcher, check_hooks
from ..guards.twins import Original
from ..ir import Buffer, Ref, Step, leaves, written_sources
from ..tracing import marks
from ..tracing.refusal import MOVE_IT_OUT, refusal
from ..tracing.results import Wanted
from ..tracing.tree import flatten, generators_in, unflatten
from . import interrupts
from .auditor import Auditor
from .blame import Witness
from .existing import Existing, reachable
from .formulas import eager_backward, nodes_behind
from .known import Branch
from .layers import Arrival, LayerStep, Order, cached_casts, ends_at_casts, nodes_noted, strides_of
from .outcome import Outcome
from .recorder import Recorder
from .sandbox import call_forward, clear_tainted_caches, sandbox
from .uses import taken_apart

_WRAPPERS = {
    "FSDPModule": "FSDP2",
    "FullyShardedDataParallel": "FSDP",
    "DistributedDataParallel": "DistributedDataParallel",
    "DataParallel": "DataParallel",
    "ScriptModule": "TorchScript",
}


class EffectsError(UnsupportedError):
    """A careful capture has stopped, where another might have gone on."""


class _Retrace(Exception):
    """Forward needs one of the precautions that are not taken at first."""

    def __init__(self, **precautions: Any) -> None:
        self.precautions = precautions


def capture(
    module: nn.Module,
    invocation: Invocation,
    earlier: Shapes | None = None,
    careful: bool = False,
    wanted: Wanted | None = None,
    is_layer: bool = False,
) -> "Capture":
    """Dimensions that have varied since the `earlier` capture stay free, if torch can trace so.

    If it is `careful`, it stops before any code whose effects it might not be able to undo.
    With `wanted`, the step makes only those parts of the result. If it `is_layer`, it runs inside
    the module's own hooks, as a part of a larger autograd graph, and its steps are `layer_step`'s.
    """
    check_module(module, is_layer)
    options: dict[str, Any] = {"careful": careful, "wanted": wanted, "is_layer": is_layer}
    attempt = partial(_capture, module, invocation, **options)
    try:
        return interrupts.deferred(partial(_freest_capture, attempt, invocation, earlier))
    except Stopped as stop:
        error = EffectsError(f"cannot plan this step: {stop}. {MOVE_IT_OUT}")
        error.cause = str(stop)
        raise error from None


def _freest_capture(
    attempt: Callable[..., "Capture"], invocation: Invocation, earlier: Shapes | None
) -> "Capture":
    shapes = partial(Shapes, invocation.geometry, earlier)
    if not shapes().symbols:
        return attempt(shapes)
    found = []
    for python_products in False, True:
        try:
            found.append(attempt(shapes, python_products=python_products))
        except CheckmateError as error:  # a fault of the module's own is raised again below
            logging.getLogger("checkmate_py").info("cannot capture at free sizes: %s", error)
        if found and found[-1].shapes.fixed == shapes().fixed:
            break
    if found:
        return min(found, key=lambda each: len(each.shapes.fixed))
    return attempt(partial(shapes, all_fixed=True))


def _capture(
    module: nn.Module, invocation: Invocation, shapes: Callable[[], Shapes], **options: Any
) -> "Capture":
    try:
        return Capture(module, invocation, shapes(), **options)
    except _Retrace as again:
        return _capture(module, invocation, shapes, **options | again.precautions)


def check_module(module: nn.Module, is_inside_hooks: bool = False) -> None:
    check_hooks(_torch.global_module_hooks(), "every module")
    for each in module.modules():
        kinds = [kind.__name__ for kind in type(each).__mro__ if "torch." in kind.__module__]
        if _torch.has_fsdp_hooks(each):
            kinds.append("FSDPModule")
        if each is module and is_inside_hooks:  # FSDP2 has gathered its weights by now
            kinds = [kind for kind in kinds if kind != "FSDPModule"]
        for kind in filter(_WRAPPERS.__contains__, kinds):
            advice = "Plan the plain module"
            if kind != "ScriptModule":
                advice += "; for several devices, wrap the planned one in DistributedDataParallel"
            raise UnsupportedError(f"cannot plan a module that uses {_WRAPPERS[kind]}. {advice}.")


class Capture:
    """A module's step, for the calls that `guard` and `shapes` accept.

    Attributes:
        receivers: The sources that some output sends a gradient to.
        heads: The expected outputs, grouped so that no two groups share a part of backward.
        written: The sources that the step edits. The `unversioned` ones are edited out of
            autograd's sight, as through `.data`.
        copied_inputs: The `written` sources that are edited as copies, and written back.
        held_bytes: The most host memory that the capture itself keeps in tensors.
        answers: What forward was told of its inputs' values. Each set of them has its own capture.
        backward_state: The Python state that a custom backward read.
        finding: Why the step may not stand in for the module's Python at some call that the guard
            accepts, as a clause with its source line. It is None where the audit finds nothing.
        cached: For each source of a layer that forward casts, whether autocast could cache it.
        original: For a layer, what another module must match to share this capture.
    """

    def __init__(
        self,
        module: nn.Module,
        invocation: Invocation,
        shapes: Shapes,
        python_products: bool = False,
        fake_parameters: bool = False,
        copied_inputs: frozenset[int] = frozenset(),
        careful: bool = False,
        wanted: Wanted | None = None,
        is_layer: bool = False,
    ) -> None:
        self.shapes, self._fake_parameters, self._wanted = shapes, fake_parameters, wanted
        self._module = weakref.ref(module)
        self._recorder = recorder = Recorder(shapes)
        recorder.python_products = python_products
        recorder.is_careful = careful  # a live step measures a real call, where a graph must guess
        recorder.clears_casts = not is_layer  # the rest of the step shares that cache
        self._is_layer, self._casts, self.cached = is_layer, dict[int, Tensor](), dict[int, bool]()
        self._uses: list[tuple[int, Ref | None]] = []
        self._node_calls: list[range] = []
        self._marked: set[Buffer] = set()
        self._steps: dict[tuple[int, ...], Step] = {}
        watcher = Watcher(module, recorder.randomness.watch)
        late = Watcher(module, recorder.randomness.watch)
        auditor = Auditor(recorder.listener, (watcher, late), careful)
        try:
            self.outcome = self._forward(module, invocation, watcher, auditor, copied_inputs)
            self._forward_calls, self._latest = tuple(recorder.calls), dict(recorder.latest)
            self.receivers, self.heads = self._find_receivers(), self._find_heads()
            if self.receivers:
                self._backward(self.outcome.expected, late, auditor.backward)
                _check_no_effects(watcher)
            elif is_layer:
                self._steps[()] = self._step((), [], {})
        finally:
            recorder.is_careful = False
            clear_tainted_caches(recorder)
        self.copied_inputs, self.held_bytes = copied_inputs, recorder.constant_bytes
        if self.outcome.differentiable > 1:  # autograd saves Python's numbers as real tensors
            pointwise = (
                c.args
                for c in self._forward_calls
                if torch.Tag.pointwise in getattr(c.op, "tags", ())
            )
            numbers = (each for each in leaves(list(pointwise)) if isinstance(each, Number))
            self.held_bytes += sum(16 if isinstance(each, complex) else 8 for each in numbers)
        self.written = written_sources(recorder.calls) | copied_inputs
        self.unversioned = frozenset(
            source
            for source in self.written - copied_inputs
            if _torch.version(recorder.fakes[source]) == recorder.first_versions[source]
        )
        self.abstract, self.backward_state = recorder.abstract, late.guard
        outcome = self.outcome
        nodes = self._nodes(range(outcome.differentiable)), self._nodes(outcome.expected)
        self.finding = recorder.finding or auditor.finding(
            recorder, invocation.tensors, outcome.tensors, outcome.spec, nodes
        )
        self.answers = tuple(answer for _, answer in recorder.known.answers)
        asked = Answers(shapes, recorder.known.answers)
        self.guard = Guard(
            invocation, (watcher, late), recorder.reals, recorder.reads_offsets, asked
        )
        self.original = Original(module, watcher) if is_layer and not self.finding else None
        self._source_count = len(recorder.sources)
        recorder.reals.clear()

    def step(self, pattern: tuple[int, ...]) -> Step:
        """The step in which the outputs in `pattern` get gradients."""
        if pattern not in self._steps:
            module, on_generator = self._module() or nn.Module(), self._recorder.randomness.watch
            interrupts.deferred(lambda: self._backward(pattern, Watcher(module, on_generator)))
        if len(self._steps[pattern].sources) != self._source_count:
            raise refusal(
                "the backward of an output that was not planned for reads a tensor of its own",
                "Hand it over with ctx.save_for_backward.",
            )
        return self._steps[pattern]

    def layer_step(self, arrival: Arrival | None = None) -> LayerStep:
        """The step in which gradients arrive so, or else the one that was captured last."""
        if arrival is not None:
            orders = {index: order for index, order in enumerate(arrival) if order is not None}
            watcher = Watcher(nn.Module(), self._recorder.randomness.watch)
            interrupts.deferred(lambda: self._backward(tuple(orders), watcher, orders=orders))
        step = self.step(self.outcome.expected if arrival is None else tuple(orders))
        gradients = {use: ref for use, (_, ref) in enumerate(self._uses) if ref is not None}
        casts = {source: self._recorder.ref(cast).buffer for source, cast in self._casts.items()}
        uses = tuple(source for source, _ in self._uses)
        return LayerStep(replace(step, gradients=gradients), uses, casts, (*self._node_calls,))

    @contextlib.contextmanager
    def _tracing(self, watcher: Watcher) -> Iterator[None]:
        """On an error the module is put back as it was; otherwise that is left to the caller."""
        recorder, witness = self._recorder, Witness()
        try:
            with sandbox(recorder, watcher, self._fake_parameters), witness:
                yield
            if recorder.refused:
                raise recorder.refused
        except BaseException as error:
            watcher.undo()
            refused, recorder.refused = recorder.refused, None
            if not isinstance(error, Exception) or isinstance(error, CheckmateError):
                raise
            raise refused or witness.explain(error) from error
        self.shapes.collect_conditions()

    def _forward(
        self,
        module: nn.Module,
        invocation: Invocation,
        watcher: Watcher,
        auditor: Auditor,
        copied: frozenset[int],
    ) -> Outcome:
        recorder = self._recorder
        fakes = list(map(recorder.stand_in, invocation.tensors, self.shapes.arguments))
        self._inputs = inputs = len(recorder.fakes)
        arguments: list[Any] = []
        token = marks.listener.set(
            lambda x: self._marked.add(recorder.ref(recorder.stand_in(x)).buffer)
        )
        try:
            with self._tracing(watcher), torch.enable_grad():
                for generator in generators_in(invocation.spec):
                    recorder.randomness.watch(generator)
                edited = {source: recorder.fakes[source].clone() for source in sorted(copied)}
                copies = {id(recorder.fakes[source]): copy for source, copy in edited.items()}
                fakes = [copies.get(id(fake), fake) for fake in fakes]
                args, kwargs = unflatten(invocation.spec, fakes, arguments)
                before = flatten((args, kwargs))[1]
                forward = partial(call_forward, recorder, module, args, kwargs)
                with auditor.forward((args, kwargs), arguments):
                    result = interrupts.stoppable(forward)
                if self._is_layer:
                    self._casts, self.cached = cached_casts(recorder)
        finally:
            marks.listener.reset(token)
        effects, fault = watcher.undo()
        if fault:
            raise fault
        found, after = flatten((args, kwargs))
        if after != before or list(map(id, found)) != list(map(id, fakes)):
            raise refusal(
                "forward changes a list, a dict or an object that it was passed",
                "Return the new values instead. For a Hugging Face cache, pass use_cache=False.",
            )
        self._check_histories(inputs, copied)
        existing = Existing((module, invocation.spec, *watcher.watched()), recorder.fake_mode)
        outcome = Outcome(recorder, result, effects, edited, arguments, existing, self._wanted)
        handed_on = reachable(outcome.kept).items()
        watcher.guard.pinned.update(key for key, each in handed_on if type(each) is list)
        return outcome

    def _check_histories(self, inputs: int, copied: frozenset[int]) -> None:
        """An input that forward gives a new autograd history is edited as a copy, and written
        back afterwards, in autograd's sight."""
        recorder, changed = self._recorder, set()
        for source, (real, fake) in enumerate(zip(recorder.reals, recorder.fakes, strict=True)):
            edge = recorder.edges.get(source)
            if fake.grad_fn is not None and (edge is None or fake.grad_fn is not edge.node):
                changed.add(source)
            elif fake.requires_grad != real.requires_grad:
                raise refusal(
                    "forward changes requires_grad on an input or a weight", "Set it beforehand."
                )
        if changed and (copied or max(changed) >= inputs):
            raise refusal(
                "forward writes a value that requires grad into a buffer, in place",
                "Update the buffer under torch.no_grad(), or from a detached value.",
            )
        if changed:
            raise _Retrace(copied_inputs=frozenset(changed))

    def _nodes(self, outputs: Sequence[int]) -> set[Any]:
        """Autograd's nodes from these outputs back to the sources, whose own nodes are included."""
        ends = {edge.node for edge in self._recorder.edges.values()}
        return set(nodes_behind((edge.node for edge in self._edges(outputs)), ends))

    def _find_receivers(self) -> tuple[int, ...]:
        sources = {edge.node: source for source, edge in self._recorder.edges.items()}
        seen = self._nodes(range(self.outcome.differentiable))
        for node in seen - sources.keys():
            leaf = getattr(node, "variable", None)
            if (
                leaf is not None
                and getattr(leaf, "fake_mode", None) is not self._recorder.fake_mode
            ):
                if not self._fake_parameters:
                    raise _Retrace(fake_parameters=True)
                raise refusal(
                    "a tensor that requires grad reaches native code that we cannot follow",
                    f"Make it a parameter or an argument. {MOVE_IT_OUT}",
                )
        for node in seen - sources.keys():  # backward calls no torch function to stop at
            node.register_prehook(interrupts.safe_point)
        return tuple(sorted(sources[node] for node in seen if node in sources))

    def _find_heads(self) -> list[frozenset[int]]:
        ends = {edge.node for edge in self._recorder.edges.values()} | {None}
        heads: list[frozenset[int]] = []
        owners: dict[Any, int] = {}
        for output, edge in zip(
            self.outcome.expected, self._edges(self.outcome.expected), strict=True
        ):
            met = {output}
            pending: list[Any] = [edge.node]
            while pending:
                node = pending.pop()
                if node in owners:
                    met.add(owners[node])
                elif node not in ends:
                    owners[node] = output
                    pending += [each for each, _ in node.next_functions]
            joined = frozenset(met).union(*(head for head in heads if head & met))
            heads = [*(head for head in heads if not head & met), joined]
        return heads

    def _edges(self, outputs: Sequence[int]) -> list[GradientEdge]:
        with _torch.undisturbed(), torch.enable_grad():
            return [get_gradient_edge(self.outcome.tensors[index]) for index in outputs]

    def _backward(
        self,
        pattern: tuple[int, ...],
        watcher: Watcher,
        audited: Callable[[], Any] = contextlib.nullcontext,
        orders: dict[int, Order] | None = None,
    ) -> None:
        recorder, outcome = self._recorder, self.outcome
        recorder.calls[len(self._forward_calls) :] = []
        recorder.latest = dict(self._latest)
        with _torch.undisturbed():
            strides = {
                i: strides_of(each, outcome.tensors[i]) for i, each in (orders or {}).items()
            }
            tangents = [recorder.new_tangent(outcome.tensors[i], strides.get(i)) for i in pattern]
        edges, ends = self._edges(pattern), {each: recorder.edges[each] for each in self.receivers}
        apart: Any = contextlib.nullcontext()
        if self._is_layer:
            self._uses, self._node_calls, ends = [], [], ends_at_casts(edges, ends, self._casts)
            apart = self._by_use(edges, ends)
        differentiate = partial(
            torch.autograd.grad,
            edges,
            list(ends.values()),
            [fake for fake, _ in tangents],
            retain_graph=self._is_layer or outcome.differentiable > 1,  # for other gradients
            allow_unused=True,
        )
        nodes = nodes_behind(edge.node for edge in edges)
        with self._tracing(watcher), _torch.autocast_off(), eager_backward(nodes), apart, audited():
            gradients = interrupts.stoppable(differentiate)
        _check_no_effects(watcher)
        received = zip(self.receivers, gradients, strict=True)
        refs = {source: recorder.ref(each) for source, each in received if isinstance(each, Tensor)}
        self._steps[pattern] = self._step(pattern, [buffer for _, buffer in tangents], refs)

    def _step(
        self, pattern: tuple[int, ...], tangents: list[Buffer], gradients: dict[int, Ref]
    ) -> Step:
        recorder, outcome = self._recorder, self.outcome
        kind = Branch if recorder.known.answers else Step
        return kind(
            tuple(recorder.sources),
            self.shapes.symbols,
            self._forward_calls,
            outcome.refs,
            outcome.differentiable,
            dict(zip(pattern, tangents, strict=True)),
            tuple(recorder.calls[len(self._forward_calls) :]),
            gradients,
            frozenset(self._marked),
            self._inputs,
            names=outcome.names,
        )

    @contextlib.contextmanager
    def _by_use(self, edges: list[GradientEdge], ends: dict[int, GradientEdge]) -> Iterator[None]:
        last, calls = {edge.node for edge in ends.values()}, self._recorder.calls
        nodes = set(nodes_behind((edge.node for edge in edges), last)) - last
        noted = nodes_noted(nodes, lambda: len(calls) - len(self._forward_calls), self._node_calls)
        with taken_apart(edges, ends, self._take), noted:
            yield

    def _take(self, source: int, gradient: Tensor | None) -> None:
        recorder = self._recorder
        with _torch.function_modes_off():
            ref = None if gradient is None else recorder.ref(recorder.stand_in(gradient))
        self._uses.append((source, ref))


def _check_no_effects(watcher: Watcher) -> None:
    effects, fault = watcher.undo()
    if fault or effects:
        raise refusal("a custom backward changes Python state", MOVE_IT_OUT)
