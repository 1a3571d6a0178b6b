"""Host memory that is mapped once, pinned for a card, and lent out again at every step.

It lies outside torch's allocators. The one for pinned memory rounds each request up to a power of
two, and reuses a block only once the host has seen its copy end. Here all copies go through one
stream in order, so a stretch can be lent again at once. A lease may be in several pieces, so a
pool never needs to be larger than what it holds.
"""

import bisect
import contextlib
import ctypes
import gc
import importlib.util
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from .. import _torch
from ..budget import format_above, format_bytes
from ..costs import available
from ..errors import BudgetWarning, CheckmateError
from ..notices import Notice, Warner

_CHUNK_BYTES, _LEAST_GROWTH_BYTES = 2**30, 2**20
_SPARED_BYTES = 2**28  # of the host's memory, which a pool never takes
_CARD_ALIGNMENT = 512

_Span = tuple[int, int]


def host_bytes() -> int:
    """What the host can still give this process."""
    if importlib.util.find_spec("psutil"):
        return available.on(torch.device("cpu")).total_bytes
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([free, *available.left_in_cgroups()])


class Lease:
    """Stretches of a pool, which are free again as soon as nobody holds this."""

    __slots__ = ("__weakref__", "pool", "spans")

    def __init__(self, pool: "Pool", spans: list[_Span]) -> None:
        self.pool, self.spans = pool, spans


class Pool:
    """The host memory for one device's tensors.

    Attributes:
        limit_bytes: The most that it may grow to.
        size_bytes: What it has mapped. It never shrinks.
    """

    def __init__(self, device: torch.device, limit_bytes: int = 2**62) -> None:
        self.device, self.limit_bytes = device, limit_bytes
        self._chunks: list[Tensor] = []
        self._starts = [0]  # of each chunk, as if they lay end to end, and then the end
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._gaps: list[_Span] = []  # some of the free stretches, the lowest last
        self._lock = threading.RLock()
        self._warner = Warner()  # each limit or planned module has a pool of its own

    @property
    def size_bytes(self) -> int:
        return self._starts[-1]

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(stop - start for each in self._leases for start, stop in each.spans)

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        stream = torch.cuda.Stream(self.device)
        weakref.finalize(self, _release, self._chunks, stream, os.getpid()).atexit = False
        return stream

    def has_room(self, nbytes: int) -> bool:
        known = sum(stop - start for start, stop in self._gaps)
        needed = self._aligned(nbytes)
        return needed <= known or self.held_bytes + needed <= self.limit_bytes

    def reserve(self, nbytes: int) -> None:
        """Make sure that a step can store so much, or raise and change nothing."""
        with self._lock:
            if self.held_bytes + nbytes > self.limit_bytes:
                gc.collect()
            if (held := self.held_bytes) + nbytes > self.limit_bytes:
                raise CheckmateError(
                    f"this step offloads {format_bytes(nbytes)}, and earlier ones that may yet have"
                    f" a backward hold {format_bytes(held)} of the {format_bytes(self.limit_bytes)}"
                    " that offload may take. Run their backward or let go of their results first,"
                    " call the module under torch.no_grad() where none follows, or make both calls"
                    " in one module's forward and plan that."
                )
            self.grow_to(held + nbytes)

    def lease(self, nbytes: int) -> Lease:
        """In the middle of a step it is too late to refuse, so this may pass the limit."""
        needed = self._aligned(nbytes)
        with self._lock:
            is_short = needed > sum(stop - start for start, stop in self._gaps)
            if is_short or self.size_bytes > self.limit_bytes:
                if (wanted := self.held_bytes + needed) > self.limit_bytes:
                    message = (
                        "checkmate_py: this step takes more host memory than the"
                        f" {format_bytes(self.limit_bytes)} that offload may take."
                    )
                    self._warner.warn(Notice(BudgetWarning, "host memory", message))
                ahead = min(self.size_bytes + _LEAST_GROWTH_BYTES, self.limit_bytes)
                self.grow_to(max(wanted, ahead) if wanted > self.size_bytes else 0)
            lease = Lease(self, [])
            self._leases.add(lease)
            while needed:
                start, stop = self._gaps.pop()
                end = min(stop, start + needed)
                if end < stop:
                    self._gaps.append((end, stop))
                lease.spans.append((start, end))
                needed -= end - start
            return lease

    def pieces(self, lease: Lease, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of a tensor of bytes, with its place in the lease."""
        done, total = 0, len(flat)
        for start, stop in lease.spans:
            while start < stop and done < total:
                index = bisect.bisect_right(self._starts, start) - 1
                length = min(stop - start, self._starts[index + 1] - start, total - done)
                place = self._chunks[index].narrow(0, start - self._starts[index], length)
                yield flat if length == total else flat.narrow(0, done, length), place
                start, done = start + length, done + length

    def in_one_piece(self, places: list[Tensor]) -> Tensor | None:
        """The places of a lease as one tensor, if that needs no more memory."""
        return places[0] if len(places) == 1 else None

    def grow_to(self, nbytes: int) -> None:
        """If that fails, what was added is given back."""
        with self._lock:
            count, size = len(self._chunks), self.size_bytes
            try:
                while (missing := nbytes - self.size_bytes) > 0:
                    self._add_chunk(missing, nbytes - size)
            except BaseException:
                del self._starts[count + 1 :]
                unpin(self._chunks[count:] if self.device.type == "cuda" else [])
                del self._chunks[count:]
                raise
            self._find_gaps()

    def _add_chunk(self, missing: int, asked: int) -> None:
        """Pinning takes a chunk's pages at once. Otherwise they are taken only as they are used."""
        length, is_pinned = min(missing, _CHUNK_BYTES), self.device.type == "cuda"
        advice = "Give offload a smaller size, or the device a larger budget."
        if (free := host_bytes() - _SPARED_BYTES) < (length if is_pinned else asked):
            had = max(free, 0) + (asked - missing if is_pinned else 0)
            raise CheckmateError(
                f"offload needs {format_above(asked, had)} more of host memory, and only"
                f" {format_bytes(had)} is available. {advice}"
            )
        try:
            chunk = _mapped(length, is_pinned)
            if is_pinned:
                pin(chunk, self.stream)
        except (OSError, RuntimeError) as error:
            raise CheckmateError(
                f"offload could not {'pin' if is_pinned else 'map'} {format_bytes(asked)} of host"
                f" memory ({str(error).splitlines()[0]}). {advice}"
            ) from error
        self._chunks.append(chunk)
        self._starts.append(self.size_bytes + length)

    def _find_gaps(self) -> None:
        taken = sorted(span for each in self._leases for span in each.spans)
        edges = [0, *(edge for span in taken for edge in span), self.size_bytes]
        self._gaps = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b][::-1]

    def _aligned(self, nbytes: int) -> int:
        """No more than the device's own allocator gives, which is what plans count."""
        step = _CARD_ALIGNMENT if self.device.type == "cuda" else 1
        return -(-nbytes // step) * step


class _Pages(mmap.mmap):
    """A mapping that only the process that made it unmaps.

    A forked child is not given pinned pages, so it may have put something else at their address.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        # Bound now, since the module's names may be gone when a process that is ending needs them.
        self._owner, self._process = os.getpid(), os.getpid
        self._keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
            ("Py_IncRef", ctypes.pythonapi)
        )

    def __del__(self) -> None:
        if vars(self) and self._process() != self._owner:  # it has none if mapping failed
            self._keep_for_ever(self)


def _mapped(length: int, is_pinned: bool) -> Tensor:
    private = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}
    pages = (_Pages if is_pinned else mmap.mmap)(-1, length, **private)  # type: ignore[arg-type]
    if is_pinned and hasattr(mmap, "MADV_DONTFORK"):
        pages.madvise(mmap.MADV_DONTFORK)  # or starting a data loader's worker would copy them
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)


def pin(chunk: Tensor, stream: torch.cuda.Stream) -> None:
    with torch.cuda.device(stream.device):
        code = int(torch.cuda.cudart().cudaHostRegister(chunk.data_ptr(), len(chunk), 0))
        if code:
            # CUDA keeps the error for the next launch to report, and torch has no call to clear it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=stream.device)
            raise torch.cuda.CudaError(code)


def unpin(chunks: list[Tensor]) -> None:
    for chunk in chunks:
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(chunk.data_ptr())))


def _release(chunks: list[Tensor], stream: torch.cuda.Stream, process: int) -> None:
    if chunks and os.getpid() == process:
        with _torch.function_modes_off():  # a collection may run this in the middle of a capture
            stream.synchronize()
            unpin(chunks)
