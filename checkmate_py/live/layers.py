"""Make a block of a layer that the user has not checkpointed, if a graph is sure to stand for it.

The layer first runs on the tape like any code, and is only measured there. So that step can go as
low as the tape can. If a whole layer turns out to fit, later calls run as its graph, off the tape.
"""

import weakref
from collections import Counter
from functools import partial
from typing import Any

from torch import nn

from .. import _torch
from ..ir.blocks import Kind
from ..layers.calls import LayerCall
from ..layers.programs import aside
from ..tracing.cleanup import Cleanup, with_cleanup
from . import scripts
from .blocks import BlockCall
from .collapse import Surveyed
from .passage import Stretch
from .profiles import Profile
from .tape import Tape

_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_HIDDEN_NS = 300_000  # behind kernels of this length, the host has time for the tape's finer plan

_is_layer: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def call_module(tape: Tape, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if type(module).__hash__ is None:
        return call(module, *args, **kwargs)
    if (is_layer := _is_layer.get(module)) is None:
        is_layer = _is_layer[module] = scripts.is_worth_a_graph(module) and not _has_stack(module)
    if not is_layer:
        return call(module, *args, **kwargs)
    return scripts.call_with(partial(_forward, tape, module), call, module, args, kwargs)


def _has_stack(module: nn.Module) -> bool:
    """Whether it holds layers that are alike, each of which had better be a block."""
    for container in nn.Module.modules(module):
        if isinstance(container, _CONTAINERS):
            kinds = Counter(map(type, filter(scripts.is_worth_a_graph, container.children())))
            if max(kinds.values(), default=0) > 1:
                return True
    return False


def _forward(tape: Tape, module: nn.Module, args: Any, kwargs: Any) -> Any:
    found = scripts.ungoverned(aside, tape.profiles.graphs.find, module, args, kwargs)
    if isinstance(found, str):
        tape.contents.step.no_graph.setdefault(type(module).__name__, found)
        return module.forward(*args, **kwargs)
    return with_cleanup(partial(_as_block, tape, found))


def _as_block(tape: Tape, call: LayerCall, cleanup: Cleanup) -> Any:
    layer, step = call.bound, tape.contents.step
    block = BlockCall(tape, Kind.LAYER, layer.run, tuple(call.inputs), layer)
    forward = partial(layer.module.forward, *call.arguments[0], **call.arguments[1])
    if (profile := block.profile()) and layer.sized.eager_bytes <= profile.eager_bytes:
        if not (profile.takes_graphs and block.may_leave_the_tape(profile)):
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
    if not profile.bundle_bytes or profile.demand.estimate_ns > _HIDDEN_NS * len(survey.demands):
        return None
    step.stretches.append(stretch := Stretch(tape))
    stretch.nodes, stretch.profile = surveyed.nodes, profile
    tape.frames.add(stretch)
    return profile
