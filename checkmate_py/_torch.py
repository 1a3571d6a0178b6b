"""Private names of torch that we rely on, gathered so that a new release breaks few files.

A name that the running release lacks costs only the features that use it. So reach each through
`private`, which gives a stand-in that raises when it is used. For one that is read off an object,
declare it with `needs`, or read it with `attribute`. Also declare one that undoes a change, so
that the change is never made.
"""

import contextlib
import importlib.util
import inspect
import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
import torch.utils.checkpoint

from .errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

_TESTED = "2.11 to 2.16"


def _lacking(path: str) -> UnsupportedError:
    cause = f"torch {torch.__version__} has no torch.{path}"
    error = UnsupportedError(
        f"{cause}, which checkmate_py needs for this. Upgrade checkmate_py, or use a release of"
        f" torch from {_TESTED}."
    )
    error.cause = cause
    return error


class _Missing(type):
    """Stands in for a name that torch lacks. It is a class, so that it can be a base class, an
    annotation, an entry of a table or what an `except` names, and only its use raises."""

    path: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise _lacking(cls.path)

    def __instancecheck__(cls, instance: Any) -> NoReturn:
        raise _lacking(cls.path)

    def __subclasscheck__(cls, subclass: Any) -> NoReturn:
        raise _lacking(cls.path)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls


def is_missing(value: Any) -> bool:
    return isinstance(value, _Missing)


def _find(path: str) -> Any:
    """What torch has at this dotted path, imported if need be, or else a stand-in."""
    found: Any = torch
    for name in path.split("."):
        if not hasattr(found, name) and hasattr(found, "__path__"):
            module = f"{found.__name__}.{name}"
            if importlib.util.find_spec(module) is not None:
                found = importlib.import_module(module)
                continue
        if not hasattr(found, name):
            return _Missing(name, (Exception,), {"path": path})
        found = getattr(found, name)
    return found


find = _find
"""For a module that is to be patched, or whose settings are read: `private` gives a copy."""


class _Namespace:
    """One of torch's modules, with a stand-in for each name that it lacks. It keeps each function
    and class that it finds, so a later look costs no more than one at the module itself."""

    def __init__(self, prefix: str) -> None:
        self.__prefix = prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = _find(self.__prefix + name)
        if isinstance(found, ModuleType):
            found = _Namespace(f"{self.__prefix}{name}.")
        elif not callable(found):
            return found  # a setting, which may change
        vars(self)[name] = found
        return found


def needs(*paths: str) -> Callable[[F], F]:
    """Leave a function as it is if torch has these names, and otherwise have it raise."""

    def checked(function: F) -> F:
        return next(filter(is_missing, map(_find, paths)), function)

    return checked


def attribute(holder: Any, name: str) -> Any:
    """`getattr`, for a private attribute of one of torch's modules, classes or objects."""
    if is_missing(holder):
        raise _lacking(holder.path)
    try:
        return getattr(holder, name)
    except AttributeError as error:
        if isinstance(holder, ModuleType):
            home = holder.__name__
        else:
            kinds = (holder if isinstance(holder, type) else type(holder)).__mro__
            kind = next((each for each in kinds if each.__module__.startswith("torch.")), kinds[0])
            home = f"{kind.__module__}.{kind.__name__}"
        raise _lacking(f"{home}.{name}".removeprefix("torch.")) from error


if TYPE_CHECKING:
    import torch as private
    from torch import _C as core
    from torch._ops import OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    private, core = _Namespace(""), _Namespace("_C.")
    OpOverload, OpOverloadPacket = private._ops.OpOverload, private._ops.OpOverloadPacket
    FakeTensor = private._subclasses.fake_tensor.FakeTensor
    FakeTensorMode = private._subclasses.fake_tensor.FakeTensorMode
    ShapeEnv = private.fx.experimental.symbolic_shapes.ShapeEnv
    TorchDispatchMode = private.utils._python_dispatch.TorchDispatchMode

aten: Any = private.ops.aten
"""`torch.ops.aten`, for a module that names a private operator. A rule for one that torch lacks
then matches no call."""

DataDependentOutputException = _find("_subclasses.fake_tensor.DataDependentOutputException")
DynamicOutputShapeException = _find("_subclasses.fake_tensor.DynamicOutputShapeException")
UnsupportedFakeTensorException = _find("_subclasses.fake_tensor.UnsupportedFakeTensorException")
UnsupportedOperatorException = _find("_subclasses.fake_tensor.UnsupportedOperatorException")
PythonPrinter = _find("utils._sympy.printers.PythonPrinter")
enable_python_dispatcher = _find("_dispatch.python.enable_python_dispatcher")
tree_leaves = _find("utils._pytree.tree_leaves")
tree_flatten = _find("utils._pytree.tree_flatten")
tree_unflatten = _find("utils._pytree.tree_unflatten")
_ConstantSource = _find("_dynamo.source.ConstantSource")

_VERSION = operator.attrgetter("_version")

# It logs each error that it raises.
QUIET_FAKES = logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True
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
HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs",
)  # fmt: skip
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
COMPILED_CALL = "_compiled_call_impl"
OPERATORS = (OpOverload, OpOverloadPacket)  # they cache things in their attributes as they are used

autocast_off = core._DisableAutocast
below_autograd = core._AutoDispatchBelowAutograd
function_modes_off = core.DisableTorchFunction
function_modes_on = core._EnableTorchFunction
keeps_graph = core._autograd._get_current_graph_task_keep_graph
storage_id: Callable[[torch.Tensor], int] = core._storage_address  # type: ignore[attr-defined]
dict_version: Callable[[Any], int] = core._dynamo.guards.dict_version
tracing = core._is_tracing
next_node_number = private.autograd._get_sequence_nr


def running_node_number() -> int | None:
    """The number that the autograd node now running was given in forward."""
    node = core._current_autograd_node()
    return None if node is None else node_number(node)


def pose_as_parameter(fake: torch.Tensor) -> None:
    fake._is_param = True  # type: ignore[attr-defined]


def copy_lazy_signs(source: torch.Tensor, target: torch.Tensor) -> None:
    """Make `target` a conjugated or negated view of its storage, if `source` is one."""
    set_lazy_signs(target, source.is_conj(), source.is_neg())


def set_lazy_signs(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    core._set_conj(tensor, is_conj)
    core._set_neg(tensor, is_neg)


@needs("autograd.Variable._execution_engine.queue_callback")
def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_reaches(tensor: torch.Tensor) -> bool:
    """Whether the backward that is now running has a use for the gradient of `tensor`."""
    if private.autograd._is_checkpoint_valid():  # it was given no inputs, and so wants them all
        return True
    node = torch.autograd.graph.get_gradient_edge(tensor).node
    try:
        return core._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # it will not answer for a leaf that `autograd.grad` asks for
        return True


def schema(op: Any) -> torch.FunctionSchema:
    try:
        return op._schema
    except AttributeError:
        if isinstance(op, OpOverload):
            raise _lacking("_ops.OpOverload._schema") from None
        raise


def overloads_of(op: Any) -> list[OpOverload]:
    op = getattr(op, "_opoverload", op)  # as `custom_op` wraps it
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def fastest_callable(op: Any) -> Any:
    """`op` without its Python wrapper."""
    return getattr(op, "_op", op) if isinstance(op, OpOverload) else op


@needs("Generator._cdata")
def generator_id(generator: torch.Generator) -> int:
    """The same for every Python object that names one generator."""
    return generator._cdata  # type: ignore[attr-defined]


def same_metadata_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that tensors have the metadata of these. Under a new mode it also says no."""
    guards = core._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_saved_tensor_hooks() -> bool:
    return core._autograd._top_saved_tensors_default_hooks(True) is not None


@needs("_C._FunctionBase.maybe_clear_saved_tensors")
def release_saved_tensors(ctx: Any) -> None:
    """Drop autograd's own hold on what `ctx` saved, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


@needs("Tensor._version")
def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@needs("Tensor._version")
def versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:  # a tensor made under inference_mode has no counter
        return list(map(version, tensors))


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class leaves every operator as it is."""
    kind = type(tensor)
    return kind in (torch.Tensor, FakeTensor) or (
        kind.__torch_function__ is NO_TORCH_FUNCTION
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


@needs("autograd.forward_ad._current_level")
def under_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return core._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


_GLOBAL_HOOKS = operator.attrgetter(*(f"_global{name}" for name in MODULE_HOOKS))


@needs(*(f"nn.modules.module._global{name}" for name in MODULE_HOOKS))
def global_module_hooks() -> list[Any]:
    tables = _GLOBAL_HOOKS(torch.nn.modules.module)
    return [hook for table in tables for hook in table.values()] if any(tables) else []


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of it does more than its forward."""
    is_plain = getattr(type(module), MODULE_CALL) is getattr(torch.nn.Module, MODULE_CALL)
    return not is_plain or any(map(vars(module).get, MODULE_HOOKS)) or bool(global_module_hooks())


def is_fsdps(module_name: object) -> bool:
    """Whether this names one of the Python modules that FSDP is made of, or ours that lends a
    layer its weights in the same way."""
    return ".fsdp." in str(module_name) or str(module_name).endswith(".state.streaming")


def has_fsdp_hooks(module: torch.nn.Module) -> bool:
    """Whether FSDP gathers this module's weights before each forward."""
    hooks = vars(module)[FORWARD_PRE_HOOKS].values()
    return bool(hooks) and any(is_fsdps(getattr(hook, "__module__", "")) for hook in hooks)


def is_ddps_idle_sink(function: type, args: Any) -> bool:
    """With a static graph, DDP's first backward must pass through that function."""
    return function.__name__ == "_DDPSink" and not args[0]().static_graph


excluded_keys = core._dispatch_tls_local_exclude_set


@needs("_C._ForceDispatchKeyGuard")
def excluding_only(keys: Any) -> Any:
    """Native code that asks for a tensor's value may have switched autograd and our modes off."""
    return core._ForceDispatchKeyGuard(core._dispatch_tls_local_include_set(), keys)


no_torch_function: Any = core._disabled_torch_function_impl


@needs("Tensor._make_subclass")
def as_subclass(kind: type, data: torch.Tensor) -> Any:
    """A frozen weight of this class, whatever its own constructor asks for."""
    return torch.Tensor._make_subclass(kind, data, False)


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Have clipping take the same kernels for this subclass as for plain tensors."""
    private.utils._foreach_utils._foreach_supported_types.append(kind)


def is_the_sanitizer(frame: Any) -> bool:
    return frame.f_globals.get("__name__") == "torch.cuda._sanitizer"


def note_a_step(optimizer: Any) -> None:
    """A scheduler warns if it is stepped before this."""
    optimizer._opt_called = True


def say_that_steps_are_noted(step: Any) -> None:
    step._wrapped_by_lr_sched = True


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` has wrapped this module, or its `compile` has been called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


Switch = tuple[Callable[[], Any], Callable[[Any], None]]


def _switch(name: str) -> Switch:
    write = getattr(core, f"_set_{name}")
    return (
        getattr(core, f"_get_{name}"),
        lambda value: write(*value) if isinstance(value, tuple) else write(value),
    )


def _cuda_switch(name: str) -> Switch:
    """Only a process that uses a GPU needs torch to have this one."""
    read, write = _switch(name)
    if is_missing(read):
        return lambda: read() if torch.cuda.is_initialized() else None, write
    return read, write


def _older_switch(name: str) -> Switch:
    """The older interface to TF32 raises where the newer one has set what it cannot express.
    A release that has dropped it loses nothing, since the newer one is read too."""
    read, write = _switch(name)
    if is_missing(read):
        return lambda: None, write

    def read_if_expressible() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return read_if_expressible, lambda value: None if value is None else write(value)


def _precision_switch(backend: str, op: str) -> Switch:
    read = partial(core._get_fp32_precision_getter, backend, op)

    def write(value: str) -> None:
        core._set_fp32_precision_setter(backend, op, "none")  # inherit it, if that will do
        if read() != value:
            core._set_fp32_precision_setter(backend, op, value)

    return read, write


# What a kernel consults as it runs. Setting one can set those after it, so the order matters.
KERNEL_SWITCHES: tuple[Switch, ...] = (
    (
        lambda: (
            core._get_deterministic_algorithms(),
            core._get_deterministic_algorithms_warn_only(),
        ),
        lambda value: core._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    *map(_switch, ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled")),
    *map(_cuda_switch, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    _cuda_switch("cublas_allow_bf16_reduced_precision_reduction"),
    _cuda_switch("cublas_allow_fp16_reduced_precision_reduction"),
    _cuda_switch("cublas_allow_fp16_accumulation"),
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
    writers = [getattr(core, f"_set_sdp_{name}") for name in names]
    writers += [
        core._set_math_sdp_allow_fp16_bf16_reduction,
        core._set_sdp_priority_order,
    ]
    for write, value in zip(writers, values, strict=True):
        write(value)


def choose_attention(query: torch.Tensor) -> None:
    """The first choice of an attention back end on a card sets the order of preference."""
    has_math = core._get_math_sdp_enabled()
    try:
        core._set_sdp_use_math(True)  # the user may have left on only those that refuse `query`
        private._fused_sdp_choice(query, query, query)
    finally:
        core._set_sdp_use_math(has_math)


def allocator_settings() -> dict[str, Any]:
    return private.cuda.memory._snapshot()["allocator_settings"]


def allocated_bytes(card: torch.device) -> int:
    """`torch.cuda.memory_allocated`, in a fraction of its time."""
    return core._cuda_memoryStats(card.index)["allocated_bytes"]["all"]["current"]


def stranded_bytes(card: torch.device) -> int:
    """What is free but shares a segment with a tensor, and so cannot be given back."""
    return core._cuda_memoryStats(card.index)["inactive_split_bytes"]["all"]["current"]


def allocator_segments() -> list[dict[str, Any]]:
    return private.cuda.memory._snapshot()["segments"]


# A quick way to notice new settings, which torch 2.11 lacks.
_settings_text = _find("_C._accelerator_getAllocatorSettings")
allocator_settings_text: Callable[[], str] = str if is_missing(_settings_text) else _settings_text


_BLAS_SIZES = [_find(f"_C._cuda_get{name}WorkspaceSize") for name in ("Cublas", "CublasLt")]
_BLAS_SIZES = [each for each in _BLAS_SIZES if not is_missing(each)]  # in 2.11 they are fixed


def blas_workspace_settings() -> tuple[int, ...]:
    """The sizes that cuBLAS's workspaces are set to, which a program may change as it runs."""
    return tuple(map(operator.call, _BLAS_SIZES)) if torch.cuda.is_initialized() else ()


def fake_mode_without_addresses(shape_env: ShapeEnv | None) -> FakeTensorMode:
    """Its tensors raise when native code asks for their address, and do not give it a null one."""
    with private._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env)


def run_composite(op: Any, *args: Any) -> Any:
    """Run the C++ body of an operator made of others, so that a dispatch mode sees those."""
    return attribute(op, "_op_dk")(core.DispatchKey.CompositeImplicitAutograd, *args)


def run_cpu_kernel(op: Any, *args: Any) -> Any:
    """Run an operator's kernel directly, so that a dispatch mode sees what that calls."""
    return attribute(op, "_op_dk")(core.DispatchKey.CPU, *args)


@contextlib.contextmanager
def autograd_on() -> Iterator[None]:
    """Undo whatever has switched autograd off for this thread, `below_autograd` included."""
    keys, excluded = core.DispatchKey, core._SetExcludeDispatchKeyGuard
    with (
        torch.inference_mode(False),
        excluded(keys.AutogradFunctionality, False),
        excluded(keys.AutogradOther, False),
        sharing_versions(),
        torch.enable_grad(),
    ):
        yield


@needs("autograd.Variable._execution_engine.run_backward")
def bare_backward(output: torch.Tensor) -> None:
    """`output.backward()`, handing autograd's threads no Python object to release."""
    torch.autograd.Variable._execution_engine.run_backward(
        (output,), (torch.empty_like(output),), False, False, (), True, True
    )


def new_symbol(shape_env: ShapeEnv, example: int, name: str) -> Any:
    dynamic = private.fx.experimental.symbolic_shapes.DimDynamic.DYNAMIC
    symbol = shape_env.create_symbol(example, _ConstantSource(name), dynamic)
    return shape_env.create_symintnode(symbol, hint=example)


def structured_call(module: torch.fx.GraphModule, flat: list[Any]) -> Any:
    """The arguments of a graph module whose placeholders are `flat`; None if they are flat."""
    info = getattr(attribute(module.graph, "_codegen"), "pytree_info", None)
    return None if info is None else private.utils._pytree.tree_unflatten(flat, info.in_spec)


@needs("_C._autograd._push_saved_tensors_default_hooks")
@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hide our own work from the user's dispatch modes and saved-tensor hooks."""
    hooks = core._autograd
    suspended = []
    while (pair := hooks._top_saved_tensors_default_hooks(True)) is not None:
        suspended.append(pair)
        hooks._pop_saved_tensors_default_hooks()
    try:
        with private.utils._python_dispatch._disable_current_modes():
            yield
    finally:
        for pair in reversed(suspended):
            hooks._push_saved_tensors_default_hooks(*pair)


_NO_STORAGE = "checkmate_py holds this tensor's values elsewhere: use a clone of it"


@needs("Tensor._make_wrapper_subclass")
def without_storage(
    kind: type, shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    options = {"strides": stride, "storage_offset": offset, "dtype": dtype, "device": device}
    made: torch.Tensor = torch.Tensor._make_wrapper_subclass(kind, shape, **options)  # type: ignore[arg-type]
    # Code that goes round the subclass, as `other.data = made` does, would read a null pointer.
    core._set_storage_data_ptr_access_error_msg(storage_id(made), _NO_STORAGE)  # type: ignore[attr-defined]
    return made


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each object becomes the other tensor, but keeps its attributes. Unlike `swap_tensors`, it
    allows for weak references, views and autograd's own references."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    swap_contents(first, second)


@needs("_C._swap_tensor_impl")
def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each keeps its class too."""
    core._swap_tensor_impl(first, second)


_FREED = (
    "this is a view of a frozen weight that now waits on the host. Keep a clone of it, or give a"
    " budget at which the weights stay on the device"
)
_permit_reading = _find("_C._clear_storage_data_ptr_access_error_msg")  # torch 2.11 lacks it


def set_readable(storage: torch.UntypedStorage, is_readable: bool) -> None:
    """A kernel that read a storage whose memory has been freed would end the process."""
    if not is_missing(_permit_reading):
        if is_readable:
            _permit_reading(storage._cdata)
        else:
            core._set_storage_data_ptr_access_error_msg(storage._cdata, _FREED)  # type: ignore[attr-defined]


@needs("_C._data_address")
def address(tensor: torch.Tensor) -> int:
    """That of its storage, which stays copy-on-write."""
    return core._data_address(tensor)  # type: ignore[attr-defined]


@needs("autograd._disable_profiler_legacy")
def cpu_allocations(function: Callable[[], Any]) -> tuple[Any, list[int]]:
    """Call `function`; return its result and the CPU allocator's events, frees being negative.

    The legacy profiler is silent and belongs to one thread, so that, unlike `torch.profiler`, it
    can work beside a profiler that the user is running.
    """
    if is_profiling():
        with ThreadPoolExecutor(max_workers=1) as elsewhere:
            return elsewhere.submit(cpu_allocations, function).result()
    profiler = core._profiler
    memory_only: Any = (profiler.ProfilerState.CPU, False, True, False, False, False)
    config = profiler.ProfilerConfig(*memory_only, profiler._ExperimentalConfig())  # type: ignore[call-arg]
    private.autograd._enable_profiler_legacy(config)
    try:
        result = function()
    finally:
        threads = private.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    if len(threads) > 1 and events:
        origin = events[0]
        events.sort(key=origin.cpu_elapsed_us)
    return result, [event.cpu_memory_usage() for event in events]


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], Any]] | None:
    """The pack and unpack hooks now in force."""
    return core._autograd._top_saved_tensors_default_hooks(False)


def versions_preserved(tensors: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Hide from autograd any edits of `tensors`, which the caller must undo."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return private.autograd._unsafe_preserve_version_counter(counted)


modes_off = core._DisableTorchDispatch
transforms_off = core._DisableFuncTorch
lazy_clone = private._lazy_clone
bare_einsum = core._VariableFunctions.einsum  # type: ignore[attr-defined]
to_numpy = core.TensorBase.numpy  # with no word to those who listen for writes
running_node = core._current_autograd_node
owns_storage = core._has_storage
dispatch_keys = core._dispatch_keys
NO_TORCH_FUNCTION: Any = core._disabled_torch_function_impl
ENGINE_CALL = "_engine_run_backward"
CROSS_ENTROPY = _find("_C._nn"), "cross_entropy_loss"


def _is_copy_on_write_or_release(tensor: torch.Tensor) -> bool:
    """On a GPU, a storage that has copied itself goes on holding the block that it shared, until
    it is told that nothing reads that any more. Meanwhile its lazy clones are whole copies. So
    whoever learns of the copy also frees the block, as releases before 2.16 did by themselves."""
    if _is_cow_tensor(tensor):
        return True
    _cow_record_done(tensor)
    return False


_is_cow_tensor, _cow_record_done = _find("_C._is_cow_tensor"), _find("_C._cow_record_done")
is_copy_on_write: Callable[[torch.Tensor], bool] = (
    _is_cow_tensor if is_missing(_cow_record_done) else _is_copy_on_write_or_release
)


swap_dynamo_callback: Callable[[Any], Any] = _find("_C._dynamo.eval_frame.set_eval_frame")
"""Gives this thread's last one. With None, the thread leaves the compiled call that it is in."""


def eager_stance() -> tuple[Any, str, Any]:
    """Where `torch.compile` keeps its stance, and the one under which it compiles nothing."""
    frames, kind = _find("_dynamo.eval_frame"), private._dynamo.eval_frame.DynamoStance
    if is_missing(kind):
        return kind, "_stance", kind
    return frames, "_stance", kind("force_eager")


@needs("Tensor._cdata")
def identity(tensor: torch.Tensor) -> int:
    """The same for as long as anyone, autograd included, holds this very tensor."""
    return tensor._cdata


DATA: Any = inspect.getattr_static(torch.Tensor, "data")


# The generator that stands round forward in the non-reentrant `torch.utils.checkpoint`.
_AROUND = "_checkpoint_without_reentrant_generator"
_AROUND = f"{_AROUND}_impl" if hasattr(torch.utils.checkpoint, f"{_AROUND}_impl") else _AROUND
CHECKPOINT_GENERATOR = torch.utils.checkpoint, _AROUND
NORM = private.nn.modules.batchnorm._NormBase


def checkpoint_call() -> tuple[Any, str]:
    """Where `checkpoint` looks up its body at each call, under whichever name it was imported."""
    body = attribute(torch.utils.checkpoint.checkpoint, "__wrapped__")
    if not hasattr(body, "__dynamo_disable"):
        setattr(body, "__dynamo_disable", torch.compiler.disable(body))
    return body, "__dynamo_disable"


def node_number(node: Any) -> int:
    try:
        return node._sequence_nr()
    except AttributeError as error:
        raise _lacking("autograd.graph.Node._sequence_nr") from error


def factor_of(node: Any) -> Any:
    """The Python number by which a node scales its gradient, if any. No unpack hook is called."""
    if node.name() in ("AddBackward0", "SubBackward0", "RsubBackward1"):
        return attribute(node, "_saved_alpha")
    if node.name() in ("MulBackward0", "DivBackward0"):
        other = attribute(node, "_raw_saved_other").data
        is_number = isinstance(other, torch.Tensor) and other.is_cpu and not other.dim()
        return other.item() if is_number else None
    return None


@needs("_C._functions")
def is_builtin_node(node: Any) -> bool:
    """Whether its backward is one of torch's own formulas, and so calls only operators."""
    return getattr(torch._C._functions, type(node).__name__, None) is type(node)  # type: ignore[attr-defined]


@needs("Tensor._backward_hooks", "Tensor._post_accumulate_grad_hooks")
def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    kinds = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for each in kinds if each for hook in each.values()]


_HOOKS = operator.attrgetter("_backward_hooks"), operator.attrgetter("_post_accumulate_grad_hooks")


def any_gradient_hooks(tensors: list[torch.Tensor]) -> bool:
    """With no Python call for each tensor, since every backward asks this of all the weights."""
    return any(map(_HOOKS[0], tensors)) or any(map(_HOOKS[1], tensors))


@needs("UntypedStorage._cdata")
def use_count(storage: torch.UntypedStorage) -> int:
    """How many tensors refer to `storage`."""
    return core._storage_Use_Count(storage._cdata) - 1  # type: ignore[attr-defined]


@needs("UntypedStorage._cdata")
def is_viewed(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor refers to `storage`."""
    return core._storage_Use_Count(storage._cdata) > 1  # type: ignore[attr-defined]


def sharing_storage(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """All but those that are alone on a storage of a GPU's. It is quick, for a block's weights."""
    try:
        storages = list(map(core.TensorBase.untyped_storage, tensors))
    except RuntimeError:  # a sparse one has none
        return tensors
    counts = map(core._storage_Use_Count, map(storage_id, tensors))
    return [
        t for t, count, _ in zip(tensors, counts, storages, strict=True) if count > 2 or t.is_cpu
    ]


@needs("UntypedStorage._cdata")
def key_of(storage: torch.UntypedStorage) -> int:
    """What `storage_id` gives for a tensor on `storage`."""
    return storage._cdata  # type: ignore[attr-defined]


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return issubclass(type(base_of(tensor)), torch.nn.Parameter)


@needs("Tensor._base")
def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


@needs("Tensor._is_zerotensor")
def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its storage and its geometry say all that there is to know of its values."""
    return (
        tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (tensor._is_zerotensor() or dispatch_keys(tensor).has(core.DispatchKey.Python))
        and core._has_storage(tensor)
    )


@needs("Tensor._is_zerotensor")
def storages_behind(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The memory of a tensor that need not be ordinary. That of a subclass is its own affair."""
    if dispatch_keys(tensor).has(core.DispatchKey.Python) or tensor.is_meta:
        return []
    parts = [tensor] if core._has_storage(tensor) and not tensor._is_zerotensor() else []
    if tensor.layout == torch.sparse_coo:
        parts = [attribute(tensor, name)() for name in ("_indices", "_values")]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [each.untyped_storage() for each in parts]


def has_autocast_rule(op: Any, device_type: str) -> bool:
    key = getattr(core.DispatchKey, f"Autocast{device_type.upper()}")
    return op.has_kernel_for_dispatch_key(key)


def is_composite(op: Any) -> bool:
    """Whether it is made of other operators. Only where autograd is off does a mode see one."""
    return op.has_kernel_for_dispatch_key(core.DispatchKey.CompositeImplicitAutograd)


sharing_versions = partial(
    core._SetExcludeDispatchKeyGuard, core.DispatchKey.ADInplaceOrView, False
)
"""Inside a dispatch mode, let `detach` share its tensor's version counter, as outside one."""


def dispatch_modes() -> list[Any]:
    """From the outermost in."""
    count = core._len_torch_dispatch_stack()
    return list(map(core._get_dispatch_stack_at, range(count))) if count else []


def makes_fakes() -> bool:
    """Whether a fake mode is in force. It comes after all other modes, whenever it was entered."""
    return core._get_dispatch_mode(core._TorchDispatchModeKey.FAKE) is not None


@needs("_C._pop_torch_dispatch_stack", "_C._push_on_torch_dispatch_stack")
def set_modes(modes: Sequence[Any]) -> None:
    for mode in reversed(dispatch_modes()):
        core._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
    for mode in modes:
        core._push_on_torch_dispatch_stack(mode)


def remove_saved_tensor_hooks(pack: Any) -> None:
    """If `pack` is that of the innermost ones."""
    hooks = core._autograd._top_saved_tensors_default_hooks(True)
    if hooks is not None and hooks[0] is pack:
        core._autograd._pop_saved_tensors_default_hooks()


@needs("_C._autograd._push_saved_tensors_default_hooks")
def push_saved_tensor_hooks(later: Callable[..., None], pack: Any, unpack: Any) -> None:
    """`later` is handed the call that takes them away again."""
    later(remove_saved_tensor_hooks, pack)
    core._autograd._push_saved_tensors_default_hooks(pack, unpack)


def is_ordinary_view(view: torch.Tensor) -> bool:
    """Whether autograd lets it be edited in place, as it does not one of `chunk`'s."""
    return core._autograd._get_creation_meta(view) == core._autograd.CreationMeta.DEFAULT  # type: ignore[attr-defined]


def make_ordinary_view(view: torch.Tensor) -> None:
    core._autograd._set_creation_meta(view, core._autograd.CreationMeta.DEFAULT)  # type: ignore[attr-defined]


def drop_saved_tensors(ctx: Any) -> None:
    """Free what `ctx` saved, even if the graph is retained. No hooks may have packed it."""
    for each in attribute(ctx, "_raw_saved_tensors"):
        with contextlib.suppress(RuntimeError):  # it saved None in this place
            each.register_hooks(lambda _: None, lambda _: torch.empty(0))


backward_number: Callable[[], int] = core._current_graph_task_id
is_profiling = private.autograd._profiler_enabled
saved_tensor_hooks_allowed = core._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
flatten_rnn_weights = private._cudnn_rnn_flatten_weight  # into one storage, in cuDNN's order


@needs("_C._autograd._push_saved_tensors_default_hooks")
@contextlib.contextmanager
def saved_tensor_hooks_lifted() -> Iterator[None]:
    """Take the innermost pack and unpack hooks away for a while."""
    hooks = core._autograd
    pair = hooks._top_saved_tensors_default_hooks(True)
    hooks._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        hooks._push_saved_tensors_default_hooks(*pair)


@needs("_C._vmapmode_increment_nesting")
@contextlib.contextmanager
def batching_off() -> Iterator[None]:
    """Leave the mode of `is_grads_batched=True` for a while, which refuses random operators."""
    depth = core._vmapmode_increment_nesting() - 1
    for _ in range(depth + 1):
        core._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth):
            core._vmapmode_increment_nesting()


def current_streams(count: int) -> list[int]:
    """The handle of the current stream on each of the first `count` cards."""
    return list(map(core._cuda_getCurrentRawStream, range(count)))


def requested_bytes(device: torch.device) -> tuple[dict[str, int], dict[str, dict[str, int]]]:
    """The CUDA allocator's counters of bytes, and those of blocks by pool."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return statistics["requested_bytes"]["all"], statistics["allocation"]


FX_CODE_FILES = ("<eval_with_key>", "fx_generated_")
_TreeSpec = private.utils._pytree.TreeSpec
TREE_SPECS = (_TreeSpec, *_TreeSpec.__subclasses__())
FUNCTION_BASES = (core._FunctionBase,)
# What torch's own modules keep in order to notice new weights, which the guard notices too.
MODULE_BOOKKEEPING = ("_flat_weight_refs",)
_NATIVE_FUNCTIONS = {
    id(each): each
    for part in ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special")
    for holder in [_find(f"_C.{part}")]
    if not is_missing(holder)
    for each in (getattr(holder, name) for name in dir(holder) if not name.startswith("__"))
}


def is_operator(value: Any) -> bool:
    """Whether calling `value` does nothing but run torch's operators."""
    kinds = (*OPERATORS, torch.library.CustomOpDef)
    return id(value) in _NATIVE_FUNCTIONS or issubclass(type(value), kinds)


def function_of(node: Any) -> type:
    """The `autograd.Function` that made this node."""
    return attribute(node, "_forward_cls")


function_mode_stack = private.overrides._get_current_function_mode_stack


@needs("_C._pop_torch_function_stack", "_C._push_on_torch_function_stack")
@contextlib.contextmanager
def function_modes_set_to(modes: Sequence[Any]) -> Iterator[None]:
    def replace(new: Sequence[Any]) -> None:
        for _ in function_mode_stack():
            core._pop_torch_function_stack()
        for mode in new:
            core._push_on_torch_function_stack(mode)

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
