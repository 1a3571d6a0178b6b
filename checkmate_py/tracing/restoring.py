"""Run a module for a trial, and leave its attributes and the random state as they were."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _torch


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
