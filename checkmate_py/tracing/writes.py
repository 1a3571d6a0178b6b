"""Notice writes, between forward and backward, that autograd's version counters miss.

A rerun needs a tensor as forward read it. `.data` gives an alias with a counter of its own, NumPy
has none, and a fused optimizer moves none. So while a backward is awaited we note each new alias
and each optimizer's step, and we look for the aliases that were there before.
"""

import contextlib
import functools
import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch
from .patching import Announced, Patches
from .tensors import has_storage, witness_of

# Weights that were loaded from a file look just like NumPy's, and a copy of all would double them.
_MOST_COPIED_BYTES = 2**20
_MOST_COPIED_ON_A_GPU = 2**16  # enough for running statistics
_LEAST_DATA_SET_BYTES = 2**24
_ALIGNMENT = 64  # some kernels round differently at another one
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
# For a weight's storage: the most other tensors that a walk has found on it, and its aliases.
_aliases_found: "weakref.WeakKeyDictionary[UntypedStorage, tuple[int, list[Any]]]" = (
    weakref.WeakKeyDictionary()
)


class Original:
    """Tells whether `tensor` still holds what forward read. Its `copy`, if it has one, does.

    On the host a copy is in NumPy's memory. Like the tensor itself, it is outside the budget.
    """

    def __init__(self, tensor: Tensor, may_copy: bool = True) -> None:
        self.tensor, self._may_copy = tensor, may_copy
        self.copy: Tensor | None = None
        self.checksum: int | None = None
        self._aliases: list[tuple[Tensor, int]] = []

    def add_alias(self, alias: Tensor) -> None:
        self._aliases.append((witness_of(alias), _torch.version(alias)))

    def share(self, may_copy: bool = True) -> None:
        """From now on, code that counts no version may write it."""
        if self.copy is not None or self.is_edited():
            return
        is_cheap = self.tensor.is_cpu or self.tensor.nbytes <= _MOST_COPIED_ON_A_GPU
        if may_copy and self._may_copy and is_cheap:
            self.copy = copy_of(self.tensor)
        elif self.checksum is None:
            self.checksum = _checksum(self.tensor)

    def has_moved_alias(self) -> bool:
        return any(_torch.version(alias) != version for alias, version in self._aliases)

    def is_edited(self) -> bool:
        with _torch.modes_off(), _torch.function_modes_off():
            if self.copy is not None:
                return not have_same_bits(self.copy, self.tensor)
            if self.has_moved_alias():
                return True
            return self.checksum is not None and self.checksum != _checksum(self.tensor)


def _words(tensor: Tensor, widens: bool = False) -> Tensor:
    """The tensor's bits as integers, each element once."""
    size, start = tensor.element_size(), tensor.storage_offset() * tensor.element_size()
    axes = [(n, step * size) for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    axes = [(n if step else min(n, 1), step) for n, step in axes]
    if widens and tensor.is_contiguous():
        axes, size = [], tensor.nbytes
    word = next(each for each in _WORDS if not (size % each or start % each))
    shape, stride = [n for n, _ in axes], [step // word for _, step in axes]
    words = torch.empty(0, dtype=_WORDS[word], device=tensor.device)
    return words.set_(tensor.untyped_storage(), start // word, [*shape, size // word], [*stride, 1])


def _checksum(tensor: Tensor) -> int:
    """Of the sums by rows and by columns, so that it changes when elements trade places."""
    words = _words(tensor, widens=True)
    if words.dim() > 1:
        parts = [
            words.sum(dim=axis, dtype=words.dtype) for axis in (0, tuple(range(1, words.dim())))
        ]
    else:
        width = math.isqrt(len(words)) | 1
        table, rest = words[: len(words) // width * width], words[len(words) // width * width :]
        parts = [rest, *(table.view(-1, width).sum(axis, dtype=words.dtype) for axis in (0, 1))]
    return hash(tuple(number for each in parts for number in each.flatten().tolist()))


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    layouts = [(t.dtype, t.device, t.shape, t.stride()) for t in (first, second)]
    if layouts[0] != layouts[1]:
        return False
    return is_same_place(first, second) or torch.equal(_words(first), _words(second))


def copy_of(tensor: Tensor) -> Tensor:
    """On the host it has the same strides, and the pages between its elements are not touched."""
    if not tensor.is_cpu:
        return tensor.detach().clone()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    nbytes = (1 + sum((n - 1) * step for n, step in steps)) * tensor.element_size()
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = tensor.storage_offset() * tensor.element_size()
    if not tensor.untyped_storage().resizable():  # torch has not aligned it
        start += tensor.untyped_storage().data_ptr()
    skipped = (start - memory.ctypes.data) % _ALIGNMENT
    storage = torch.from_numpy(memory[skipped : skipped + nbytes]).untyped_storage()
    copy = torch.empty(0, dtype=tensor.dtype, device="cpu")
    copy.set_(storage, 0, tensor.shape, tensor.stride())
    _words(copy).copy_(_words(tensor))
    _torch.copy_lazy_signs(tensor, copy)
    return copy


def is_slice_of_data_set(tensor: Tensor) -> bool:
    """Whether its storage is too large to be copied for its sake."""
    return tensor.untyped_storage().nbytes() > max(2 * tensor.nbytes, _LEAST_DATA_SET_BYTES)


class EarlierAliases:
    """Finds, for one forward, the tensors that could already be written unseen.

    Only a walk over all of Python's objects finds the aliases of a weight. So it is made at most
    once for a forward, and only if more tensors refer to the weight than at any earlier walk.
    """

    def original(
        self,
        tensor: Tensor,
        is_weight: bool,
        whole: Callable[[UntypedStorage], Tensor] | None = None,
    ) -> Original | None:
        """None if `tensor` is safe for now. `whole` turns a storage into the tensor to watch."""
        storage = tensor.untyped_storage()
        is_foreign = not storage.resizable() and tensor.is_cpu
        others = _torch.use_count(storage) - 1
        if others and _torch.base_of(tensor) is not tensor:
            others -= 1
        aliases = (
            self._aliases(tensor, storage, others) if others and _torch.is_weight(tensor) else []
        )
        if others and not is_weight and tensor.is_cpu and not tensor.requires_grad:
            # A copy costs less than a walk at every step, unless this is a slice of a data set.
            is_foreign |= not is_slice_of_data_set(tensor)
        if not (is_foreign or aliases) or not tensor.numel():
            return None
        with _torch.modes_off(), _torch.function_modes_off():
            original = Original(whole(storage) if whole else tensor.detach())
            for each in aliases:
                original.add_alias(each)
            if is_foreign:
                original.share(not is_weight or original.tensor.nbytes <= _MOST_COPIED_BYTES)
        return original

    def _aliases(self, tensor: Tensor, storage: UntypedStorage, others: int) -> list[Tensor]:
        weight = _torch.base_of(tensor)
        counted, known = _aliases_found.get(storage, (0, []))
        aliases = [alias for each in known if (alias := each()) is not None]
        if others > counted or len(aliases) < len(known):
            found = self._tensors.get(_torch.key_of(storage), ())
            aliases = _counted_apart(weight, [a for each in found if (a := each()) is not None])
            _aliases_found[storage] = max(others, counted), list(map(weakref.ref, aliases))
        return aliases

    @functools.cached_property
    def _tensors(self) -> dict[int, list[weakref.ref[Tensor]]]:
        found = defaultdict(list)
        with _torch.function_modes_off():
            for each in gc.get_objects():
                if type(each) is Tensor and _torch.is_ordinary(each) and each.numel():
                    found[_torch.storage_id(each)].append(weakref.ref(each))
        return found


def _counted_apart(weight: Tensor, aliases: list[Tensor]) -> list[Tensor]:
    """Those whose version does not move with the weight's, as that of a view does."""
    if weight.is_inference():
        return []
    before = _torch.versions(aliases)
    with _torch.versions_preserved([weight]):
        torch.autograd.graph.increment_version(weight)
        pairs = zip(aliases, before, strict=True)
        return [each for each, version in pairs if _torch.version(each) == version]


class WriteListener(Protocol):
    """A forward that awaits its backward, and must be told of writes to what it has read."""

    def originals(self, tensor: Tensor) -> Iterable[Original]:
        """Those of all that it may need of the storage under `tensor`."""

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        """`tensor.data = data` comes next."""

    def after_step(self, storage_ids: Set[int]) -> None:
        """An optimizer has written these weights, perhaps without moving their versions."""


def is_same_place(tensor: Tensor, data: Any) -> bool:
    """Whether `tensor.data = data` changes nothing, as in `module.to` on its own device."""
    return isinstance(data, Tensor) and _torch.is_ordinary(data) and _place(tensor) == _place(data)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _torch.storage_id(tensor), tensor.dtype, geometry


@contextlib.contextmanager
def with_data(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """For a while, give the first tensor of each pair the data of the second. Nobody is told."""

    def assign(rows: Sequence[tuple[Tensor, Tensor]]) -> None:
        with _torch.modes_off(), _torch.function_modes_off():
            for tensor, data in rows:
                _torch.DATA.__set__(tensor, data)

    with _torch.modes_off(), _torch.function_modes_off():
        now = [(tensor, tensor.detach()) for tensor, _ in pairs]
    try:
        assign(pairs)
        yield
    finally:
        assign(now)


def _originals(tensor: Tensor | None) -> Iterator[Original]:
    if tensor is None:
        return
    is_signed = (tensor.is_conj() or tensor.is_neg()) and has_storage(tensor)
    if (is_signed or _torch.is_ordinary(tensor)) and tensor.numel():
        for listener in _PATCHES.owners():
            yield from listener.originals(tensor)


class _Shared(Announced):
    """Announces a method that hands a tensor's memory to code that counts no version."""

    def announce(self, tensor: Tensor) -> None:
        before_write([tensor])


class _Data(Announced):
    """Announces each alias that `.data` gives, and each assignment to it."""

    @torch.compiler.disable
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        alias = self.__wrapped__.__get__(tensor, owner)
        if tensor is not None:
            with _torch.modes_off(), _torch.function_modes_off():
                for each in _originals(tensor):
                    each.add_alias(alias)
        return alias

    @torch.compiler.disable
    def __set__(self, tensor: Tensor, data: Any) -> None:
        if (make_real := getattr(type(data), "make_real", None)) is not None:  # it is deferred
            make_real(data, "an assignment to .data")
        with _torch.modes_off(), _torch.function_modes_off():
            if _torch.is_ordinary(tensor) and not torch.nn.parameter.is_lazy(tensor):
                for listener in _PATCHES.owners():
                    listener.before_assignment(tensor, data)
        self.__wrapped__.__set__(tensor, data)


def before_write(tensors: Iterable[Tensor | None]) -> None:
    """Say that these may be written from now on by code that moves no version."""
    with _torch.modes_off(), _torch.function_modes_off():
        for tensor in tensors:
            for each in _originals(tensor):
                each.share()


def _normalize(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In training, a norm moves its running statistics."""
    if len(args) > 5 and args[5]:
        before_write(args[3:5])
    return function(*args, **kwargs)


_OF_NORMS = Patches((torch, "batch_norm", _normalize), (torch, "instance_norm", _normalize))
_PATCHES = Patches(
    (Tensor, "data", _Data), (Tensor, "numpy", _Shared), (Tensor, "__dlpack__", _Shared)
)


def listen(listener: WriteListener, reads_statistics: bool) -> None:
    """Until `stop_listening`, or for as long as `listener` lives.

    One that `reads_statistics`, as a norm in eval mode does, is also told of norms in training.
    """
    if reads_statistics:
        _OF_NORMS.hold(listener)
    _watch_optimizers()
    _PATCHES.hold(listener)


def has_listeners() -> bool:
    return bool(_PATCHES.owners())


def stop_listening(listener: WriteListener) -> None:
    _OF_NORMS.release(listener)
    _PATCHES.release(listener)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not (listeners := _PATCHES.owners()):
        return
    weights = (each for group in optimizer.param_groups for each in group["params"])
    stepped = (each for each in weights if each.grad is not None)
    if storage_ids := set(map(_torch.storage_id, filter(_torch.is_ordinary, stepped))):
        for listener in listeners:
            listener.after_step(storage_ids)
