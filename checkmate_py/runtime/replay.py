"""Serve a backward that a plan learns of too late, by running forward a second time.

That is one with `create_graph=True`, one that wants the gradient of an output from which another is
computed, and one that follows an edit of a tensor that both a rerun and eager's backward read.

The module's own Python runs as it would have at the first call, and is then differentiated by
eager autograd. It runs on a stand-in for each source that requires grad or that forward edits. So
the real tensors are not edited again, and their hooks fire only when the chain hands the gradients
on. The new graph leads through the stand-ins to the real sources, where a later backward adds it
to whatever comes through the plan.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..capture.formulas import nodes_behind
from ..capture.lineage import Lineage
from ..capture.trace import Capture
from ..guards.guard import Invocation
from ..guards.probes import MISSING, PLAIN
from ..guards.undoing import changes_in, put, revert
from ..ir import Step, leaves, map_leaves, operators, switches, written_sources
from ..passes.linearity import is_linear, makes_zeros
from ..planning.prepared import Prepared
from ..tracing.refusal import refusal
from ..tracing.restoring import restored
from ..tracing.tensors import whole_storage
from ..tracing.tree import unflatten
from ..tracing.writes import copy_of
from .edits import Edit, described, edited_error
from .repeating import RandomStates
from .replayed import Replayed


class _Unfaithful(Exception):
    """The second forward could differ from the first."""


class _Conditions:
    """What is the same for every call that a capture serves, and so is noted only once."""

    def __init__(self, module: nn.Module) -> None:
        self._training = {name: each.training for name, each in module.named_modules()}
        self._switches, self._attention = switches.read(), _torch.attention_switches()
        self._dtype, self._modes = torch.get_default_dtype(), _torch.function_mode_stack()
        self._hooks = list(map(id, _torch.global_module_hooks()))
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        ]

    @contextmanager
    def imposed(self, module: nn.Module) -> Iterator[None]:
        """Putting the training flags back is left to the caller."""
        if list(map(id, _torch.global_module_hooks())) != self._hooks:
            raise _Unfaithful("the global module hooks have changed since")
        for name, each in module.named_modules():
            each.training = self._training.get(name, each.training)
        with ExitStack() as stack:
            stack.enter_context(switches.set_to(self._switches))
            stack.callback(_torch.set_attention_switches, _torch.attention_switches())
            _torch.set_attention_switches(self._attention)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            stack.enter_context(_torch.function_modes_set_to(self._modes))  # backward has none
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


_conditions: weakref.WeakKeyDictionary[Capture, _Conditions] = weakref.WeakKeyDictionary()


class Replay:
    """One call of the plain `module`, which can be made again inside `around(why, held_bytes)`."""

    def __init__(
        self,
        module: nn.Module,
        invocation: Invocation,
        around: Callable[[str, int], AbstractContextManager[Any]],
    ) -> None:
        self._module, self._invocation, self._around = module, invocation, around

    def before_forward(
        self, capture: Capture, prepared: Prepared, sources: list[Tensor], random: RandomStates
    ) -> None:
        """Note what the first forward is about to change, holding no tensor but the sources."""
        self._capture, self._prepared, self._sources = capture, prepared, sources
        if (conditions := _conditions.get(capture)) is None:
            conditions = _conditions[capture] = _Conditions(self._module)
        self._conditions, self._random = conditions, random
        self._attributes = []
        held = {id(None), id(MISSING), *map(id, sources)} if capture.outcome.places else ()
        for container, key in capture.outcome.places:
            value = container.get(key, MISSING)
            if all(id(leaf) in held or isinstance(leaf, PLAIN) for leaf in leaves(value)):
                self._attributes.append((container, key, value))

    def run(
        self,
        why: str,
        held_bytes: int,
        before: dict[int, Tensor],
        edits: dict[int, Edit],
        output_edits: dict[int, Edit],
        is_split: bool,
        hides_hooks: bool,
    ) -> Replayed:
        """Run forward on the values that it first read, and then repeat the user's `edits`.

        `before` has the earlier contents of the sources that are `Prepared.replayed`. If backward
        `is_split`, its parts run separately. With `hides_hooks`, a later backward would go round
        the hooks on the first forward's outputs.
        """
        for index in (index for index, edit in edits.items() if edit.old is None):
            raise edited_error(described(self._sources[index]))
        around = self._around(why, held_bytes)
        try:
            if hides_hooks:
                raise _Unfaithful("a later backward would miss an output's hooks")
            self._check(before, is_split)
            stand_ins = [self._stand_in(i, before, edits.get(i)) for i in range(len(self._sources))]
            # Taken now, since forward may edit a stand-in and so give it another edge.
            edges = {i: get_gradient_edge(stand_ins[i]) for i in self._capture.receivers}
            with torch.enable_grad():
                outputs = self._forward(stand_ins, edges.values(), around)
        except _Unfaithful as error:
            raise refusal(
                f"{why}, so forward must run again, but {error}",
                'Run the step again, since the module now runs live, or give mode="live".',
            ) from None
        for index, edit in edits.items():
            if edit.new is not None:
                stand_ins[index].data.copy_(edit.new)
            if edit.is_assigned:
                stand_ins[index].data = self._sources[index].data
        for index, edit in output_edits.items():
            assert edit.new is not None
            whole_storage(outputs[index].data).numpy()  # so that its reruns get a copy
            whole_storage(outputs[index].data).copy_(edit.new)
        wanted = {
            index: edge
            for index, edge in edges.items()
            if index in self._prepared.volatile or _torch.backward_reaches(self._sources[index])
        }
        tracked = range(self._capture.outcome.differentiable)
        ends = {index: get_gradient_edge(outputs[index]) for index in tracked}
        return Replayed(ends, wanted, self._capture.outcome.lineage.parents)

    def _check(self, before: dict[int, Tensor], is_split: bool) -> None:
        sources, volatile = self._sources, self._prepared.volatile
        for index, source in enumerate(sources):
            if index in self._prepared.superseded and index not in before:
                raise _Unfaithful(
                    f"forward edits {described(source)}, of which this plan keeps no copy"
                )
            if not source.requires_grad and index in self._capture.receivers:
                raise _Unfaithful(f"{described(source)} has been frozen or detached since")
        if len({_torch.storage_id(sources[index]) for index in volatile}) < len(volatile):
            raise _Unfaithful("forward edits a tensor that shares its memory with another")
        if not self._random.are_kept:
            raise _Unfaithful("a CUDA graph cannot draw its random numbers twice")
        if written_sources(self._prepared.eager.backward):
            raise _Unfaithful("a custom backward edits a buffer")
        if is_split and (name := _not_linear(self._prepared.eager, self._capture.outcome.lineage)):
            raise _Unfaithful(f"a custom backward {name}, and so cannot be run in two parts")

    def _stand_in(self, index: int, before: dict[int, Tensor], edit: Edit | None) -> Tensor:
        source = self._sources[index]
        if not (index in self._prepared.volatile or source.requires_grad or edit):
            return source
        with torch.enable_grad():
            if index in self._prepared.volatile:
                stand_in = before.get(index, source).clone()
            elif edit is not None:
                stand_in = _Earlier.apply(source, edit)
            else:
                stand_in = source.view_as(source)
        vars(stand_in).update(vars(source))
        if isinstance(source, nn.Parameter):
            _torch.pose_as_parameter(stand_in)
        return stand_in

    def _forward(
        self,
        stand_ins: list[Tensor],
        edges: Iterable[GradientEdge],
        around: AbstractContextManager[Any],
    ) -> dict[int, Tensor]:
        """Run forward with no effects, and return the step's outputs."""
        module, invocation, outcome = self._module, self._invocation, self._capture.outcome
        with self._rewound():
            current = self._capture.guard.sources(invocation)
            if isinstance(current, str):
                raise _Unfaithful(f"{current} has changed since")
            # By place, since the module may hold other tensors by now, as after `functional_call`.
            table = dict(zip(map(id, current), stand_ins, strict=True))
            tensors = [table.get(id(each), each) for each in invocation.tensors]
            arguments: list[Any] = []
            args, kwargs = unflatten(invocation.spec, tensors, arguments)
            if Invocation.of(args, kwargs).geometry != invocation.geometry:
                raise _Unfaithful("forward edits an input whose layout a copy does not keep")
            with around, _Substitution(module, table):
                result = module.forward(*args, **kwargs)
            if not self._random.has_drawn_the_same():
                raise _Unfaithful("another thread has drawn from its random generator meanwhile")
            if (found := outcome.outputs_in(result, stand_ins, arguments)) is None:
                raise _Unfaithful("it then returns something else")
        if _leads_to(list(found.values()), [*current, *self._sources], edges):
            raise _Unfaithful("a custom Function gets a weight that is no module's attribute")
        return found

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        """Everything as the first forward found it, and afterwards as it is now."""
        with ExitStack() as stack:
            stack.enter_context(restored(self._module, self._random.generators))
            # Whole, since a real forward may write under other keys, as it does to add a hook.
            for container in {id(each): each for each, _ in self._capture.outcome.places}.values():
                stack.callback(_put_back, container, dict(container))
            for container, key, value in self._attributes:
                put(container, key, value)
            stack.enter_context(self._conditions.imposed(self._module))
            stack.enter_context(self._random.rewound())
            yield


class _Earlier(torch.autograd.Function):
    """A source as forward read it. One that was written in place will be so again, as a copy."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, edit: Edit) -> Tensor:
        assert edit.old is not None
        return edit.old.detach() if edit.new is None else copy_of(edit.old)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Substitution(TorchFunctionMode):
    """Swaps tensors for their stand-ins, by id, as they enter torch's functions.

    `autograd.Function.apply` is not one of those, so the module is also given the stand-ins to
    hold. Putting its own tensors back is left to the caller.
    """

    def __init__(self, module: nn.Module, table: dict[int, Tensor]) -> None:
        super().__init__()
        self._table = table
        for attributes in map(vars, module.modules()):
            for holder in (attributes, *(attributes[name] for name in _torch.MODULE_REGISTRIES)):
                holder.update({name: table[id(v)] for name, v in holder.items() if id(v) in table})

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        table, kwargs = self._table, kwargs or {}
        if any(table.get(id(leaf), leaf) is not leaf for leaf in leaves((args, kwargs))):
            args, kwargs = map_leaves(lambda leaf: table.get(id(leaf), leaf), (args, kwargs))
        return func(*args, **kwargs)


def _put_back(container: dict[Any, Any], before: dict[Any, Any]) -> None:
    revert(container, before, changes_in(container, before))


def _leads_to(outputs: list[Tensor], reals: list[Tensor], stops: Iterable[GradientEdge]) -> bool:
    """Whether the history of `outputs` comes to one of `reals` other than through `stops`."""
    ends = {get_gradient_edge(each).node for each in reals if each.requires_grad}
    passed = {edge.node for edge in stops}
    return not (ends - passed).isdisjoint(nodes_behind((t.grad_fn for t in outputs), passed))


def _not_linear(step: Step, lineage: Lineage) -> str | None:
    """What keeps a custom backward from being known to be linear in its gradients.

    A later backward goes partly through the plan and partly through the second forward, and only a
    linear one adds up to eager's. Torch's own formulas all are.
    """
    gradients, zeros = set(step.tangents.values()), set()
    for call in step.backward:
        is_custom = call in lineage.custom_calls
        if is_custom and operators.may_draw(call.op, call.args, call.kwargs):
            return f"uses {call.label}"
        if makes_zeros(call):
            zeros.update(call.made)
        elif any(ref.buffer in gradients for ref in call.refs):
            if is_custom and not is_linear(call, gradients, zeros):
                return f"uses {call.label}"
            gradients.update(call.made)
        elif is_custom and not lineage.custom_results.isdisjoint(call.made):
            return "returns a gradient that does not depend on the one that it is given"
    return None
