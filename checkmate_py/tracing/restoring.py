"""Run a module for a trial, and leave its attributes and the random state as they were."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .tensors import with_history
from .tree import flatten, unflatten


@contextlib.contextmanager
def restored(module: nn.Module, generators: Iterable[torch.Generator] = ()) -> Iterator[list[Any]]:
    """Yields all that the module holds. The contents of its tensors are left to the caller."""
    tables = [vars(each) for each in module.modules()]
    registries = (table.get(name) for table in tables for name in _torch.MODULE_REGISTRIES)
    tables += [each for each in registries if isinstance(each, dict)]  # not TorchScript's
    values = [value for table in tables for value in table.values()]
    generators = [*generators, torch.default_generator, *torch.cuda.default_generators]
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        for table in tables:
            stack.callback(table.update, dict(table))
            stack.callback(table.clear)
        for generator in generators + [
            each for each in values if isinstance(each, torch.Generator)
        ]:
            stack.callback(generator.set_state, generator.get_state())
        yield values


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
