"""Make a block of a layer that the user has not checkpointed, if a graph is sure to stand for it.

The layer first runs on the tape like any code, and is only measured there. So that step can go as
low as the tape can. If a whole layer turns out to fit, later calls run as its graph, off the tape.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .. import _torch
from ..ir.blocks import Kind
from ..layers.calls import LayerCall
from ..layers.programs import aside
from ..tracing.cleanup import Cleanup, with_cleanup
from . import blocks, deferring, products, rounding, scripts
from .collapse import Surveyed
from .keys import is_ordinary
from .layer_blocks import LayerBlock
from .passage import Stretch
from .profiles import Profile
from .tape import Tape

_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_HIDDEN_NS = 300_000  # behind kernels of this length, the host has time for the tape's finer plan
_ON_A_CPU = 30  # nothing hides the tape there, so they must be this many times longer

_is_layer: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def is_layer(module: nn.Module) -> bool:
    """Whether it is tried as a graph, unless one that holds it already is one."""
    if type(module).__hash__ is None:
        return False
    if (found := _is_layer.get(module)) is None:
        found = _is_layer[module] = scripts.is_worth_a_graph(module) and not _has_stack(module)
    return found


def call_module(tape: Tape, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not is_layer(module) or deferring.are_among((args, kwargs)):
        return call(module, *args, **kwargs)
    forward = partial(_forward, tape, module, None)
    return scripts.call_with(forward, call, module, args, kwargs)


def call_checkpointed(tape: Tape, function: Any, args: tuple[Any, ...]) -> Any:
    """A checkpoint of one module's call and nothing else can be that module's graph."""
    as_written = partial(blocks.call, tape, Kind.CHECKPOINT, function, args)
    plainly, kwargs = partial(function, *args), dict[str, Any]()
    if deferring.are_among((args, getattr(function, "keywords", None))):
        return plainly()
    if type(function) is partial and not function.args:
        function, kwargs = function.func, function.keywords
    if type(function) is MethodType and function.__func__ is nn.Module.__call__:
        function = function.__self__
    elif type(function).__call__ is not nn.Module.__call__:
        function = None

    def counted() -> Any:
        if (survey := tape.survey) is not None:
            if survey.has_a_graph and not tape.spares_the_host():  # the tape does as well by itself
                return plainly()
            survey.checkpoints += 1
        return as_written()

    is_module = isinstance(function, nn.Module) and scripts.is_worth_a_graph(function)
    if not is_module or tape.survey or _torch.has_hooks(function) or not tape.takes_layers():
        return counted()
    return _forward(tape, function, counted, args, kwargs)


def _has_stack(module: nn.Module) -> bool:
    """Whether it holds layers that are alike, each of which had better be a block. Of those with
    a single matrix, such as a convolution with its norm, it takes four."""
    for container in nn.Module.modules(module):
        if isinstance(container, _CONTAINERS):
            kinds = Counter[type]()
            for each in filter(scripts.is_worth_a_graph, container.children()):
                matrices = sum(weight.dim() > 1 for weight in nn.Module.parameters(each))
                kinds[type(each)] += 1 if matrices == 1 else 2
            if max(kinds.values(), default=0) > 3:
                return True
    return False


def _forward(
    tape: Tape, module: nn.Module, as_written: Callable[[], Any] | None, args: Any, kwargs: Any
) -> Any:
    forward = as_written or partial(module.forward, *args, **kwargs)
    found = scripts.ungoverned(aside, tape.profiles.graphs.find, module, args, kwargs)
    if isinstance(found, str):
        tape.contents.step.no_graph.setdefault(type(module).__name__, found)
        return forward()
    return with_cleanup(partial(_as_block, tape, found, forward))


def _as_block(tape: Tape, call: LayerCall, forward: Callable[[], Any], cleanup: Cleanup) -> Any:
    layer, step = call.bound, tape.contents.step
    outputs = [layer.sized.sizes.layout(ref.layout) for ref in layer.guarded.program.outcome.refs]
    if _may_be_refilled(tape, call.inputs) or products.has_wide_output(tape, outputs, call.inputs):
        return forward()
    if inexact := rounding.inexact_form(tape, call):
        priced = rounding.profile_of(tape, inexact.bound)
        if tape.enforcer.may_take(priced.demand.total_bytes):
            (block := LayerBlock(tape, inexact)).entrust(cleanup)
            return inexact.result(block.run_off_tape(priced))
    cleanup.add(setattr, tape, "may_defer", tape.may_defer)
    tape.may_defer &= rounding.wants_tiles(tape, call)  # its graph has said what it needs
    if not tape.profiles.for_speed:
        return forward()
    if cause := _why_not_exact(tape, call):
        step.no_graph.setdefault(type(layer.module).__name__, cause)
        return forward()
    block = LayerBlock(tape, call)
    if (profile := block.profile()) and layer.sized.eager_bytes <= profile.eager_bytes:
        is_known = profile.is_steady and not step.has_met_a_change
        if not (is_known and tape.enforcer.may_take(profile.demand.total_bytes)):
            return forward()
        block.entrust(cleanup)
        return call.result(block.run_off_tape(profile))
    if step.follows or step.drops_spare or block.is_too_large():
        return forward()
    result, surveyed = block.survey(forward)
    if tape.contents.step is step and (profile := _profile_of(tape, surveyed, layer.module)):
        profile.eager_bytes = max(profile.eager_bytes, layer.sized.eager_bytes)
        block.remember(profile)
    return result


def _why_not_exact(tape: Tape, call: LayerCall) -> str | None:
    if tape.profiles.no_exact_graphs:
        return tape.profiles.no_exact_graphs
    if call.bound.guarded.program.casts and not tape.spares_the_host():
        return "only the tape can count the weights that autocast keeps, until a GPU is in use"
    return None


def _may_be_refilled(tape: Tape, inputs: list[Tensor]) -> bool:
    """Whether NumPy or another process may write one of these, which only the tape allows for."""
    with _torch.modes_off(), _torch.function_modes_off():
        cells = map(tape.contents.cell_of, filter(is_ordinary, inputs))
        return any(each.is_foreign or (each.is_exposed and each.value.number < 0) for each in cells)


def _profile_of(tape: Tape, surveyed: Surveyed, module: nn.Module) -> Profile | None:
    """Its backward has yet to be measured. It is None if the layer is to stay as it is."""
    survey, step = surveyed.survey, tape.contents.step
    inside = [each for each in tape.frames if each.nodes.start in surveyed.nodes]
    if len(inside) != survey.checkpoints or any(each.recipe is None for each in inside):
        return None
    if len(inside) == 1 and not survey.demands:  # it does nothing but checkpoint its own forward
        return inside[0].profile
    for each in inside:
        survey.add_block(each.profile)
    if survey.objection is not None:
        step.on_tape.setdefault(type(module).__name__, survey.objection)
        return None
    with _torch.modes_off(), _torch.function_modes_off():
        profile = surveyed.profile()
    most_ns = _HIDDEN_NS if tape.ledger.on_card else _HIDDEN_NS * _ON_A_CPU
    if not profile.bundle_bytes or profile.demand.estimate_ns > most_ns * len(survey.demands):
        return None
    step.stretches.append(stretch := Stretch(tape))
    stretch.nodes, stretch.profile = surveyed.nodes, profile
    tape.frames.add(stretch)
    return profile
