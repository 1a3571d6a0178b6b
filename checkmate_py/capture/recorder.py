"""Record the operators that run on fake tensors, by the storages that they read and write."""

import contextlib
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..errors import UnsupportedError
from ..guards.audit import Stopped
from ..guards.shapes import Shapes
from ..guards.trusted import is_packed_weight
from ..ir import (
    Buffer,
    Call,
    Dim,
    Output,
    Ref,
    View,
    Write,
    autocasting,
    map_leaves,
    operators,
    switches,
    tensors_in,
)
from ..ir.descriptions import describe
from ..ir.kernels import is_lazy
from ..ir.sizes import expression, layout_of
from ..tracing.refusal import MOVE_IT_OUT, refusal, users_line, way_round_reading_values
from ..tracing.shapes_only import shapes_only, why_untried
from ..tracing.tensors import with_history
from .known import KnownValues
from .layouts import as_the_kernel_lays_out
from .randomness import Randomness, SeedListener

aten = _torch.aten

_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_OUR_MODES: weakref.WeakSet[Any] = weakref.WeakSet()
_IGNORED = ("prim", "profiler")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


class _Place(NamedTuple):
    """Where a tensor lives: a storage, named by its first buffer, and the views from there."""

    storage: Buffer
    view: View | None


class Recorder(_torch.TorchDispatchMode):
    """Records the calls of a step as they run on fake tensors.

    It sits below autograd and autocast, and so sees exactly the operators that eager runs.
    """

    supports_higher_order_operators = True

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.shapes, self.known = shapes, KnownValues(shapes)
        self.fake_mode = _torch.fake_mode_without_addresses(shapes.shape_env)
        _OUR_MODES.add(self.fake_mode)
        self.calls: list[Call] = []
        self.sources: list[Buffer] = []
        self.reals: list[Tensor] = []  # the real tensor of each source
        self.fakes: list[Tensor] = []
        self.first_versions: list[int] = []
        self.edges: dict[int, Any] = {}  # where autograd would send each source's gradient
        self.scopes = [""]
        self.region: int | None = None
        self.randomness = Randomness()
        self.listener = SeedListener(self.randomness)
        self.switches = switches.read()  # as forward found them
        self.latest: dict[Buffer, Buffer] = {}  # the present version of each written storage
        self.refused: UnsupportedError | None = None
        self.finding: str | None = None  # why a graph of these calls may not be as good as eager
        self.is_careful = False  # whether to stop at a call that cannot be measured
        self.reads_offsets = False
        self.clears_casts = True  # whether to empty autocast's cache afterwards
        self.constant_bytes = 0  # of the copies that we keep of what `torch.tensor` made
        self.abstract = False
        self.python_products = False  # whether to trace the Python forms of matrix products
        self._stand_ins: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._storages: dict[int, Buffer] = {}
        self._places: dict[int, tuple[Tensor, _Place]] = {}
        self._views: dict[tuple[Any, ...], View | None] = {}
        self._entered = [(_torch.next_node_number(), "")]
        self._uniform: set[Buffer] = set()

    def refuse(self, cause: str, way_round: str = MOVE_IT_OUT) -> UnsupportedError:
        """The error to raise. It is also kept, in case the user's code catches it."""
        where = f", in submodule {self.scopes[-1]!r}" if self.scopes[-1] else ""
        self.refused = self.refused or refusal(cause + where, way_round)
        return self.refused

    def stand_in(self, value: Any, geometry: tuple[Sequence[Dim], ...] | None = None) -> Any:
        """The fake for a tensor from outside the step, which becomes a source."""
        if not isinstance(value, Tensor) or getattr(value, "fake_mode", None) is self.fake_mode:
            return value
        known = self._stand_ins.get(id(value))
        if known is not None and known[0]() is value:
            return known[1]
        return self.listener.unobserved(self._add_source, value, geometry)

    def _add_source(self, value: Tensor, geometry: tuple[Sequence[Dim], ...] | None) -> Tensor:
        with _torch.function_modes_off(), _torch.undisturbed(), torch.enable_grad():
            self._check_source(value)
            fake = self._fake_like(value, *(geometry or (value.shape, value.stride())))
            buffer = Buffer(layout_of(fake), 0, source=len(self.sources))
            self._own(fake, buffer)
            self.known.note_source(buffer, value)
            if fake.requires_grad:
                self.edges[len(self.sources)] = torch.autograd.graph.get_gradient_edge(fake)
        self.sources.append(buffer)
        self.reals.append(value)
        self.fakes.append(fake)
        self.first_versions.append(_torch.version(fake))
        self._stand_ins[id(value)] = weakref.ref(value), fake
        return fake

    def _check_source(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise self.refuse("a lazy module has no weights yet", "Call the module once first.")
        if isinstance(tensor, _torch.FakeTensor) and tensor.fake_mode in _OUR_MODES:
            raise self.refuse(
                "it keeps a tensor from an earlier capture, in a cache that we cannot see",
                "Keep the cache in an attribute of the module.",
            )
        if not (_torch.is_plain_tensor(tensor) or is_packed_weight(tensor)):
            raise self.refuse(
                f"it uses a tensor subclass, {type(tensor).__name__}", "Pass plain tensors."
            )
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise self.refuse("it uses a sparse, nested or quantized tensor", "Use dense tensors.")
        if tensor.device.type not in ("cpu", "cuda", "meta"):
            raise self.refuse(f"it uses the device {tensor.device}", "Use the CPU or CUDA.")
        self.abstract |= tensor.is_meta or isinstance(tensor, _torch.FakeTensor)

    def _fake_like(self, real: Tensor, shape: Sequence[Dim], stride: Sequence[Dim]) -> Tensor:
        # Meta tensors would pick kernels that no real device runs, so they stand in as CPU ones.
        device = "cpu" if real.is_meta else real.device
        offset = real.storage_offset()
        with self.fake_mode:
            fake = torch.empty_strided(shape, stride, dtype=real.dtype, device=device)
            if offset and all(isinstance(dim, int) for dim in (*shape, *stride)):
                length = offset + fake.untyped_storage().nbytes() // fake.element_size()
                fake = fake.new_empty(length).as_strided(shape, stride, offset).detach()
            _torch.copy_lazy_signs(real, fake)
            if real.requires_grad and not real.is_leaf:
                return with_history(fake)
            return fake.requires_grad_(real.requires_grad)

    def new_tangent(
        self, output: Tensor, stride: Sequence[Dim] | None = None
    ) -> tuple[Tensor, Buffer]:
        with self.fake_mode, torch.no_grad():
            fake = torch.empty_like(output)
            if stride is not None:
                fake = output.new_empty_strided(output.shape, stride)
        return fake, self._allocate(fake)

    def ref(self, tensor: Tensor) -> Ref:
        storage, view = self._place(tensor)
        return Ref(self.latest.get(storage, storage), view)

    def _place(self, tensor: Tensor) -> _Place:
        if id(tensor) in self._places:
            return self._places[id(tensor)][1]
        # Autograd and `.data` make aliases without dispatching an operator.
        storage = self._storages.get(_torch.storage_id(tensor))
        key = _view_key(storage, tensor)
        if storage is None or key not in self._views:
            raise self.refuse("it makes a tensor in a way that bypasses torch's operators")
        return _Place(storage, self._views[key])

    def _own(self, tensor: Tensor, buffer: Buffer) -> None:
        self._storages[_torch.storage_id(tensor)] = buffer
        self._views[_view_key(buffer, tensor)] = None
        self._places[id(tensor)] = tensor, _Place(buffer, None)

    def _allocate(self, tensor: Tensor) -> Buffer:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise self.refuse(
                "it makes a sparse or nested tensor", "Use dense ones: Embedding(sparse=False)."
            )
        buffer = Buffer(layout_of(tensor), expression(tensor.untyped_storage().nbytes()))
        self._own(tensor, buffer)
        return buffer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.listener.unobserved(self._dispatch, op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, _torch.OpOverload):
            raise self.refuse(f"it uses the higher-order operator {op.name()}")
        if op.namespace in _IGNORED:
            return op(*args, **kwargs)
        if op.namespace in _COLLECTIVES:
            raise self.refuse(f"it runs the collective {op}")
        with _torch.function_modes_off():
            if op in _LIFTS and not isinstance(args[0], _torch.FakeTensor):
                return self._lift(op, args[0])
            if op is aten._to_copy.default and self.stand_in(args[0]) is not args[0]:
                self.clears_casts = True  # autocast may file a fake under this real tensor
            args, kwargs = map_leaves(self.stand_in, (args, kwargs))
            return self._run(op, args, kwargs)

    def _lift(self, op: Any, constant: Tensor) -> Tensor:
        """`torch.tensor(...)` in forward: a constant, copied for each step since it may change."""
        with _torch.undisturbed():
            source = self.stand_in(constant.clone())
        self.constant_bytes += constant.nbytes
        result = op(constant)
        outputs = (Output(self._allocate(result)),)
        self.calls.append(
            Call(aten.clone.default, (self.ref(source),), {}, outputs, (), self.scopes[-1])
        )
        self.known.note(self.calls[-1])
        return result

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorded: tuple[Any, Any] = map_leaves(self._record_argument, (args, kwargs))
        written = operators.written_arguments(op, args, kwargs)
        if op is aten._local_scalar_dense.default and self._never_true(recorded[0][0]):
            return False
        if torch.Tag.data_dependent_output in op.tags:
            answer = self.known.answer(Call(op, *recorded), self.reals)
            if answer is not None:
                return answer
        if self.is_careful and not self.abstract and (cause := why_untried(op, args, kwargs)):
            raise Stopped(cause + users_line())
        autocast, result = autocasting.inside(op), self._compute(op, args, kwargs)
        first = next((each for _, each in tensors_in(result)), None)
        if autocast and first is not None and first.dtype is torch.float32:
            raise self.refuse(
                f"autocast applies inside {op}, so its result may not be the float32 that it"
                " declares",
                "Cast its inputs, or give it a rule with torch.library.register_autocast.",
            )
        if torch.Tag.inplace_view in op.tags:
            self._reshape_in_place(op, args[0], *recorded)
        elif not written and self._aliases(op, result, args):
            self._record_views(op, args[0], *recorded, result)
        elif written or result is None or any(tensors_in(result)):
            if not self.abstract:
                result = as_the_kernel_lays_out(Call(op, *recorded), result, self.shapes.example)
            self._record_call(op, *recorded, written, result, autocast)
        return result

    def is_known(self, tensor: Tensor) -> bool:
        """Whether the function that asks may read this tensor's values, as it would in eager."""
        return self.listener.unobserved(self._let_look, tensor)

    def _let_look(self, tensor: Tensor) -> bool:
        with _torch.function_modes_off():
            if self.known.let_look(self.ref(self.stand_in(tensor))):
                return True
        cause = "it chooses its kernels by values that the step computes"
        self.finding = self.finding or cause + users_line()
        return False

    def _record_argument(self, value: Any) -> Any:
        return self.ref(value) if isinstance(value, Tensor) else expression(value)

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Torch's Python shape functions leave sizes free, where some of its C++ ones fix them.
        symbolic = (
            _torch.enable_python_dispatcher if self.shapes.symbols else contextlib.nullcontext
        )
        try:
            with symbolic(), shapes_only(self.fake_mode, op, args, kwargs):
                return (describe(op).fake or op)(*args, **kwargs)
        except _torch.DataDependentOutputException:
            raise self.refuse(
                "Python reads a tensor's value, as `if tensor:` and `.item()` do",
                way_round_reading_values(),
            ) from None
        except _torch.DynamicOutputShapeException:
            raise self.refuse(
                f"the shape of the result of {op} depends on tensor values",
                f"Use a mask of fixed shape, with torch.where. {MOVE_IT_OUT}",
            ) from None
        except (_torch.UnsupportedOperatorException, _torch.UnsupportedFakeTensorException):
            raise self.refuse(
                f"{op} cannot run on fake tensors",
                "Give it a shape function with torch.library.register_fake.",
            ) from None

    def _never_true(self, ref: Ref) -> bool:
        """Whether this is `torch.rand(()) < 0`, as layer drop asks even when it is switched off."""
        last = self.calls[-1] if self.calls else None
        return (
            last is not None
            and last.op is aten.lt.Scalar
            and last.made == [ref.buffer]
            and last.args[0].buffer in self._uniform
            and last.args[1] == 0
        )

    def _aliases(self, op: Any, result: Any, args: tuple[Any, ...]) -> bool:
        """Whether the operator returned views. Some, like `_unsafe_view`, do not declare it."""
        if not (args and isinstance(args[0], Tensor)):
            return False
        found = {_torch.storage_id(t) for _, t in tensors_in(result) if t.layout == torch.strided}
        # Some that declare it, like `reshape`, may copy.
        return found == {_torch.storage_id(args[0])} or (op.is_view and not found)

    def _record_views(
        self, op: Any, base: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        storage, parent = self._place(base)
        self.reads_offsets |= storage.source is not None and op is aten.as_strided.default
        for path, tensor in tensors_in(result):
            view = View(parent, op, args[1:], kwargs, path[0] if path else None, layout_of(tensor))
            shared = self._views.setdefault(_view_key(storage, tensor), view)
            self._storages.setdefault(_torch.storage_id(tensor), storage)
            self._places[id(tensor)] = tensor, _Place(storage, shared)

    def _reshape_in_place(
        self, op: Any, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """`x.unsqueeze_(0)` and its kind: the same Python object now names a view."""
        name = op.__name__.partition(".")[0]
        view_op = operators.sibling(op, name.removesuffix("_"))
        if view_op is None or not view_op.is_view or any(tensor is fake for fake in self.fakes):
            raise self.refuse(f"{name} changes a tensor's shape or storage in place")
        self._places.setdefault(
            id(tensor), (tensor, _Place(self._storage_of(args[0]), args[0].view))
        )
        self._record_views(view_op, tensor, args, kwargs, tensor)

    def _storage_of(self, ref: Ref) -> Buffer:
        return next((first for first, now in self.latest.items() if now is ref.buffer), ref.buffer)

    def _record_call(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        written: list[Tensor],
        result: Any,
        autocast: autocasting.Autocast,
    ) -> None:
        writes = {}
        for tensor in written:
            storage, view = self._place(tensor)
            before = self.latest.get(storage, storage)
            if Ref(before, view).layout.shape != layout_of(tensor).shape:
                raise self.refuse(f"{op} resizes its `out` tensor", "Use the operator's result.")
            if storage.source is not None and is_lazy(self.fakes[storage.source]):
                raise self.refuse(
                    "it edits a conjugated input in place", "Call resolve_conj() first."
                )
            writes[storage] = Write(before, replace(before))
        self.latest.update({storage: write.after for storage, write in writes.items()})
        outputs, accounted = [], list(written)
        for path, tensor in tensors_in(result):
            if tensor.layout != torch.strided or _torch.storage_id(tensor) not in self._storages:
                outputs.append(Output(self._allocate(tensor), path))
                accounted.append(tensor)
            elif _torch.storage_id(tensor) not in map(_torch.storage_id, accounted):
                raise self.refuse(f"{op} returns both new tensors and views")
        if op is aten.rand.default:
            self._uniform.add(outputs[0].buffer)
        made = tuple(outputs), tuple(writes.values())
        now = (*switches.read(), *autocast)
        changed = None if now == self.switches else now
        self.calls.append(
            Call(op, args, kwargs, *made, self._scope(), self.region, switches=changed)
        )
        self.known.note(self.calls[-1])
        if operators.is_random(op, args, kwargs):
            given = operators.argument(op, args, kwargs, "generator")
            if fault := self.randomness.on_draw(given):
                raise self.refuse(fault, "Make and seed generators outside forward.")

    @contextlib.contextmanager
    def keeping_switches(self) -> Iterator[None]:
        """Switches that the traced code leaves changed are put back, and changed by the step."""
        with switches.set_to(self.switches):
            yield
            if (now := switches.read()) != self.switches:
                self.calls.append(Call(switches.write, now))

    def _scope(self) -> str:
        """The submodule now running or, in backward, the one that made the running node."""
        number = _torch.running_node_number()
        if number is None or number < self._entered[0][0]:
            return self.scopes[-1]
        return self._entered[bisect_right(self._entered, number, key=itemgetter(0)) - 1][1]

    @contextlib.contextmanager
    def inside(self, scope: str) -> Iterator[None]:
        self.scopes.append(scope)
        self._entered.append((_torch.next_node_number(), scope))
        try:
            yield
        finally:
            self.scopes.pop()
            self._entered.append((_torch.next_node_number(), self.scopes[-1]))


def _view_key(storage: Buffer | None, tensor: Tensor) -> tuple[Any, ...]:
    return storage, layout_of(tensor), tensor.is_conj(), tensor.is_neg()
