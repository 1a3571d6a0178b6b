"""The memory that a call takes, learnt by watching it the first time that its kernel is met.

`costs/store.py` keeps what is learnt. Until then its results are foreseen on meta tensors,
and its workspace is guessed generously.
"""

import gc
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..costs import allocator, data, estimate, memory, rates, threads
from ..costs.kernel import indexed
from ..costs.rates import Work
from ..ir import draws, leaves, map_leaves, operators, tensors_in
from ..ir.sizes import layout_of
from ..ir.step import argument
from .keys import plain
from .traits import Traits

_CPU = torch.device("cpu")
_WRAPPED_NUMBERS_BYTES = 64  # Python's numbers reach a kernel as small tensors
_TRANSPOSING_BYTES = 60 * 60 * 16  # a transposed copy that is large enough goes through a buffer
_MOST_SCORES, _SCORE_BYTES = 256 * 512, 16  # each thread of attention holds a block of them
_STAGED_BYTES, _MOST_STAGING_BYTES = 8, 136 * 2**20  # for each element, and on 132 multiprocessors
# Workspace over the bytes read and made. A convolution may unfold its input, and a sort its keys.
_USUAL_GUESS, _LARGE_GUESS, _MARGIN = 2.0, 10.0, 1.25


@dataclass(slots=True)
class Demand:
    """The memory and time that a kernel took on the tape. If it `is_sure`, every call does."""

    device: torch.device
    output_bytes: int
    workspace_bytes: int
    estimate_ns: int
    is_sure: bool
    time_ns: int
    work: Work = estimate.NO_WORK
    parts: tuple["Demand", ...] = ()  # the kernels of a block

    @classmethod
    def of_all(
        cls, parts: list["Demand"], device: torch.device, output_bytes: int, peak_bytes: int
    ) -> "Demand":
        estimate_ns, time_ns = sum(e.estimate_ns for e in parts), sum(e.time_ns for e in parts)
        workspace_bytes = max(peak_bytes - output_bytes, 0)
        return cls(
            device, output_bytes, workspace_bytes, estimate_ns, True, time_ns, parts=(*parts,)
        )

    @property
    def total_bytes(self) -> int:
        return self.output_bytes + self.workspace_bytes


drew_nothing: set[Any] = set()
"""The operators given to `allow_rerun` whose last call left the shared generators alone."""

_shares: dict[Hashable, float] = {}  # the highest that each kind of call has shown


class FirstCall:
    """Runs and measures a call whose demand is not known. It needs `least_bytes`, and `safe_bytes`
    should do. The latter includes `trial_bytes`, for copies that later calls will not need."""

    def __init__(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._traits, self._args, self._kwargs = traits, args, kwargs
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        self._is_meta = any(each.is_meta for each in tensors) and "device" not in kwargs
        # A kernel may first resolve a conjugate view, or sort a sparse tensor, into a copy.
        odd = [place for place, each in enumerate(tensors) if not _torch.is_ordinary(each)]
        self._has_odd = bool(odd)
        self._tensors = tensors = [each for each in map(plain, tensors) if each is not None]
        devices = (kwargs.get("device"), *(each.device for each in tensors))
        cards = (indexed(each) for each in devices if each is not None and each.type == "cuda")
        self.device = next(cards, _CPU)
        forms = [(each.dtype, each.dim(), each.is_contiguous()) for each in tensors]
        self._kind = traits.op, self.device.type, *forms, *odd
        self._read_bytes = sum(each.nbytes for each in tensors)
        made = self._foreseen_bytes()
        self._is_profiled = self.device.type == "cpu" and _torch.is_profiling()
        self._copied = self._spoilt() if self._is_profiled else []
        self.trial_bytes = sum(data.extent_bytes(layout_of(each)) for each in self._copied)
        self.least_bytes = made or 0
        made = self._read_bytes if made is None else made
        workspace = int(self._share() * (self._read_bytes + made)) + self._extra_bytes()
        if self.device.type == "cpu":
            workspace = max(workspace, self._unfolded_bytes(made)) + self._fixed_bytes()
        else:
            workspace = max(workspace, self._staging_bytes())
        self._guessed_bytes = made + workspace + self.trial_bytes

    @property
    def safe_bytes(self) -> int:
        return self._guessed_bytes + self._blas_bytes

    @property
    def _blas_bytes(self) -> int:
        """Ask only once the card is warm, or asking takes a workspace that nobody counts."""
        return 0 if self._traits.is_pointwise else threads.call_workspace_bound(self.device)

    def _spoilt(self) -> list[Tensor]:
        """What a trial would spoil. A result that is given as `out` can just be written twice."""
        traits = self._traits
        if self._is_uniform or traits.reshapes or not traits.known.is_pure:
            return []
        written = list(filter(_torch.is_ordinary, traits.written(self._args, self._kwargs)))
        given = filter(_torch.is_ordinary, filter(torch.is_tensor, leaves(self._args)))
        read = set(map(_torch.storage_id, given))
        is_out = traits.op.__name__.endswith("out")
        return [each for each in written if not is_out or _torch.storage_id(each) in read]

    @property
    def _is_uniform(self) -> bool:
        is_plain = self._traits.is_pointwise and not self._has_odd
        return is_plain and len({each.dtype for each in self._tensors}) == 1

    def _foreseen_bytes(self) -> int | None:
        def on_meta(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return torch.empty_strided(
                    leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta"
                )
            return None if isinstance(leaf, torch.Generator) else leaf

        traits, kwargs = self._traits, self._kwargs
        if traits.depends_on_values(self._args) or traits.is_asynchronous:
            return None
        if traits.known.has_hidden_state and not operators.has_shape_function(traits.op):
            return None
        if getattr(kwargs.get("device"), "type", None) == "meta" or self._is_meta:
            return 0
        is_factory = not self._tensors or "device" in kwargs
        try:
            args, kwargs = map_leaves(on_meta, (self._args, kwargs))
            if is_factory:
                kwargs = kwargs | {"device": torch.device("meta")}
                kwargs.pop("pin_memory", None)
            result = traits.call(*args, **kwargs)
        except Exception:  # it has no shape function, or the real call will say what is wrong
            return None
        given = {_torch.storage_id(t) for t in leaves((args, kwargs)) if isinstance(t, Tensor)}
        made = (each for _, each in tensors_in(result) if each.layout == torch.strided)
        sizes = (t.untyped_storage().nbytes() for t in made if _torch.storage_id(t) not in given)
        return sum(memory.block_bytes(size, self.device) for size in sizes)

    def _share(self) -> float:
        traits, seen = self._traits, _shares.get(self._kind)
        is_hungry = traits.chooses_by_size
        if seen is not None:  # such a kernel may choose another method at another size
            return max(seen * _MARGIN, _USUAL_GUESS if is_hungry or traits.varies else 0)
        if is_hungry or traits.varies or not traits.known.is_pure:
            return _LARGE_GUESS
        is_plain = self._is_uniform and all(each.is_contiguous() for each in self._tensors)
        return 0 if is_plain or not traits.known.moves_data else _USUAL_GUESS

    def _unfolded_bytes(self, made_bytes: int) -> int:
        """A convolution may use oneDNN at one size, and at the next unfold all its patches."""
        op, args = self._traits.op, self._args
        if op is _torch.aten.convolution.default:
            image, weight, is_transposed, result_bytes = args[0], args[1], args[6], made_bytes
        elif op is _torch.aten.convolution_backward.default:
            image, weight, is_transposed, result_bytes = args[1], args[2], args[7], args[0].nbytes
        else:
            return 0
        channels = max(len(weight), 1)
        plane_bytes = (image.nbytes if is_transposed else result_bytes) // channels
        # Each group is unfolded in its turn. Its tensors may be copied too.
        return plane_bytes * (weight.numel() // channels) + self._read_bytes + made_bytes

    def _staging_bytes(self) -> int:
        """A card sums long columns through a buffer, which short ones do not foretell."""
        if torch.Tag.reduction not in (op := self._traits.op).tags:
            return 0
        tensor, dims = self._args[0], argument(op, self._args, self._kwargs, "dim")
        dims = [dims] if isinstance(dims, int) else dims
        if not dims or tensor.dim() < 2:
            return 0
        if any(tensor.stride(each) == 1 and tensor.size(each) > 1 for each in dims):
            return 0
        return min(_STAGED_BYTES * tensor.numel(), _MOST_STAGING_BYTES) + self._extra_bytes()

    def _fixed_bytes(self) -> int:
        """Workspace on the CPU that is no share of a call's size, so that calls of other sizes do
        not foretell it. A demand has its allowance on top of this."""
        is_strided = not all(each.is_contiguous() for each in self._tensors)
        nbytes = self._extra_bytes() + is_strided * min(self._read_bytes, _TRANSPOSING_BYTES)
        if "attention" in self._traits.name:
            length = max((each.shape[-2] for each in self._tensors if each.dim() > 2), default=0)
            nbytes += torch.get_num_threads() * min(length**2, _MOST_SCORES) * _SCORE_BYTES
        return nbytes

    def _extra_bytes(self) -> int:
        if self.device.type == "cuda":
            return 0 if self._traits.is_pointwise else allocator.LARGEST_SMALL
        reads_state = self._traits.known.is_random or self._traits.is_promised
        return _WRAPPED_NUMBERS_BYTES + (2 * draws.CPU_STATE_BYTES if reads_state else 0)

    def run(self, call: Callable[[], Any], may_copy: bool) -> tuple[Any, Demand]:
        traits, device = self._traits, self.device
        given = {_torch.storage_id(each): each.untyped_storage().nbytes() for each in self._tensors}
        peak, in_reruns, collects = None, 0, gc.isenabled()
        gc.disable()  # old tensors that it freed would be taken for the kernel's own
        try:
            if self._is_profiled:
                peak = self._tried_bytes() if may_copy or not self.trial_bytes else None
                result, ns = _timed(call)
            else:
                if self._chooses_by_trial():
                    in_reruns = self._after_trials()
                watch = memory.watch if device.type == "cpu" else memory.cuda_peak_bound
                (result, ns), peak, kept = watch(partial(_timed, call), device)
        finally:
            if collects:
                gc.enable()
        with _torch.modes_off():
            outputs = [each for _, each in tensors_in(result)]
            storages = {_torch.key_of(s): s for t in outputs for s in _torch.storages_behind(t)}
            sizes = [
                each.nbytes()
                for key, each in storages.items()
                if each.device.type == device.type and given.get(key) != each.nbytes()
            ]
            work = self._work(result, outputs)
        moved = self._read_bytes + sum(sizes)
        if peak is None:
            workspace = moved
        else:
            workspace = max(peak - (max(kept, 0) if device.type == "cuda" else sum(sizes)), 0)
            workspace = max(workspace, in_reruns)
            growing = workspace - self._blas_bytes  # cuBLAS takes the same at every size
            _shares[self._kind] = max(_shares.get(self._kind, 0), growing / max(moved, 1))
        if device.type == "cpu":
            workspace += self._extra_bytes()
        is_sure = peak is not None and not traits.depends_on_values(self._args)
        made = sum(memory.block_bytes(size, device) for size in sizes)
        estimate_ns = rates.of(device, "profile").ns(work)
        return result, Demand(device, made, workspace, estimate_ns, is_sure, ns, work)

    def _chooses_by_trial(self) -> bool:
        """Under `cudnn.benchmark`, each thread times the algorithms when it first meets a shape."""
        op = self._traits.op
        is_convolution = self._traits.known.is_pure and "convolution" in op.__name__
        return is_convolution and self.device.type == "cuda" and torch.backends.cudnn.benchmark

    def _after_trials(self) -> int:
        """Get cuDNN's trials over with, whose workspace is all the memory that they can find, and
        not the kernel's. A rerun is on autograd's thread, so that has its own now and not in some
        later step. Gives the workspace of the algorithm that is chosen there."""

        def call() -> Any:
            with _torch.undisturbed(), _torch.autocast_off(), _torch.below_autograd():
                return self._traits.call(*self._args, **self._kwargs)

        def workspace_bytes() -> int:
            call()
            usage = memory.cuda_peak_bound(call, self.device)
            return usage.peak - usage.kept

        call()
        if _torch.running_node() is not None:
            return 0
        return threads.on_autograds_thread(workspace_bytes, self.device)

    def _tried_bytes(self) -> int | None:
        """A thread has one profiler, and here it is the user's. So the call is tried beforehand on
        another thread, if that changes nothing."""
        traits, args, kwargs = self._traits, self._args, self._kwargs
        op, has_grad = traits.call, torch.is_grad_enabled()
        if not traits.known.is_pure or (traits.is_promised and traits.op not in drew_nothing):
            return None
        if traits.reshapes:
            return 0
        if traits.known.is_random and operators.is_random(traits.op, args, kwargs):
            if traits.known.steered is None:
                return None
            op = partial(traits.known.steered, torch.Generator())
        if written := traits.written(args, kwargs):
            if self._is_uniform:
                return 0
            if not all(map(_torch.is_ordinary, written)):
                return None

        def copied(leaf: Any) -> Any:
            if not any(leaf is each for each in self._copied):
                return leaf
            return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype).copy_(leaf)

        with _torch.modes_off():
            args, kwargs = map_leaves(copied, (args, kwargs))

        def trial() -> None:
            with torch.set_grad_enabled(has_grad), _torch.below_autograd():
                op(*args, **kwargs)

        # Off this thread, a sparse kernel's own work on a view of its argument counts as an edit.
        with _torch.versions_preserved(list(filter(torch.is_tensor, leaves(args)))):
            return memory.watch(trial, _CPU).peak

    def _work(self, result: Any, outputs: list[Tensor]) -> Work:
        known, args, kwargs = self._traits.known, self._args, self._kwargs
        tensors = [each for each in leaves((args, kwargs, outputs)) if isinstance(each, Tensor)]
        if not known.moves_data:
            return estimate.NO_WORK
        if any(plain(each) is None for each in tensors):  # their shapes overstate the arithmetic
            storages = (storage for each in tensors for storage in _torch.storages_behind(each))
            return Work(0, sum(each.nbytes() for each in storages))
        moved = sum(each.nbytes for each in tensors)
        return estimate.work_of_call(self._traits.op, args, kwargs, result, moved)


def _timed(call: Callable[[], Any]) -> tuple[Any, int]:
    start = time.perf_counter_ns()
    return call(), time.perf_counter_ns() - start
