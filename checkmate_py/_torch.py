"""Every private name of torch that we rely on, so that a new release breaks one file."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedFakeTensorException,
    UnsupportedOperatorException,
)
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_unflatten
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "PythonPrinter",
    "ShapeEnv",
    "TorchDispatchMode",
    "UnsupportedFakeTensorException",
    "UnsupportedOperatorException",
    "enable_python_dispatcher",
]

_VERSION = operator.attrgetter("_version")

FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"
SIGNS_OF_FAKES = ("faketensor", "fake tensor", "meta tensor", "data pointer", "data-dependent")
MODULE_CALL = "_call_impl"
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
COMPILED_CALL = "_compiled_call_impl"

autocast_off = torch._C._DisableAutocast
below_autograd = torch._C._AutoDispatchBelowAutograd
function_modes_off = torch._C.DisableTorchFunction
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
dict_version: Callable[[Any], int] = torch._C._dynamo.guards.dict_version
tracing = torch._C._is_tracing
next_node_number = torch.autograd._get_sequence_nr


def running_node_number() -> int | None:
    """The number that the autograd node now running was given in forward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def pose_as_parameter(fake: torch.Tensor) -> None:
    fake._is_param = True  # type: ignore[attr-defined]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def fastest_callable(op: Any) -> Any:
    """`op` without its Python wrapper."""
    return op._op if isinstance(op, OpOverload) else op


def generator_id(generator: torch.Generator) -> int:
    """The same for every Python object that names one generator."""
    return generator._cdata  # type: ignore[attr-defined]


def same_metadata_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that tensors have the metadata of these. Under a new mode it also says no."""
    guards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def release_saved_tensors(ctx: Any) -> None:
    """Drop autograd's own hold on what `ctx` saved, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:  # a tensor made under inference_mode has no counter
        return list(map(version, tensors))


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves torch.func."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class leaves every operator as it is."""
    kind = type(tensor)
    return kind in (torch.Tensor, FakeTensor) or (
        kind.__torch_function__ is torch._C._disabled_torch_function_impl
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def under_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def global_module_hooks() -> list[Any]:
    module = torch.nn.modules.module
    return [hook for name in MODULE_HOOKS for hook in getattr(module, f"_global{name}").values()]


def kernel_switches() -> tuple[Any, ...]:
    """The global settings that choose between kernels."""
    core = torch._C
    return (
        core._get_deterministic_algorithms(),
        core._get_mkldnn_enabled(),
        core._get_cudnn_enabled(),
        core._get_cudnn_benchmark(),
        core._get_cudnn_deterministic(),
        core._get_flash_sdp_enabled(),
        core._get_mem_efficient_sdp_enabled(),
        core._get_math_sdp_enabled(),
        core._get_cudnn_sdp_enabled(),
    )


def new_symbol(shape_env: ShapeEnv, example: int, name: str) -> Any:
    symbol = shape_env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example)


def structured_call(module: torch.fx.GraphModule, flat: list[Any]) -> Any:
    """The arguments of a graph module whose placeholders are `flat`; None if they are flat."""
    info = getattr(module.graph._codegen, "pytree_info", None)
    return None if info is None else tree_unflatten(flat, info.in_spec)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hide our own work from the user's dispatch modes and saved-tensor hooks."""
    hooks = torch._C._autograd
    suspended = []
    while (pair := hooks._top_saved_tensors_default_hooks(True)) is not None:
        suspended.append(pair)
        hooks._pop_saved_tensors_default_hooks()
    try:
        with _disable_current_modes():
            yield
    finally:
        for pair in reversed(suspended):
            hooks._push_saved_tensors_default_hooks(*pair)


@contextlib.contextmanager
def intercept_functions(intercept: Callable[..., Any]) -> Iterator[None]:
    """Send each `autograd.Function.apply` through `intercept(cls, apply, args, kwargs)`."""
    original = vars(torch.autograd.Function)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return intercept(cls, original.__get__(None, cls), args, kwargs)

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)):
        yield


@contextlib.contextmanager
def checkpoint_passes_through(applies: Callable[[], bool]) -> Iterator[None]:
    """Make the non-reentrant `torch.utils.checkpoint` a plain call wherever `applies()`."""
    name = "_checkpoint_without_reentrant_generator"
    if hasattr(torch.utils.checkpoint, f"{name}_impl"):
        name += "_impl"
    original = getattr(torch.utils.checkpoint, name)

    def around_forward(*args: Any, **kwargs: Any) -> Any:
        return (None for _ in range(1)) if applies() else original(*args, **kwargs)

    with mock.patch.object(torch.utils.checkpoint, name, around_forward):
        yield


def cpu_allocations(function: Callable[[], Any]) -> tuple[Any, list[int]]:
    """Call `function`; return its result and the CPU allocator's events, frees being negative.

    The legacy profiler is silent and belongs to one thread, so that, unlike `torch.profiler`, it
    can work beside a profiler that the user is running.
    """
    if torch.autograd._profiler_enabled():
        with ThreadPoolExecutor(max_workers=1) as elsewhere:
            return elsewhere.submit(cpu_allocations, function).result()
    memory_only: Any = (ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    config = ProfilerConfig(*memory_only)
    torch.autograd._enable_profiler_legacy(config)
    try:
        result = function()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    if len(threads) > 1 and events:
        origin = events[0]
        events.sort(key=origin.cpu_elapsed_us)
    return result, [event.cpu_memory_usage() for event in events]


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], Any]] | None:
    """The pack and unpack hooks now in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def versions_preserved(tensors: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Hide from autograd any edits of `tensors`, which the caller must undo."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(counted)
