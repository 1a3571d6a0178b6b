"""All that a region reads besides its inputs: random state, autocast, switches, buffers and modes.

A rerun finds these as the first run found them, and leaves them as it found them itself. So
BatchNorm's statistics move once, and dropout draws the same mask.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..ir import leaves, operators, switches
from ..tracing.refusal import refusal
from ..tracing.tensors import has_storage, whole_storage
from .edits import EditWatcher, UnseenEdits, before_edit, check_unedited, protect

_PARAMETERS, _BUFFERS, _ = _torch.MODULE_REGISTRIES


class Surroundings(EditWatcher):
    """Notes what a region reads besides its inputs, so that a rerun finds the same. Enter it for
    the first run, and `restored()` for a rerun. `inputs` are storages to skip."""

    def __init__(self, modules: list[nn.Module], inputs: set[int], replay_random: bool) -> None:
        super().__init__()
        self._known, self.unseen = set(inputs), UnseenEdits()
        self._read: dict[int, _Read] = {}
        self._bindings = list(_bindings(modules))
        self._replay_random = replay_random
        self._random: dict[torch.Generator, Tensor] = {}
        self._switches = switches.read()
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in _device_types()
        }
        self._note_generator(torch.default_generator)
        if torch.cuda.is_initialized():
            self._note_generator(torch.cuda.default_generators[torch.cuda.current_device()])
        for _, _, value in self._bindings:
            if has_storage(value):
                self._note_tensor(value)

    def _note_generator(self, generator: torch.Generator) -> None:
        if self._replay_random and generator not in self._random:
            self._random[generator] = generator.get_state()

    def _note_tensor(self, tensor: Tensor) -> None:
        storage = _torch.storage_id(tensor)
        if storage not in self._read:
            self._known.add(storage)
            self._read[storage] = _Read(tensor)
            self.unseen.add(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(op, "__name__", "") == "_cudnn_rnn.default" and _has_dropout(op, args, kwargs):
            raise refusal(
                "a region runs a cuDNN RNN with dropout, whose masks cannot be drawn again",
                "Leave that layer out of the region.",
            )
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, torch.Generator):
                self._note_generator(leaf)
            elif has_storage(leaf):
                if leaf.is_cuda and torch.cuda.is_initialized():
                    self._note_generator(operators.default_generator(leaf.device))
                if _torch.storage_id(leaf) not in self._known:
                    self._note_tensor(leaf)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self._known.update(map(_torch.storage_id, filter(has_storage, leaves(result))))
        return result

    def rewinds(self, tensor: Tensor) -> bool:
        """Whether `tensor` will have other contents once `restored()` is left."""
        read = self._read.get(_torch.storage_id(tensor)) if has_storage(tensor) else None
        return read is not None and read.contents is not None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(switches.set_to(self._switches))
            for read in list(self._read.values()):
                read.rewind(stack)
            for generator, state in list(self._random.items()):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for holder, name, value in self._bindings:
                stack.callback(holder.__setitem__, name, holder.get(name))
                holder[name] = _alias(value)
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


class _Read:
    """A tensor from outside, and its `contents` when first read if it has since been edited."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, _torch.version(tensor)
        self.contents: Tensor | None = None
        protect(tensor, self)

    def keep_copy(self, contents: Tensor) -> None:
        self.contents = contents

    def rewind(self, stack: contextlib.ExitStack) -> None:
        if self.contents is None:
            check_unedited(self.tensor, self.version)
            return
        flat = whole_storage(self.tensor).view(self.contents.dtype)
        stack.enter_context(_torch.versions_preserved([self.tensor]))
        stack.callback(_overwrite, flat, flat.clone())
        _overwrite(flat, self.contents)


def _has_dropout(op: Any, args: Any, kwargs: Any) -> bool:
    return all(operators.argument(op, args, kwargs or {}, name) for name in ("dropout", "train"))


def _overwrite(flat: Tensor, contents: Tensor) -> None:
    before_edit(flat)
    flat[: len(contents)].copy_(contents)  # an observer's buffer grows on its first call


def _bindings(modules: Iterable[nn.Module]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """What may be set anew before backward: by forward, `eval()` or `functional_call`."""
    for module in modules:
        attributes = vars(module)
        if "training" in attributes:
            yield attributes, "training", module.training
        for registry in (attributes[_PARAMETERS], attributes[_BUFFERS]):
            for name, value in registry.items():
                # A subclass, such as a sharded weight, is swapped by hooks that run again.
                if value is None or has_storage(value):
                    yield registry, name, _alias(value)


def _alias(value: Any) -> Any:
    """A buffer under another name, which `buffer.data = ...` does not reach."""
    plain = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
    return value.detach() if plain and not value.requires_grad else value


def _device_types() -> set[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = {"cpu", "cuda", accelerator.type if accelerator else "cpu"}
    return set(filter(torch.amp.is_autocast_available, kinds))
