"""From a group to an operator that runs: its Inductor kernel, or its own calls one by one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _inductor, _torch
from ..costs import data
from ..costs.kernel import Kernel
from ..ir import Ref
from ..ir.groups import Group
from ..ir.sizes import Sizes, layout_of
from ..lowering.loops import forward_of
from . import store, toolchain, workers

_MOST_WORKERS = {"cpu": 8, "cuda": 3}  # each takes a context of its own on a card
_ALIGNMENT = 16


class CompileError(Exception):
    """Inductor has not given a kernel that can stand in for the group."""


def unfused(group: Group) -> Group:
    forward = lru_cache(1)(lambda: forward_of(group.body))

    def run(values: Sequence[int], *tensors: Tensor) -> Any:
        return forward()(tensors, values, None)[0]

    return replace(group, is_compiled=False, run=run)


def compiled(
    groups: Mapping[Group, Sizes], device: torch.device, report: Callable[[str], None]
) -> dict[Group, Group | str]:
    """Each group with its kernel, or else why it has none. It is tuned for the given sizes."""
    settings = toolchain.settings()
    machine = machine_of(device), settings, toolchain.modes()
    answers = {group: store.read((machine, group.code)) for group in groups}
    # A size below two would be taken for a constant.
    hints = {group: [max(size, 2) for size in sizes.values] for group, sizes in groups.items()}
    new = [
        group
        for group, answer in answers.items()
        if answer is None or not _inductor.holds(answer["condition"], hints[group])
    ]
    if new:
        jobs = [(group.code, hints[group]) for group in new]
        found = workers.compile_all(jobs, settings, _MOST_WORKERS[device.type], report)
        answers.update(zip(new, found, strict=True))
    report("loading compiled groups")
    ready: dict[Group, Group | str] = {}
    for group, answer in answers.items():
        try:
            ready[group] = op = _loaded(group, answer, settings)
            if group in new:
                _try_out(op, groups[group])
                store.write((machine, group.code), answer)
        except torch.OutOfMemoryError:
            continue  # measuring meets this again, and says what to do
        except Exception as error:  # whatever a compiler raises; the caller warns of it
            why = (str(error).strip().splitlines() or [repr(error)])[0]
            if group not in new:
                why += f". If Inductor's cache is damaged, delete {_inductor.cache_folder()}"
            ready[group] = why
    return ready


def machine_of(device: torch.device) -> tuple[Any, ...]:
    """What compiled code and timings depend on."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    processor = sorted(torch.cpu.get_capabilities().items())
    vectors = torch.backends.cpu.get_cpu_capability()
    return torch.__version__, torch.get_num_threads(), card, vectors, *processor


def kernel_of(group: Group, sizes: Sizes) -> Kernel:
    """A call of `group` at these values of its own symbols."""
    args = list(group.body.symbols), *map(Ref, group.body.sources)
    return Kernel.of(group, args, {}).at(sizes)


def _loaded(group: Group, answer: Mapping[str, str], settings: Mapping[str, Any]) -> Group:
    if "error" in answer:
        raise CompileError(answer["error"])
    with _inductor.configured(settings), _torch.undisturbed():
        call = _inductor.load(answer["source"])
    holds = lru_cache(1024)(partial(_inductor.holds, answer["condition"]))
    apart, layouts = unfused(group).run, [each.layout for each in group.body.sources]
    assert apart is not None
    aligned = [
        at for at, each in enumerate(layouts) if each.device.type == "cuda" and not each.offset
    ]

    def run(values: Sequence[int], *tensors: Tensor) -> Any:
        if values and not holds(tuple(values)):
            return apart(values, *tensors)
        arguments = list(tensors)
        for place in aligned:
            if tensors[place].data_ptr() % _ALIGNMENT:
                arguments[place] = _aligned(tensors[place])
        return call([*values, *arguments])

    return replace(group, is_compiled=True, machine=repr(settings), run=run)


def _aligned(tensor: Tensor) -> Tensor:
    """For a weight or an input that lay elsewhere in its storage when the step was captured."""
    extent = data.extent(layout_of(tensor))
    return tensor.as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _try_out(group: Group, sizes: Sizes) -> None:
    """Inductor may hand back a part of an input or of another result. A plan edits in place."""
    assert group.run is not None
    with _torch.undisturbed(), torch.no_grad(), _torch.autocast_off():
        args, _ = data.arguments(kernel_of(group, sizes), 1)
        results = group.run(*args)
    wanted = [sizes.layout(ref.layout) for ref in group.body.outputs]
    if [(each.shape, each.dtype) for each in results] != [(w.shape, w.dtype) for w in wanted]:
        raise CompileError("its kernel gives other results than the group's")
    tensors = [each for each in (*results, *args[1:]) if each.numel()]
    storages = list(map(_torch.storage_id, tensors))
    if any(storages.count(each) > 1 for each in storages[: len(results)]):
        raise CompileError("its kernel gives results that share memory")
