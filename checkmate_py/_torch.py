"""Private names of torch that we rely on, gathered so that a new release breaks few files."""

import contextlib
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch.utils.checkpoint
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload, OpOverloadPacket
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
from torch.utils._pytree import tree_leaves, tree_unflatten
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
    "tree_leaves",
]

_VERSION = operator.attrgetter("_version")

FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"
SIGNS_OF_FAKES = (
    "faketensor",
    "fake tensor",
    "meta tensor",
    "data pointer",
    "data-dependent",
    "torchscript",
)
MODULE_CALL = "_call_impl"
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
COMPILED_CALL = "_compiled_call_impl"
OPERATORS = (OpOverload, OpOverloadPacket)  # they cache things in their attributes as they are used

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


def copy_lazy_signs(source: torch.Tensor, target: torch.Tensor) -> None:
    """Make `target` a conjugated or negated view of its storage, if `source` is one."""
    set_lazy_signs(target, source.is_conj(), source.is_neg())


def set_lazy_signs(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_reaches(tensor: torch.Tensor) -> bool:
    """Whether the backward that is now running has a use for the gradient of `tensor`."""
    node = torch.autograd.graph.get_gradient_edge(tensor).node
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # it will not answer for a leaf that `autograd.grad` asks for
        return True


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def overloads_of(op: Any) -> list[OpOverload]:
    op = getattr(op, "_opoverload", op)  # as `custom_op` wraps it
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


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
        kind.__torch_function__ is NO_TORCH_FUNCTION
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


Switch = tuple[Callable[[], Any], Callable[[Any], None]]


def _switch(name: str) -> Switch:
    write = getattr(torch._C, f"_set_{name}")
    return (
        getattr(torch._C, f"_get_{name}"),
        lambda value: write(*value) if isinstance(value, tuple) else write(value),
    )


def _older_switch(name: str) -> Switch:
    """The older interface to TF32 raises where the newer one has set what it cannot express."""
    read, write = _switch(name)

    def read_if_expressible() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return read_if_expressible, lambda value: None if value is None else write(value)


def onednn_precision(op: str) -> str:
    """What float32 is rounded to inside a "conv" or a "matmul"."""
    return torch._C._get_fp32_precision_getter("mkldnn", op).replace("none", "ieee")


def _precision_switch(backend: str, op: str) -> Switch:
    read = partial(torch._C._get_fp32_precision_getter, backend, op)

    def write(value: str) -> None:
        torch._C._set_fp32_precision_setter(backend, op, "none")  # inherit it, if that will do
        if read() != value:
            torch._C._set_fp32_precision_setter(backend, op, value)

    return read, write


# What a kernel consults as it runs. Setting one can set those after it, so the order matters.
KERNEL_SWITCHES: tuple[Switch, ...] = (
    (
        lambda: (
            torch._C._get_deterministic_algorithms(),
            torch._C._get_deterministic_algorithms_warn_only(),
        ),
        lambda value: torch._C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    *map(_switch, ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled")),
    *map(_switch, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    _switch("cublas_allow_bf16_reduced_precision_reduction"),
    _switch("cublas_allow_fp16_reduced_precision_reduction"),
    _switch("cublas_allow_fp16_accumulation"),
    *map(_older_switch, ("float32_matmul_precision", "cudnn_allow_tf32")),
    _precision_switch("generic", "all"),
    *(
        _precision_switch(backend, op)
        for backend in ("cuda", "mkldnn")
        for op in ("all", "matmul", "conv", "rnn")
    ),
)


def attention_switches() -> tuple[Any, ...]:
    """The settings that choose which operators `scaled_dot_product_attention` turns into."""
    core = torch._C
    return (
        core._get_flash_sdp_enabled(),
        core._get_mem_efficient_sdp_enabled(),
        core._get_math_sdp_enabled(),
        core._get_cudnn_sdp_enabled(),
        core._get_math_sdp_allow_fp16_bf16_reduction(),
        core._get_sdp_priority_order(),
    )


def set_attention_switches(values: tuple[Any, ...]) -> None:
    names = "use_flash", "use_mem_efficient", "use_math", "use_cudnn"
    writers = [getattr(torch._C, f"_set_sdp_{name}") for name in names]
    writers += [torch._C._set_math_sdp_allow_fp16_bf16_reduction, torch._C._set_sdp_priority_order]
    for write, value in zip(writers, values, strict=True):
        write(value)


def choose_attention(query: torch.Tensor) -> None:
    """The first choice of an attention back end on a card sets the order of preference."""
    has_math = torch._C._get_math_sdp_enabled()
    try:
        torch._C._set_sdp_use_math(True)  # the user may have left on only those that refuse `query`
        torch._fused_sdp_choice(query, query, query)
    finally:
        torch._C._set_sdp_use_math(has_math)


def allocator_settings() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()["allocator_settings"]


def allocator_segments() -> list[dict[str, Any]]:
    return torch.cuda.memory._snapshot()["segments"]


# A quick way to notice new settings, which torch 2.11 lacks.
allocator_settings_text: Callable[[], str] = getattr(
    torch._C, "_accelerator_getAllocatorSettings", str
)


def fake_mode_without_addresses(shape_env: ShapeEnv | None) -> FakeTensorMode:
    """Its tensors raise when native code asks for their address, and do not give it a null one."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def run_composite(op: Any, *args: Any) -> Any:
    """Run the C++ body of an operator made of others, so that a dispatch mode sees those."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def flatten_rnn_weights(weights: list[torch.Tensor], *description: Any) -> None:
    """Move `weights` into one new storage, in the order that cuDNN reads."""
    torch._cudnn_rnn_flatten_weight(weights, *description)


@contextlib.contextmanager
def autograd_on() -> Iterator[None]:
    """Undo whatever has switched autograd off for this thread, `below_autograd` included."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for key in keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def bare_backward(output: torch.Tensor) -> None:
    """`output.backward()`, handing autograd's threads no Python object to release."""
    torch.autograd.Variable._execution_engine.run_backward(
        (output,), (torch.empty_like(output),), False, False, (), True, True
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
    name = checkpoint_generator_name()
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
    if is_profiling():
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


modes_off = torch._C._DisableTorchDispatch
transforms_off = torch._C._DisableFuncTorch
is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
lazy_clone = torch._lazy_clone
running_node = torch._C._current_autograd_node
dispatch_keys = torch._C._dispatch_keys
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
ENGINE_CALL = "_engine_run_backward"
CROSS_ENTROPY = torch._C._nn, "cross_entropy_loss"


def eager_stance() -> tuple[Any, str, Any]:
    """Where `torch.compile` keeps its stance, and the one under which it compiles nothing."""
    frames = importlib.import_module("torch._dynamo.eval_frame")
    return frames, "_stance", frames.DynamoStance("force_eager")


def identity(tensor: torch.Tensor) -> int:
    """The same for as long as anyone, autograd included, holds this very tensor."""
    return tensor._cdata


DATA: Any = vars(torch._C.TensorBase)["data"]


def checkpoint_generator_name() -> str:
    """The generator that stands round forward in the non-reentrant `torch.utils.checkpoint`."""
    name = "_checkpoint_without_reentrant_generator"
    return f"{name}_impl" if hasattr(torch.utils.checkpoint, f"{name}_impl") else name


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_builtin_node(node: Any) -> bool:
    """Whether its backward is one of torch's own formulas, and so calls only operators."""
    return getattr(torch._C._functions, type(node).__name__, None) is type(node)  # type: ignore[attr-defined]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_viewed(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor refers to `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) > 1  # type: ignore[attr-defined]


def key_of(storage: torch.UntypedStorage) -> int:
    """What `storage_id` gives for a tensor on `storage`."""
    return storage._cdata  # type: ignore[attr-defined]


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return issubclass(type(base_of(tensor)), torch.nn.Parameter)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its storage and its geometry say all that there is to know of its values."""
    return (
        tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (tensor._is_zerotensor() or dispatch_keys(tensor).has(torch._C.DispatchKey.Python))
        and torch._C._has_storage(tensor)
    )


def storages_behind(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The memory of a tensor that need not be ordinary. That of a subclass is its own affair."""
    if dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or tensor.is_meta:
        return []
    parts = [tensor] if torch._C._has_storage(tensor) and not tensor._is_zerotensor() else []
    if tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [each.untyped_storage() for each in parts]


def is_composite(op: Any) -> bool:
    """Whether it is made of other operators. Only where autograd is off does a mode see one."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def sharing_versions() -> contextlib.AbstractContextManager[Any]:
    """Inside a dispatch mode, let `detach` share its tensor's version counter, as outside one."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def dispatch_modes() -> list[Any]:
    """From the outermost in."""
    count = torch._C._len_torch_dispatch_stack()
    return list(map(torch._C._get_dispatch_stack_at, range(count)))


@contextlib.contextmanager
def modes_set_to(modes: Sequence[Any]) -> Iterator[None]:
    def replace(old: Sequence[Any], new: Sequence[Any]) -> None:
        for mode in reversed(old):
            torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
        for mode in new:
            torch._C._push_on_torch_dispatch_stack(mode)

    before = dispatch_modes()
    replace(before, modes)
    try:
        yield
    finally:
        replace(modes, before)


def saved_tensor_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


@contextlib.contextmanager
def saved_tensor_hooks_lifted() -> Iterator[None]:
    """Take the innermost pack and unpack hooks away for a while."""
    hooks = torch._C._autograd
    pair = hooks._top_saved_tensors_default_hooks(True)
    hooks._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        hooks._push_saved_tensors_default_hooks(*pair)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def current_stream() -> int:
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def requested_bytes(device: torch.device) -> tuple[dict[str, int], dict[str, dict[str, int]]]:
    """The CUDA allocator's counters of bytes, and those of blocks by pool."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return statistics["requested_bytes"]["all"], statistics["allocation"]


FX_CODE_FILES = ("<eval_with_key>", "fx_generated_")
TREE_SPECS = (torch.utils._pytree.TreeSpec, *torch.utils._pytree.TreeSpec.__subclasses__())
FUNCTION_BASES = (torch._C._FunctionBase,)
# What torch's own modules keep in order to notice new weights, which the guard notices too.
MODULE_BOOKKEEPING = ("_flat_weight_refs",)
_NATIVE_FUNCTIONS = {
    id(each): each
    for holder in operator.attrgetter("_VariableFunctions", "_nn", "_fft", "_linalg", "_special")(
        torch._C
    )
    for each in (getattr(holder, name) for name in dir(holder) if not name.startswith("__"))
}


def is_operator(value: Any) -> bool:
    """Whether calling `value` does nothing but run torch's operators."""
    kinds = (*OPERATORS, torch.library.CustomOpDef)
    return id(value) in _NATIVE_FUNCTIONS or issubclass(type(value), kinds)


def function_of(node: Any) -> type:
    """The `autograd.Function` that made this node."""
    return node._forward_cls


function_mode_stack = torch.overrides._get_current_function_mode_stack


@contextlib.contextmanager
def function_modes_set_to(modes: Sequence[Any]) -> Iterator[None]:
    def replace(new: Sequence[Any]) -> None:
        for _ in function_mode_stack():
            torch._C._pop_torch_function_stack()
        for mode in new:
            torch._C._push_on_torch_function_stack(mode)

    before = function_mode_stack()
    replace(modes)
    try:
        yield
    finally:
        replace(before)


def function_modes() -> list[tuple[type, Any]]:
    """The class of each function mode now in force, and the default device if it sets one."""
    return [(type(mode), vars(mode).get("device")) for mode in function_mode_stack()]


def own_attributes(tensor: torch.Tensor) -> set[str]:
    """The names of the Python attributes that a tensor has, other than those of every fake,
    and the marks that `torch.compile` leaves on what it takes and returns."""
    names = {name for name in vars(tensor) if "_dynamo_" not in name and name != "_specialize_on"}
    if type(tensor) is FakeTensor:
        names -= {"constant", "fake_device", "fake_mode", "pytype", "real_tensor", "dispatch_keys"}
        return {name for name in names if not name.startswith("_")}
    return names
