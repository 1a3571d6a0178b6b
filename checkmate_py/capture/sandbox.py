"""Run the user's code on fake tensors, and refuse whatever a plan could not repeat.

The module is never altered. Its real tensors are swapped for fakes as they enter torch's
functions, and `nn.Module` is patched, for this thread alone, to report what forward reads.
"""

import contextlib
import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..guards.caches import clear_lru_caches
from ..guards.listening import Listener
from ..guards.reach import LRU_CACHE
from ..guards.state import Watcher
from ..ir import leaves, map_leaves, streams
from ..tracing import labels
from ..tracing.patching import Replacement, patched, unpatched
from ..tracing.tensors import WithHistory
from . import formulas, quantiles, recurrent, resizing
from .known import shown_as_real
from .recorder import Recorder

ONE_AT_A_TIME = threading.RLock()  # the patches are global, so captures take turns
_THREAD = threading.local()

_BUSY_CACHES = ("torch.", "sympy.", "checkmate_py.", "typing")  # these hold no user's tensors

# Older torch fixes sizes in the C++ forms of these. Not every Python form is faithful: those of
# the RNNs lose their dropout.
_PRODUCTS = {
    Tensor.__matmul__,
    Tensor.matmul,
    torch.matmul,
    nn.functional.linear,
    nn.functional.multi_head_attention_forward,
    nn.functional.scaled_dot_product_attention,
}

_READS_VALUES = "Python reads a tensor's values"
_TAKES_ADDRESS = "it takes a tensor's address, as a kernel that is not a torch operator does"
BEYOND_OPERATORS = {
    Tensor.__array__: _READS_VALUES,
    Tensor.numpy: _READS_VALUES,
    Tensor.tolist: _READS_VALUES,
    Tensor.__repr__: "it prints a tensor",
    Tensor.data_ptr: _TAKES_ADDRESS,
    getattr(Tensor, "const_data_ptr", Tensor.data_ptr): _TAKES_ADDRESS,  # torch 2.11 lacks it
    Tensor.__dlpack__: _TAKES_ADDRESS,
    Tensor.__cuda_array_interface__.__get__: _TAKES_ADDRESS,  # type: ignore[attr-defined]
    Tensor.register_hook: "it puts a hook on a tensor",
    Tensor.register_post_accumulate_grad_hook: "it puts a hook on a tensor",
    Tensor.retain_grad: "it calls retain_grad()",
    Tensor.backward: "it calls backward() itself",
    torch.autograd.backward: "it calls backward() itself",
    Tensor.data.__set__: "it assigns to a tensor's .data",  # type: ignore[attr-defined]
    Tensor.grad.__get__: "it reads a tensor's .grad",  # type: ignore[union-attr]
    Tensor.grad.__set__: "it assigns to a tensor's .grad",  # type: ignore[union-attr]
}


def clear_tainted_caches(recorder: Recorder) -> None:
    """Empty each `lru_cache` in which forward has left a fake, such as a mask or positions.

    The watcher empties those that forward's code names, which `gc.freeze()` may hide from here.
    """
    caches = (each for each in gc.get_referrers(LRU_CACHE) if type(each) is LRU_CACHE)
    quiet = (c for c in caches if not str(getattr(c, "__module__", "")).startswith(_BUSY_CACHES))
    clear_lru_caches(quiet, partial(_is_fake, recorder.fake_mode))


def _is_fake(fake_mode: object, tensor: Tensor) -> bool:
    return getattr(tensor, "fake_mode", None) is fake_mode


def capturing() -> bool:
    return getattr(_THREAD, "capturing", False)


@contextlib.contextmanager
def sandbox(recorder: Recorder, watcher: Watcher, fake_parameters: bool = False) -> Iterator[None]:
    """With `fake_parameters`, modules hand out fakes even before torch's functions see them."""
    watcher.is_transient = partial(_is_fake, recorder.fake_mode)
    with contextlib.ExitStack() as stack:
        stack.enter_context(ONE_AT_A_TIME)
        stack.enter_context(_torch.undisturbed())
        stack.enter_context(_torch.autograd_on())
        stack.enter_context(recorder.keeping_switches())
        stack.callback(recorder.randomness.restore)
        for generator in streams.shared_generators():
            recorder.randomness.watch(generator)
        stack.callback(setattr, _THREAD, "capturing", capturing())
        _THREAD.capturing = True
        stack.enter_context(patched(*_replacements(recorder, watcher, fake_parameters)))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # Autocast's cache of cast weights would otherwise keep fakes for the user's next step.
        stack.callback(lambda: torch.clear_autocast_cache() if recorder.clears_casts else None)
        with recorder.fake_mode, recorder, _Substitution(recorder):
            yield
        if fault := recorder.randomness.fault():
            raise recorder.refuse(fault, "Seed generators outside forward.")


class _Substitution(TorchFunctionMode):
    """Swaps real tensors for fakes above autograd, so that no real one joins the graph."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if cause := BEYOND_OPERATORS.get(unpatched(func)):
            raise self.recorder.refuse(cause)
        args, kwargs = _substituted(self.recorder, args, kwargs or {})
        if func is nn.functional.interpolate and self.recorder.shapes.symbols:
            func = resizing.interpolate
        if func in recurrent.FUNCTIONS and not (kwargs or self.recorder.abstract):
            return recurrent.on_fakes(func, *args)
        if getattr(func, "__name__", None) in quantiles.NAMES:
            return quantiles.as_eager(func, *args, **kwargs)
        if self.recorder.python_products and func in _PRODUCTS:
            with _torch.enable_python_dispatcher():
                return func(*args, **kwargs)
        with formulas.eager_forward(func, args, kwargs):
            return func(*args, **kwargs)


def _substituted(recorder: Recorder, args: Any, kwargs: Any) -> Any:
    tensors = (leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor))
    if all(recorder.stand_in(tensor) is tensor for tensor in tensors):
        return args, kwargs
    return map_leaves(recorder.stand_in, (args, kwargs))


def reported_reads(watcher: Watcher, listener: Listener) -> Replacement:
    """Tells `watcher` of each attribute that this thread reads off a module."""
    thread = threading.get_ident()

    def read(plain: Any, module: nn.Module, name: str) -> Any:
        if threading.get_ident() == thread:
            listener.unobserved(watcher.on_read, module, name)
        return plain(module, name)

    return nn.Module, "__getattribute__", read


def _replacements(
    recorder: Recorder, watcher: Watcher, fake_parameters: bool
) -> Iterator[Replacement]:
    def apply(plain: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        """Function modes do not see `autograd.Function.apply`."""
        if not capturing() or kind is WithHistory:
            return plain(kind, *args, **kwargs)
        if kind is torch.utils.checkpoint.CheckpointFunction:
            return without_reentrant_checkpoint(*args)
        recorder.listener.unobserved(watcher.on_class, kind)
        return plain(kind, *map(recorder.stand_in, args), **kwargs)

    def write(plain: Any, module: nn.Module, name: str, value: Any) -> None:
        plain(module, name, value)
        if capturing():
            watcher.on_write(module, name)

    def call(plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not capturing():
            return plain(module, *args, **kwargs)
        with recorder.inside(watcher.names.get(id(vars(module)), recorder.scopes[-1])):
            if _has_regions(module) and not any(getattr(module, n) for n in _torch.MODULE_HOOKS):
                return call_forward(recorder, module, args, kwargs)
            return plain(module, *args, **kwargs)

    def look_up(plain: Any, module: nn.Module, name: str) -> Any:
        value = plain(module, name)
        if capturing() and isinstance(value, nn.Parameter):
            value = recorder.stand_in(value)
            _torch.pose_as_parameter(value)
        return value

    def address(plain: Any, storage: torch.UntypedStorage) -> int:
        if capturing() and storage.device.type == "meta":  # as a fake tensor's is
            raise recorder.refuse(_TAKES_ADDRESS)
        return plain(storage)

    def flatten(plain: Any, rnn: nn.RNNBase) -> None:
        if not capturing():  # a planned step flattens its own copy of the weights
            plain(rnn)

    yield _torch.QUIET_FAKES
    yield _torch.eager_stance()
    yield without_checkpoint(capturing)
    yield from shown_as_real(recorder.is_known)
    yield torch.autograd.Function, "apply", apply
    yield reported_reads(watcher, recorder.listener)
    yield nn.Module, "__setattr__", write
    yield nn.Module, _torch.MODULE_CALL, call
    if fake_parameters:
        yield nn.Module, "__getattr__", look_up
    yield torch.UntypedStorage, "data_ptr", address
    yield nn.RNNBase, "flatten_parameters", flatten


def without_checkpoint(applies: Callable[[], bool]) -> Replacement:
    """Makes the non-reentrant `torch.utils.checkpoint` a plain call wherever `applies()`."""

    def around_forward(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (None for _ in range(1)) if applies() else plain(*args, **kwargs)

    return *_torch.CHECKPOINT_GENERATOR, around_forward


def without_reentrant_checkpoint(function: Any, preserve_rng_state: Any, *inputs: Any) -> Any:
    """The plain call that `CheckpointFunction.apply` stands for."""
    tracked = any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
    with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        return function(*inputs)


def _has_regions(module: nn.Module) -> bool:
    return isinstance(module, torch.fx.GraphModule) and any(
        map(labels.region_path, module.graph.nodes)
    )


def call_forward(recorder: Recorder, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """`module.forward`; a labelled graph goes node by node, so that each call knows its region."""
    if not _has_regions(module):
        return module.forward(*args, **kwargs)
    assert isinstance(module, torch.fx.GraphModule)
    labels.spans(module.graph)  # to check the labels
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return _RegionInterpreter(module, recorder).run(*bound.args)


class _RegionInterpreter(torch.fx.Interpreter):
    """Runs a labelled graph, and tells the recorder which region each node is in."""

    def __init__(self, module: torch.fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self.recorder, self.outer = recorder, recorder.region
        self.extra_traceback = False

    def run_node(self, n: torch.fx.Node) -> Any:
        path = labels.region_path(n)
        if self.outer is None and path:
            depth = next(depth for depth, label in enumerate(path) if label is not None)
            self.recorder.region = hash((self.recorder.scopes[-1], depth, path[depth]))
        try:
            return super().run_node(n)
        finally:
            self.recorder.region = self.outer
