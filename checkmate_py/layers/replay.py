"""Run a layer's own forward again, for a backward that only eager's autograd can serve.

That is one with `create_graph=True` or under autocast, one after a weight was given new data, or
one whose gradients arrive in a form that has no graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .. import _torch
from ..capture.uses import cached_cast, taken_apart
from ..guards.guard import Invocation
from ..ir import switches
from ..tracing.refusal import refusal
from ..tracing.tree import Spec, unflatten
from ..tracing.writes import with_data
from .programs import LayerProgram


class CallForm(NamedTuple):
    """A call without its tensors. `sources` has the number of each among the distinct ones."""

    spec: Spec
    settings: tuple[Any, ...]
    sources: list[int]

    @classmethod
    def of(cls, invocation: Invocation) -> "CallForm":
        ids = list(map(id, invocation.tensors))
        return cls(invocation.spec, invocation.settings, [*map([*dict.fromkeys(ids)].index, ids)])


class LayerReplay:
    """What a second forward needs to know of the first, which has yet to run. It has no tensor."""

    def __init__(self, module: nn.Module, form: CallForm, program: LayerProgram) -> None:
        self._module, self._program = module, program
        self._spec, self._settings, self._sources = form
        self._modes, self._caches = _torch.function_mode_stack(), torch.is_autocast_cache_enabled()
        self._states = [each.clone_state() for each in program.drawn_from]

    def run(
        self,
        sources: list[Tensor],
        gradients: Sequence[Tensor | None],
        guard: Callable[[Invocation], list[Tensor] | str],
        assigned: list[tuple[Tensor, Tensor]],
    ) -> list[tuple[int, Tensor | None]]:
        """The source and the gradient of each use, in the order in which eager adds them up.

        `assigned` has each weight that has been given new data, with what forward read of it.
        """
        program, create_graph = self._program, torch.is_grad_enabled()
        arguments: list[Any] = []
        with self._as_at_first(), with_data(assigned):
            # Backward must end at an alias, since one input may be computed from another.
            sources = [each if each.is_leaf else _torch.aten.alias(each) for each in sources]
            args, kwargs = unflatten(self._spec, [sources[i] for i in self._sources], arguments)
            found = guard(Invocation.of(args, kwargs))
            if isinstance(found, str) or list(map(id, found)) != list(map(id, sources)):
                change = found if isinstance(found, str) else "a weight"
                raise refusal(
                    f"a layer's forward must run again in backward, but {change} has changed",
                    "Change it after backward.",
                )
            with with_data([(sources[each], sources[each].clone()) for each in program.moved]):
                result = self._module.forward(*args, **kwargs)
            outputs = program.outcome.outputs_in(result, sources, arguments)
            assert outputs is not None
            ends = {
                use: cached_cast(sources[use]) if use in program.casts else sources[use]
                for use in dict.fromkeys(program.uses)
            }
            edges = {use: get_gradient_edge(end) for use, end in ends.items()}
        given = {place: each for place, each in enumerate(gradients) if each is not None}
        roots = [get_gradient_edge(outputs[place]) for place in given]
        del result, outputs
        uses: list[tuple[int, Tensor | None]] = []
        with ExitStack() as stack:
            for edge in edges.values():  # a leaf's hooks run when the chain hands its gradient over
                hooks = getattr(getattr(edge.node, "variable", None), "_backward_hooks", None) or {}
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
            stack.enter_context(taken_apart(roots, edges, lambda *use: uses.append(use)))
            options = {"create_graph": create_graph, "allow_unused": True}
            torch.autograd.grad(roots, list(edges.values()), list(given.values()), **options)
        return uses

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        kernel_switches, autocast, _, _, attention, *_ = self._settings
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(_torch.batching_off())
            stack.enter_context(switches.set_to(kernel_switches))
            stack.callback(_torch.set_attention_switches, _torch.attention_switches())
            _torch.set_attention_switches(attention)
            stack.enter_context(_torch.function_modes_set_to(self._modes))
            for kind, dtype in zip(("cpu", "cuda"), autocast, strict=True):
                if dtype or torch.is_autocast_enabled(kind):
                    stack.enter_context(
                        torch.autocast(kind, dtype or None, bool(dtype), self._caches)
                    )
            for generator, state in zip(self._program.drawn_from, self._states, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state.get_state())
            yield
