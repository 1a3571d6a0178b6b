"""Run a module on stand-ins for its tensors, see each operator, and leave no trace."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from .. import _torch
from ..errors import UnsupportedError
from ..ir import leaves, map_leaves
from ..ir.descriptions import describe
from .patching import patched
from .refusal import users_line
from .restoring import untouched
from .shapes_only import shapes_only
from .tensors import has_storage, whole_storage, with_history
from .tree import flatten, unflatten

_CPU = torch.device("cpu")
_NEED_DATA = (
    _torch.DataDependentOutputException,
    _torch.DynamicOutputShapeException,
    _torch.UnsupportedFakeTensorException,
    _torch.UnsupportedOperatorException,
)

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Any]
"""Takes an operator, its arguments and its result. Returns the result to go on with."""


class NeedsDataError(UnsupportedError):
    """The module cannot run on shapes alone."""


class Example(NamedTuple):
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class DryRun(_torch.TorchDispatchMode):
    """Runs a module on stand-ins for its tensors, and shows each operator to `observe`. The stand-
    ins are fake tensors, which hold no data, or with `real` copies."""

    supports_higher_order_operators = True

    def __init__(self, observe: Observer, real: bool = False) -> None:
        super().__init__()
        self.observe = observe
        self.fake_mode = None if real else _torch.FakeTensorMode(allow_non_fake_inputs=True)
        self.abstract = False  # whether any of the user's own tensors has no data
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        self._storages: dict[int, Tensor] = {}

    @property
    def stand_ins(self) -> list[Tensor]:
        return [stand_in for _, stand_in in self._made.values()]

    @contextlib.contextmanager
    def of(self, module: nn.Module, example: Example) -> Iterator[Example]:
        """Put stand-ins in `module` for the time being, and yield those for `example`."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_torch.undisturbed())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(patched(_torch.QUIET_FAKES))
            stack.enter_context(untouched(module, real=self.fake_mode is None))
            for attributes in map(vars, module.modules()):
                attributes.update({key: self._swapped(each) for key, each in attributes.items()})
            if isinstance(module, GraphModule):  # an interpreter takes every argument by position
                bound = inspect.signature(module.forward).bind(*example.args, **example.kwargs)
                bound.apply_defaults()
                example = Example(
                    tuple(bound.arguments.values()) if bound.kwargs else bound.args, {}
                )
            found, spec = flatten(tuple(example))
            example = Example(*unflatten(spec, [self._stand_in(leaf) for leaf in found]))
            stack.enter_context(self.fake_mode or contextlib.nullcontext())
            try:
                with self:
                    yield example
            except _NEED_DATA as error:
                where = users_line(error)
                raise NeedsDataError(
                    f"the module cannot run on shapes alone: {error} needs real data{where}."
                    " Use tensor operators of fixed shape there, such as torch.where"
                ) from error

    def _swapped(self, value: Any) -> Any:
        """Containers are copied, so that whatever forward stores in them is forgotten."""
        if not isinstance(value, (dict, list, set)):
            return self._stand_in(value)
        copied = copy.copy(value)
        if not isinstance(copied, set):
            for key in list(copied) if isinstance(copied, dict) else range(len(copied)):
                if isinstance(copied[key], Tensor):
                    copied[key] = self._stand_in(copied[key])
        return copied

    def _stand_in(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._made:
            if nn.parameter.is_lazy(value):
                raise UnsupportedError("a lazy module has no weights yet: call it once first")
            if not has_storage(value):
                raise UnsupportedError(
                    f"cannot count the bytes of a {type(value).__name__} that is sparse, nested,"
                    " quantized or a subclass: use plain, dense tensors"
                )
            self.abstract |= value.is_meta or isinstance(value, _torch.FakeTensor)
            with _torch.undisturbed(), torch.enable_grad():
                self._made[id(value)] = value, self._imitate(value)
        return self._made[id(value)][1]

    def _imitate(self, tensor: Tensor) -> Tensor:
        key = _torch.storage_id(tensor)
        if key not in self._storages:
            self._storages[key] = self._new_storage(tensor)
        made = self._storages[key]
        with self.fake_mode or contextlib.nullcontext():
            if made.dim():
                made = made.view(tensor.dtype)
                made = made.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                made = made.detach()
            if not tensor.is_leaf:
                return with_history(made)
        if isinstance(tensor, nn.Parameter):
            _torch.pose_as_parameter(made)
        return made.requires_grad_(tensor.requires_grad)

    def _new_storage(self, tensor: Tensor) -> Tensor:
        if self.fake_mode is None:
            return whole_storage(tensor).clone()
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        # Meta tensors would pick kernels that no real device runs, so they stand in as CPU ones.
        device = _CPU if tensor.is_meta else tensor.device
        if length == 1 and not tensor.dim() and tensor.dtype is torch.int64:
            # Python often reads a counter, as BatchNorm does for a cumulative average.
            count = 0 if tensor.is_meta or isinstance(tensor, _torch.FakeTensor) else int(tensor)
            with self.fake_mode:
                return torch.tensor(count, device=device)
        with self.fake_mode:
            return torch.empty(length, dtype=tensor.dtype, device=device)

    def _operand(self, value: Any) -> Any:
        """Tensors from closures and globals, and the device in a graph traced on meta tensors."""
        if isinstance(value, torch.device) and value.type == "meta":
            return _CPU
        return (
            value if getattr(value, "fake_mode", None) is self.fake_mode else self._stand_in(value)
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, _torch.OpOverload) or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if self.fake_mode is None:
            if describe(op).has_hidden_state:
                raise UnsupportedError(
                    f"the module cannot run on shapes alone, and {op} may have effects on real"
                    f" tensors{users_line()}. If it has none, give it to allow_rerun"
                )
            return self.observe(op, args, kwargs, op(*args, **kwargs))
        if op is not torch.ops.aten.lift_fresh.default:
            args, kwargs = map_leaves(self._operand, (args, kwargs))
        with shapes_only(self.fake_mode, op, args, kwargs):
            result = op(*args, **kwargs)
        return self.observe(op, args, kwargs, result)


def new_tensors(args: Any, kwargs: Any, result: Any) -> list[Tensor]:
    """The tensors in an operator's result that own a storage which it has just made."""
    old = {_torch.storage_id(leaf) for leaf in leaves((args, kwargs)) if has_storage(leaf)}
    made = {_torch.storage_id(leaf): leaf for leaf in leaves(result) if has_storage(leaf)}
    return [tensor for storage, tensor in made.items() if storage not in old]
