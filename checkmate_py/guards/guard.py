"""Decide whether a capture holds for a call, and fetch the tensors that its step reads."""

import copy
from collections import Counter
from collections.abc import Hashable, Sequence
from operator import call, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..costs import threads
from ..ir import descriptions, switches
from ..tracing.tree import Spec, flatten
from .questions import Answers
from .shapes import Geometry
from .state import Watcher

_SETTINGS = (
    "a kernel switch", "autocast", "the default dtype", "the thread count", "an attention switch",
    "global hooks", "what may be rerun", "a setting of the CUDA allocator",
    "the calling thread, under cudnn.benchmark,",
)  # fmt: skip


class Invocation(NamedTuple):
    """One call of the module, taken apart. `answers` has what guards have asked of its values."""

    tensors: list[Tensor]
    spec: Spec
    traits: list[tuple[Any, ...]]
    geometry: Geometry
    settings: tuple[Any, ...]
    answers: dict[Hashable, bool]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Invocation":
        tensors, spec = flatten((args, kwargs))
        traits = [(*_traits(each), has_extras(each)) for each in tensors]
        return cls(tensors, spec, traits, tuple(map(_geometry, tensors)), _settings(), {})

    @property
    def switches(self) -> switches.Switches:
        return self.settings[0]


def has_extras(tensor: Tensor) -> bool:
    """Whether it has Python attributes or a class of its own, which its fake would lack."""
    kind = type(tensor)
    if kind is _torch.FakeTensor:
        return False
    if kind is not Tensor and kind is not torch.nn.Parameter:
        return True
    return bool(vars(tensor) and _torch.own_attributes(tensor))


def _traits(tensor: Tensor) -> tuple[Any, ...]:
    kind = _torch.is_plain_tensor(tensor), tensor.layout, tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.device, tensor.requires_grad, tensor.dim(), kind


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return (tuple(tensor.shape), tensor.stride()) if dense else ((), ())


def _settings() -> tuple[Any, ...]:
    autocast = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    ]
    return (
        switches.read(),
        autocast,
        torch.get_default_dtype(),
        torch.get_num_threads(),
        _torch.attention_switches(),
        _torch.global_module_hooks(),
        len(descriptions.allowed),
        _torch.allocator_settings_text(),
        _torch.blas_workspace_settings(),
        torch.backends.cudnn.benchmark and torch.cuda.is_initialized() and threads.token(),
    )


class Guard:
    """Checks that a capture holds for a call. It accepts any geometry: `Shapes` judges that.

    The candidates for a step's sources are the call's tensors, then those that the module holds
    now, then any constants that forward got from where no watcher sees.
    """

    def __init__(
        self,
        example: Invocation,
        watchers: Sequence[Watcher],
        reals: Sequence[Tensor],
        reads_offsets: bool,
        answers: Answers,
    ) -> None:
        self._call, self._answers = example._replace(tensors=[]), answers
        self._states = [watcher.guard for watcher in watchers if watcher.guard.dicts]
        slots = [slot for watcher in watchers for slot in watcher.slots]
        self._reads = [slot.read for slot in slots]
        held = [slot.expected for slot in slots]
        known = set(map(id, example.tensors + held))
        self._constants = [real for real in reals if id(real) not in known]
        held += self._constants
        self._labels = [slot.label for slot in slots]
        self._labels += ["a tensor that forward reads"] * len(self._constants)
        self._metadata = list(map(_metadata, held))
        self._quick_check = _torch.same_metadata_check(held)
        candidates = example.tensors + held
        firsts: dict[int, int] = {}
        self._firsts = [firsts.setdefault(id(each), i) for i, each in enumerate(candidates)]
        self._distinct = len(firsts)
        self._picks = [firsts[id(real)] for real in reals]
        self._offsets = [real.storage_offset() for real in reals] if reads_offsets else None

    def moved_to(self, watcher: Watcher) -> "Guard":
        """This guard for another module, of which `watcher` has seen the same reads."""
        moved = copy.copy(self)
        moved._states = [watcher.guard, *self._states[1:]]
        moved._reads = [slot.read for slot in watcher.slots]
        return moved

    def sources(self, invocation: Invocation) -> list[Tensor] | str:
        """The step's sources for this call, or else the name of what has changed."""
        expected = self._call
        if invocation.spec != expected.spec:
            return "an argument that is not a tensor"
        if invocation.traits != expected.traits:
            if [each[:-1] for each in invocation.traits] == [each[:-1] for each in expected.traits]:
                return "an input's class or Python attributes"
            return "an input's dtype, device, rank or requires_grad"
        if invocation.settings != expected.settings:
            pairs = zip(_SETTINGS, invocation.settings, expected.settings, strict=True)
            return next(name for name, now, then in pairs if now != then)
        for state in self._states:
            if change := state.change():
                return change
        held = [*map(call, self._reads), *self._constants]
        if not self._quick_check(*held):
            for label, tensor, metadata in zip(self._labels, held, self._metadata, strict=True):
                if _metadata(tensor) != metadata:
                    return label
        candidates = invocation.tensors + held
        if len(set(map(id, candidates))) != self._distinct or not all(
            map(is_, candidates, map(candidates.__getitem__, self._firsts))
        ):
            return "which inputs or weights are one tensor"
        sources = list(map(candidates.__getitem__, self._picks))
        if self._offsets and self._offsets != [source.storage_offset() for source in sources]:
            return "a tensor's storage offset"
        if self._answers.differ(invocation.geometry, sources, invocation.answers):
            return "whether the batch is padded or packed"
        return sources


def _metadata(value: Any) -> Any:
    return (_traits(value), _geometry(value)) if isinstance(value, Tensor) else None


def volatile_sources(sources: Sequence[Tensor], written: frozenset[int]) -> frozenset[int]:
    """The `written` sources, and any that share a storage with one of them."""
    if not written:
        return written
    storages = list(map(_torch.storage_id, sources))
    if len(set(storages)) == len(storages):
        return written
    shared = Counter(storages[index] for index in written)
    return frozenset(index for index, storage in enumerate(storages) if storage in shared)
