"""All that a forward call leaves behind, and how to leave the same from a step's outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..guards.probes import MISSING
from ..guards.undoing import Effect, put
from ..ir import Ref
from ..ir.sizes import SYMBOLIC, Sizes, expression
from ..tracing.results import Wanted, only, parts
from ..tracing.tree import flatten, loss_of, objects_in, unflatten
from .existing import Existing
from .lineage import Lineage, hidden_bases
from .recorder import Recorder

_EMPTY = ()  # there is only one, so it says nothing of where it came from


class Outcome:
    """The result, the attributes that forward sets, and the new values of inputs that it edits.

    `tensors` are the step's outputs, those that require grad first. `expected` lists the ones
    that should get a gradient: the result's `loss` if it has one, else all of the result.
    A tensor of which several are views is among them too, as `lineage` needs it.
    `places` has the container and the key of each attribute. Of the result, only the `wanted` parts
    count. `names` says which part each output is in, if it is in one.

    An object that forward made is made anew for each call. One that is `existing` is handed on
    itself, and is listed in `kept`. Forward ran on copies of its `arguments`, and each of those
    stands for the object at the same place in a later call.
    """

    def __init__(
        self,
        recorder: Recorder,
        result: Any,
        effects: list[Effect],
        edited: dict[int, Tensor],
        arguments: list[Any],
        existing: Existing,
        wanted: Wanted | None = None,
    ) -> None:
        result, self._wanted = only(result, wanted), wanted
        places = {id(each): place for place, each in enumerate(arguments) if each is not _EMPTY}

        def is_whole(value: Any) -> bool:
            return id(value) in places or value in existing

        self.places = [(effect.container, effect.key) for effect in effects]
        self._edited = list(edited)
        values = [effect.value for effect in effects]
        found, self.spec = flatten((result, values, list(edited.values())), is_whole)
        found = [recorder.stand_in(leaf) for leaf in found]
        sources = {id(fake): index for index, fake in enumerate(recorder.fakes)}
        made = {
            id(each): each for each in found if torch.is_tensor(each) and id(each) not in sources
        }
        tracked = [each for each in made.values() if each.requires_grad]
        if any(each.is_leaf for each in tracked):
            raise recorder.refuse(
                "forward hands on a tensor that it has made a leaf, whose .grad would stay empty",
                "Make that tensor outside forward, and pass it in.",
            )
        hidden = hidden_bases(tracked, sources)
        self.tensors = [*tracked, *hidden, *(t for t in made.values() if not t.requires_grad)]
        self.lineage = Lineage([*tracked, *hidden], recorder)
        self.refs: tuple[Ref, ...] = tuple(map(recorder.ref, self.tensors))
        self.differentiable = sum(tensor.requires_grad for tensor in self.tensors)
        outputs = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self._leaves = [
            ("output", outputs[id(leaf)]) if id(leaf) in outputs
            else ("source", sources[id(leaf)]) if id(leaf) in sources
            else ("number", expression(leaf)) if isinstance(leaf, SYMBOLIC)
            else ("argument", places[id(leaf)]) if id(leaf) in places
            else ("kept", leaf)
            for leaf in found
        ]  # fmt: skip
        self.kept = [which for kind, which in self._leaves if kind == "kept"]
        self._holds_arguments = any(kind == "argument" for kind, _ in self._leaves)

        def differentiable_in(value: Any) -> tuple[int, ...]:
            inside = flatten(value, is_whole)[0]
            indices = {outputs.get(id(leaf), len(outputs)) for leaf in inside}
            return tuple(sorted(index for index in indices if index < self.differentiable))

        self.expected = (
            differentiable_in(loss_of(result))
            or differentiable_in(result)
            or tuple(range(len(tracked)))
        )
        named = {} if is_whole(result) else parts(result)
        homes = {
            id(leaf): key for key in reversed(named) for leaf in flatten(named[key], is_whole)[0]
        }
        self.names = tuple(homes.get(id(tensor)) for tensor in self.tensors)

    def outputs_in(
        self, result: Any, sources: Sequence[Tensor], arguments: list[Any]
    ) -> dict[int, Tensor] | None:
        """The step's outputs, by index, among what a real forward has just left behind.

        It is None if that forward left another number of tensors.
        """
        whole = set(map(id, self.kept + arguments))
        values = [container.get(key, MISSING) for container, key in self.places]
        left = only(result, self._wanted), values, [sources[source] for source in self._edited]
        found = list(filter(torch.is_tensor, flatten(left, lambda each: id(each) in whole)[0]))
        roles = [(kind, which) for kind, which in self._leaves if kind in ("output", "source")]
        if len(found) != len(roles):
            return None
        pairs = zip(roles, found, strict=True)
        outputs = {which: tensor for (kind, which), tensor in pairs if kind == "output"}
        for view, base in self.lineage.bases.items():
            if not base.is_source:
                outputs.setdefault(base.place, _torch.base_of(outputs[view]))
        return outputs

    def deliver(
        self, outputs: Sequence[Tensor], sources: Sequence[Tensor], sizes: Sizes, call: Any = None
    ) -> Any:
        """Repeat forward's effects, and return its result. `call` is `(args, kwargs)`."""
        arguments = objects_in(call) if self._holds_arguments else []
        found = [
            outputs[which] if kind == "output" else sources[which] if kind == "source"
            else sizes(which) if kind == "number" else arguments[which] if kind == "argument"
            else which
            for kind, which in self._leaves
        ]  # fmt: skip
        result, values, edited = unflatten(self.spec, found)
        for (container, key), value in zip(self.places, values, strict=True):
            put(container, key, value)
        for source, value in zip(self._edited, edited, strict=True):
            sources[source].copy_(value)
        return result
