"""Decide whether a capture, with its guard, is sure to stand in for the Python that ran."""

import builtins
import contextlib
import enum
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from .. import _torch
from ..guards import trusted
from ..guards.audit import Audit, Finding, Precaution, Stopped
from ..guards.bytecode import Line
from ..guards.guard import has_extras
from ..guards.libraries import LibraryGuard
from ..guards.listening import Listener
from ..guards.reach import Started
from ..guards.state import Watcher
from ..ir import leaves
from ..ir.sizes import SYMBOLIC
from ..tracing.patching import patched
from ..tracing.tree import unopened_in
from .recorder import Recorder

_UNOBSERVED = "cannot be followed while profilers or debuggers hold Python's hooks"
_CALLERS = f"{__package__}.trace", f"{__package__}.trial"
_ASIDE = "sympy.", "torch.fx.experimental.", "checkmate_py.ir.", "checkmate_py.tracing.refusal"
_AS_TEXT = {id(kind.__repr__.__code__) for kind in SYMBOLIC}
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_LOOKING_UP = ("os", "collections.abc", "_collections_abc")
_FAST_PATHS = {
    id(kind.forward.__code__) for kind in (nn.TransformerEncoderLayer, nn.MultiheadAttention)
}
# Transformers collects hidden states through this, and sets it in the outermost model's forward.
_COLLECTOR_GET, _COLLECTOR_SET = "CompileableContextVar.get", "CompileableContextVar.set"


class Auditor:
    """Notes what runs during a capture, and then audits whether the guard covers all of it.

    If it is `careful`, the real forward may follow, and so nothing may happen twice.
    """

    def __init__(
        self, listener: Listener, watchers: tuple[Watcher, Watcher], careful: bool
    ) -> None:
        self._listener, self._watchers, self._careful = listener, watchers, careful
        self._precaution: Precaution | None = None
        self._checked_reads, self._is_checking = 0, False
        self._dull: dict[int, CodeType] = {}
        self._noted: dict[int, CodeType] = {}  # the code whose names the watcher has been told of
        self._environment: set[str] = set()
        self._ran: dict[int, CodeType] = {}  # all the code that is not trusted
        self._late: dict[int, CodeType] = {}  # and what of it ran in backward
        self._findings: list[Finding] = []
        self._call: Any = None
        self._copies: list[Any] = []
        self._is_collecting = False

    def forward(self, call: Any, copies: list[Any]) -> contextlib.AbstractContextManager[None]:
        """`call` has the arguments, and `copies` the objects that were made to hold the fakes."""
        self._call, self._copies = call, copies
        return self._listening(self._ran)

    def backward(self) -> contextlib.AbstractContextManager[None]:
        return self._listening(self._late)

    @contextlib.contextmanager
    def _listening(self, ran: dict[int, CodeType]) -> Iterator[None]:
        listener, watcher = self._listener, self._watchers[0]
        diverted = watcher.generators.diverted(listener.unobserved)
        with diverted, listener.listening(partial(self._on_start, ran)):
            if self._careful and listener.has_missed:
                raise Stopped(Finding(_UNOBSERVED))
            watcher.after_read = self._take_care
            try:
                with _print_muted() if self._careful else contextlib.nullcontext():
                    yield
            finally:
                watcher.after_read = None

    def _take_care(self, code: CodeType | None = None) -> None:
        """`code` is about to run for the first time, or else a module's attribute to be read."""
        watcher = self._watchers[0]
        has_risk = code or self._precaution or watcher.generators.held
        if not self._careful or self._is_checking or not has_risk:
            return
        self._is_checking = True
        try:
            if code is not None or self._precaution is None:
                self._precaution = Precaution(watcher, self._ran | self._late, (), self._copies)
                self._checked_reads = 0
            audit = self._precaution
            reads = watcher.reads[self._checked_reads :]
            self._checked_reads += len(reads)
            self._follow(audit, reads, self._ran.values() if code else ())
        except Exception as error:
            raise Stopped(_as_finding(error)) from None
        finally:
            self._is_checking = False

    def _follow(self, audit: Audit, reads: list[Any], codes: Iterable[CodeType]) -> None:
        """Follow all that can be reached, and see that each of `codes` is among it."""
        audit.module_reads(reads)
        for each in (*self._call[0], *self._call[1].values(), *self._watchers[0].functions):
            audit.reach(each, "through an argument")
        audit.close()
        covered = {id(code) for reading in audit.readings.values() for code in reading.codes}
        for code in codes:
            if id(code) not in covered:
                cause = f"runs {code.co_qualname}, which it reaches in a way that is not watched"
                raise Finding(cause, _first_line(code))

    def _on_start(self, ran: dict[int, CodeType], frame: FrameType) -> bool:
        code = frame.f_code
        if id(code) in self._dull:
            return True
        if id(code) in _AS_TEXT:
            if frame.f_back and not _is_trusted(frame.f_back):
                self._findings.append(
                    Finding("turns a size that varies into text", _users_line(frame))
                )
        elif code is _READS_ENVIRONMENT:
            if _is_asked_by_a_library(frame):
                self._environment.add(frame.f_locals["key"])
        elif not _is_trusted(frame):
            if id(code) not in ran and not any(map(_is_aside, _callers(frame))):
                ran[id(code)] = code
                self._listener.unobserved(self._note, frame)
                self._listener.unobserved(self._take_care, code)
        elif id(code) in self._noted or _is_guarded(frame):
            self._on_library_start(frame)
        else:
            self._dull[id(code)] = code
            return True
        return False

    def _on_library_start(self, frame: FrameType) -> None:
        code = frame.f_code
        if id(code) not in self._noted and not any(map(_is_aside, _callers(frame))):
            self._listener.unobserved(self._note, frame)
        if id(code) in _FAST_PATHS:
            if self._listener.unobserved(_may_take_fast_path, frame):
                cause = "runs attention in eval mode, where torch may take a path for inference"
                self._findings.append(Finding(cause, _users_line(frame)))
        elif code.co_qualname in (_COLLECTOR_GET, _COLLECTOR_SET):
            self._is_collecting |= code.co_qualname == _COLLECTOR_SET
            if not self._is_collecting:
                self._listener.unobserved(self._check_collector, frame.f_locals["self"])

    def _check_collector(self, collector: Any) -> None:
        """The hooks that report to an enclosing model do nothing unless it has asked for outputs.
        The guard of what the libraries read sees when it does."""
        if collector.get():
            finding = Finding("reports its outputs to an enclosing model")
            if self._careful:
                raise Stopped(finding)
            self._findings.append(finding)

    def _note(self, frame: FrameType) -> None:
        """Find what a function can name, before it has run."""
        code, watcher = frame.f_code, self._watchers[0]
        self._noted[id(code)] = code
        watcher.generators.divert(frame.f_globals, code.co_names)
        watcher.reach.add(Started.of(frame))
        if code.co_argcount and code.co_varnames[0] == "self":
            watcher.reach.add_class(type(frame.f_locals.get("self")))
        for generator, route in watcher.reach.generators:
            watcher.generators.watch(generator, route.label)
            if self._careful and route.in_library:
                raise Stopped(Finding(f"may draw from {route.label}", _users_line(frame)))

    def finding(
        self,
        recorder: Recorder,
        inputs: list[Tensor],
        outputs: list[Tensor],
        result: Any,
        nodes: tuple[set[Any], set[Any]],
    ) -> str | None:
        """The first finding. The guard of forward's watcher gains a check of what the libraries
        read and, if there is no finding, some probes.

        `result` is the spec of what forward left behind. `nodes` are all of autograd's nodes, and
        those of them that the captured backward ran.
        """
        watcher, late = self._watchers
        reach = watcher.reach.again()
        watcher.guard.checks.append(LibraryGuard(watcher.reach, reach).change)
        for name in sorted(self._environment):
            watcher.guard.common.summaries.add(partial(os.environ.get, name), f"${name}")
        audit = Audit(watcher, self._ran | self._late, self._late, self._copies)
        try:
            if self._listener.has_missed:
                raise Finding(_UNOBSERVED)
            self._check_backward(audit, late, *nodes)
            self._follow(audit, watcher.reads, (self._ran | self._late).values())
            if self._findings:
                return str(self._findings[0])
            for place in watcher.emptied:
                if id(place.held) in reach.places:  # or else forward has thrown that cache away
                    raise Finding(f"keeps a tensor in {place.route.label}")
            self._check_code(audit, result, bool(recorder.shapes.symbols))
            self._check_tensors(
                audit, watcher, inputs, [*recorder.reals, *recorder.fakes, *outputs]
            )
        except Exception as error:
            return str(_as_finding(error))
        audit.probes.summaries.add(_torch.function_modes, "the default device or a function mode")
        watcher.guard.common.extend(audit.probes)
        return None

    def _check_backward(self, audit: Audit, late: Watcher, nodes: set[Any], ran: set[Any]) -> None:
        """The guard looks only before forward, so backward may read nothing that can change."""
        line = next(map(_first_line, self._late.values()), None)
        for node in nodes:
            kind = _torch.function_of(node) if isinstance(node, BackwardCFunction) else None
            if kind is None or trusted.package_of(kind.__module__) == "checkmate_py":
                continue
            if not trusted.is_library(kind.__module__):
                audit.reach(kind, line)
            if node not in ran:
                raise Finding(f"uses {kind.__name__}, whose backward was not captured")
            for each in leaves(vars(node)):
                is_plain = type(each) in trusted.ATOMS or isinstance(each, (Tensor, *SYMBOLIC))
                if not (is_plain or trusted.is_quant_state(each)):
                    raise Finding(
                        f"is handed an object of class {type(each).__name__}", line, "backward"
                    )
        for module, name in late.reads:
            raise Finding(f"reads {type(module).__name__}.{name}", line, "backward")

    def _check_code(self, audit: Audit, result: Any, sizes_vary: bool) -> None:
        readings = audit.readings.values()
        inner = {id(code) for reading in readings for code in reading.codes[1:]}
        for each in unopened_in(result):
            if not _outlives_the_call(each, inner):
                raise Finding(f"returns or stores an object of class {type(each).__name__}")
        if not sizes_vary:
            return
        for reading in readings:
            lines = {path.names[0]: path.line for path in reading.paths}
            if "isinstance" in lines and ("int" in lines or "float" in lines):
                raise Finding("may ask for the class of a size that varies", lines["isinstance"])

    def _check_tensors(
        self, audit: Audit, watcher: Watcher, inputs: list[Tensor], others: list[Tensor]
    ) -> None:
        """Fakes have neither the class, the Python attributes nor the identity of real tensors."""
        if any(map(has_extras, inputs)):
            raise Finding("is passed a tensor that has Python attributes or a class of its own")
        held = [*audit.tensors, *(slot.expected for slot in watcher.slots)]
        for tensor in (*held, *others):
            is_plain = type(tensor) in (Tensor, nn.Parameter, _torch.FakeTensor)
            if not (is_plain or trusted.is_packed_weight(tensor)):
                raise Finding(f"reads a tensor of class {type(tensor).__name__}")
            for name in _torch.own_attributes(tensor) & audit.names.keys():
                raise Finding(f"uses a tensor's Python attribute, {name}", audit.names[name])
        is_stored = not set(map(id, inputs)).isdisjoint(map(id, held))
        if is_stored or any(type(each) not in (tuple, list, dict) for each in self._copies):
            for line in (line for each in audit.readings.values() for line in each.identities):
                raise Finding("may test the identity of an argument", line)
        readings = audit.readings.values()
        watcher.watch_lookups({name for each in readings for name in each.lookups if name})


def _print_muted() -> contextlib.AbstractContextManager[None]:
    thread = threading.get_ident()

    def muted(plain: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread:
            plain(*args, **kwargs)

    return patched((builtins, "print", muted))


def _as_finding(error: Exception) -> Finding:
    """An odd object can fail at a mere look, and that is no fault."""
    if isinstance(error, Finding):
        return error
    logging.getLogger("checkmate_py").debug("cannot audit the capture", exc_info=error)
    return Finding(f"reads something that cannot be examined ({type(error).__name__})")


def _is_trusted(frame: FrameType) -> bool:
    return trusted.may_run(frame.f_code, frame.f_globals)


def _is_guarded(frame: FrameType) -> bool:
    """Whether we guard what this trusted code names."""
    is_generated = frame.f_code.co_filename.startswith(_torch.FX_CODE_FILES)
    return is_generated or trusted.is_guarded_library(frame.f_globals.get("__name__"))


def _is_asked_by_a_library(frame: FrameType) -> bool:
    """Whether this lookup in `os.environ` is for code whose reads we guard."""
    callers = list(_callers(frame))
    asking = (each for each in callers if each.f_globals.get("__name__") not in _LOOKING_UP)
    return _is_guarded(next(asking, frame)) and not any(map(_is_aside, callers))


def _is_aside(frame: FrameType) -> bool:
    """Whether this is an import on first use, the reasoning about symbolic sizes, or a refusal
    that looks up the user's line."""
    name = str(frame.f_globals.get("__name__"))
    is_import = frame.f_code.co_filename.startswith("<frozen importlib")
    return is_import or name.startswith(_ASIDE)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one out to where capture called forward or backward."""
    while frame and frame.f_globals.get("__name__") not in _CALLERS:
        yield frame
        frame = frame.f_back


def _users_line(frame: FrameType) -> Line | None:
    frames = (each for each in _callers(frame) if not _is_trusted(each))
    return next((Line(each.f_code.co_filename, each.f_lineno) for each in frames), None)


def _first_line(code: CodeType) -> Line:
    return Line(code.co_filename, code.co_firstlineno)


def _may_take_fast_path(frame: FrameType) -> bool:
    """Where no gradient is wanted, eager may use kernels that fakes never come to."""
    layer, x = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
    if layer.training or not getattr(layer, "self_attn", layer).batch_first:
        return False
    with _torch.function_modes_off():
        wanted = any(each.requires_grad for each in (x, *layer.parameters()))
    return not (wanted and torch.is_grad_enabled())


def _outlives_the_call(value: Any, inner: set[int]) -> bool:
    """Whether a value that is handed on as it is holds nothing of the one call that made it."""
    if isinstance(value, FunctionType):
        return id(value.__code__) not in inner
    if isinstance(value, MethodType):
        return isinstance(value.__self__, (type, nn.Module))
    is_plain = type(value) in trusted.ATOMS or isinstance(value, (type, nn.Module, enum.Enum))
    return is_plain or trusted.is_pure(value) or value is getattr
