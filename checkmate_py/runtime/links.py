"""Give a graph's outputs the places in autograd's graph that eager gives them.

Where one output is computed from another, as a loss is from logits, a *link* leads from the first
to the second. A plan's backward never makes the gradient that would pass along it, so a link is
idle until someone asks for that gradient: by a hook, `retain_grad()` or `autograd.grad`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _torch
from ..capture.lineage import Lineage
from ..tracing.patching import Patches


class Owner(Protocol):
    """The forward that made some outputs.

    Attributes:
        hooked: The outputs whose gradient a hook or `retain_grad()` waits for.
        asked: Those whose gradient a backward has been asked to return or to store.
    """

    hooked: set[int]
    asked: set[int]

    def parents_gradients(self, index: int, gradient: Tensor) -> Sequence[Tensor | None] | None:
        """What output `index` hands to each of its parents, or None while the links are idle."""


def linked(
    owner: Owner, lineage: Lineage, outputs: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Tensor]:
    """`outputs`, which all come from one node, as eager would have related them."""
    found = list(outputs)
    for index, parents in lineage.parents.items():
        base, own = lineage.bases.get(index), outputs[index]
        viewed = None
        if base is not None:
            viewed = (sources if base.is_source else found)[base.place] if base.is_editable else own
        found[index] = _apply_link(owner, index, [viewed], own, *map(found.__getitem__, parents))
        if base is not None and base.is_editable:
            _torch.make_ordinary_view(found[index])
    _PATCHES.hold(owner)
    return found


def release(owner: Owner) -> None:
    """No backward can come any more."""
    _PATCHES.release(owner)


class _Link(torch.autograd.Function):
    """The autograd node that leads from an output to those that it is computed from."""

    @staticmethod
    def forward(ctx: Any, owner: Owner, index: int, box: Any, own: Tensor, *parents: Any) -> Tensor:
        ctx.owner, ctx.output_index, ctx.parents = owner, index, len(parents)
        ctx.set_materialize_grads(False)
        if (viewed := box[0]) is None:
            return own.detach()
        if viewed is own:  # autograd forbids editing it
            return own.view_as(own)
        return viewed.as_strided(own.shape, own.stride(), own.storage_offset())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        handed = None
        if gradient is not None and ctx.parents:
            handed = ctx.owner.parents_gradients(ctx.output_index, gradient)
        return None, None, None, gradient, *(handed or [None] * ctx.parents)


_apply_link = _torch.bare_apply(_Link)


def _outputs_of(node: Any, number: int | None) -> tuple[Owner | None, Sequence[int]]:
    """Which outputs of which forward an edge, or with no `number` a node, stands for."""
    known = vars(node) if isinstance(node, BackwardCFunction) else {}
    if "output_index" in known:
        return known["owner"], [known["output_index"]]
    if "output_count" in known:
        return known["owner"], range(known["output_count"]) if number is None else [number]
    return None, ()


def _note_hook(node: Any, number: int | None) -> None:
    owner, indices = _outputs_of(node, number)
    if owner is not None:
        owner.hooked.update(indices)


def _hook_tensor(register: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.function_modes_off():
        _note_hook(tensor.grad_fn, tensor.output_nr)
    return register(tensor, *args, **kwargs)


def _hook_node(register: Callable[..., Any], node: Any, /, *args: Any) -> Any:
    _note_hook(node, None)
    return register(node, *args)


def _run_backward(engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`args` are the roots, their gradients, `retain_graph`, `create_graph` and the inputs."""
    with _torch.function_modes_off():
        for each in args[4]:
            node = each.grad_fn if isinstance(each, Tensor) else each.node
            owner, indices = _outputs_of(node, each.output_nr)
            if owner is not None:
                owner.asked.update(indices)
    return engine(*args, **kwargs)


_PATCHES = Patches(
    (Tensor, "register_hook", _hook_tensor),
    (Tensor, "retain_grad", _hook_tensor),
    (BackwardCFunction, "register_hook", _hook_node),
    (BackwardCFunction, "register_prehook", _hook_node),
    (torch.autograd, _torch.ENGINE_CALL, _run_backward),
)
