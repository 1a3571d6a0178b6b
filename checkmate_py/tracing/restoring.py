"""Run a module for a trial, and leave its attributes and the random state as they were."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..ir import streams
from .tensors import with_history
from .tree import flatten, unflatten


@contextlib.contextmanager
def restored(module: nn.Module, generators: Iterable[torch.Generator] = ()) -> Iterator[list[Any]]:
    """For a run that draws the step's own numbers from `generators`. It yields all that the module
    holds."""
    with contextlib.ExitStack() as stack:
        values = _restore_attributes(module, stack)
        for generator in (*generators, *_generators_among(values)):
            stack.callback(generator.set_state, generator.get_state())
        yield values


@contextlib.contextmanager
def untouched(
    module: nn.Module, generators: Iterable[torch.Generator] = (), real: bool = True
) -> Iterator[None]:
    """For a run whose numbers do not matter. Operators on `real` tensors draw from copies.

    Whatever else forward does to a generator is undone only if no other thread can have drawn.
    """
    with contextlib.ExitStack() as stack:
        own = [*generators, *_generators_among(_restore_attributes(module, stack))]
        stack.callback(streams.Bookmark(own).rewind_if_alone)
        if real:
            stack.enter_context(streams.on_copies(own))
        yield


def _generators_among(values: list[Any]) -> list[torch.Generator]:
    return [each for each in values if isinstance(each, torch.Generator)]


def _restore_attributes(module: nn.Module, stack: contextlib.ExitStack) -> list[Any]:
    """Returns their values. The contents of the module's tensors are left to the caller."""
    tables = [vars(each) for each in module.modules()]
    names = *_torch.MODULE_REGISTRIES, *_torch.MODULE_HOOKS  # Transformers adds hooks on first use
    registries = (table.get(name) for table in tables for name in names)
    tables += [each for each in registries if isinstance(each, dict)]  # not TorchScript's
    stack.callback(torch.clear_autocast_cache)
    for table in tables:
        stack.callback(table.update, dict(table))
        stack.callback(table.clear)
    return [value for table in tables for value in table.values()]


def fresh_call(args: Any, kwargs: Any) -> Any:
    """The call on copies, which forward may edit and backward may give gradients.

    They keep all that forward could tell them apart by: strides, shared storage and attributes.
    """
    copies: dict[int, Tensor] = {}
    storages: dict[Any, Any] = {}

    def fresh(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in copies:
            twin = copy.deepcopy(value.detach(), storages)
            if value.is_leaf:
                twin.requires_grad_(value.requires_grad)
            else:
                twin = with_history(twin)
            copies[id(value)] = twin
            vars(twin).update({name: fresh(each) for name, each in vars(value).items()})
        return copies[id(value)]

    tensors, spec = flatten((args, kwargs))
    return unflatten(spec, list(map(fresh, tensors)))
