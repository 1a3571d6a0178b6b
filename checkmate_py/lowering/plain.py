"""Write a layer's step, with no reruns, as two Python generators that cost the host little.

No kernel is measured, so nothing is taken on trust from a fake tensor but the strides of what is
viewed, and those are checked as it runs. Each chain of views is one view, or none.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from .. import _torch
from ..ir import Buffer, Call, Ref, draws, kernels, operators, switches
from ..ir.groups import Group
from ..ir.loops import Loop
from ..passes.casts import changes_only_dtype
from . import loops
from .codegen import BINDINGS
from .lifetimes import Lifetimes

_CASTS = {torch.float32: Tensor.float, torch.bfloat16: Tensor.bfloat16, torch.float16: Tensor.half}


class Code(NamedTuple):
    """A generator function, whose first argument is the values of `dimensions`."""

    run: Callable[..., Iterator[Any]]
    dimensions: tuple[Any, ...]


def steers(call: Call) -> bool:
    """Whether a rerun draws from a copy of the generator. On a GPU that would cost the host more
    than rewinding it once for a whole layer."""
    return call.device.type == "cpu" and operators.generator_of(call) is not None


def forward_of(lifetimes: Lifetimes) -> Code:
    """`run(dimensions, sources, casts, drawn)` yields the saved tensors as soon as it has all of
    them, and then the outputs. A random call that `steers` notes its state in the dict `drawn`,
    or draws the same again if it finds one there."""
    step, writer, turn = lifetimes.step, _Writer(lifetimes), lifetimes.turn
    writer.unpack(step.sources, "sources")
    writer.unpack(lifetimes.casts, "casts")
    writer.check(lifetimes.casts)
    saving = max((lifetimes.first.get(each, -1) for each in lifetimes.saved), default=-1)
    ends = dict.fromkeys(lifetimes.saved, saving)
    for place, call in enumerate(step.calls[: turn + 1]):
        ends.update(dict.fromkeys(set(call.made) - ends.keys(), place))
        ends.update((ref.buffer, max(ends.get(ref.buffer, 0), place)) for ref in call.refs)
    for place in range(-1, turn):
        if place >= 0 and not _is_given(step.calls[place], lifetimes):
            writer.call(place)
        if place == saving:
            writer.free(b for b, end in ends.items() if end == place and b not in lifetimes.saved)
            writer.lines.append(f"yield {writer.text([Ref(each) for each in lifetimes.saved])}")
        writer.free(buffer for buffer, end in ends.items() if end == place)
    writer.lines.append(f"yield {writer.text(list(step.outputs))}")
    return writer.code("sources, casts, drawn")


def _is_given(call: Call, lifetimes: Lifetimes) -> bool:
    return bool(call.made) and all(each in lifetimes.casts for each in call.made)


def backward_of(lifetimes: Lifetimes, saved: Sequence[Buffer], conforms: bool = False) -> Code:
    """`run(dimensions, sources, saved, tangents, leaves, handed)` empties `saved` and `tangents`.
    It yields once for each use, having appended its gradient to `handed`. Of the `sources` it reads
    only the weights, and `leaves` says which of them autograd gives a `.grad`. If it `conforms`,
    the tangents may come with any strides."""
    step, writer, turn = lifetimes.step, _Writer(lifetimes), lifetimes.turn
    writer.unpack(step.sources, "sources")
    writer.unpack(saved, "saved")
    writer.unpack(step.tangents.values(), "tangents")
    writer.lines.append("saved.clear(); tangents.clear()")
    writer.check(saved)  # a hook may give them back with other strides
    if conforms:
        writer.check(step.tangents.values())
    writer.free(each for each in saved if each not in lifetimes.saved)
    dying: dict[int, list[Buffer]] = {}
    for buffer, place in lifetimes.last.items():
        dying.setdefault(place, []).append(buffer)
    counts = Counter(lifetimes.uses[use] for use in step.gradients)
    for place in range(turn, len(step.calls)):
        if place > turn:
            writer.call(place)
        uses = [use for use, when in enumerate(lifetimes.handed) if when == place]
        for use in uses:
            ref, source = step.gradients.get(use), lifetimes.uses[use]
            later = [step.gradients[each] for each in step.gradients if each > use]
            writer.free(b for b in dying.get(place, ()) if not _is_among(b, [ref, *later]))
            gradient = writer.text(ref)
            if ref is not None and counts[source] == 1 and _is_shared(lifetimes, ref, place, later):
                gradient = f"{gradient}.clone() if leaves[{source}] else {gradient}"
            writer.lines.append(f"handed.append({gradient})")
            writer.free(b for b in dying.get(place, ()) if not _is_among(b, later))
            writer.lines.append("yield")
        writer.free(dying.get(place, ()))
    return writer.code("sources, saved, tangents, leaves, handed")


def _is_among(buffer: Buffer, refs: Iterable[Ref | None]) -> bool:
    return any(ref is not None and ref.buffer is buffer for ref in refs)


def _is_shared(lifetimes: Lifetimes, ref: Ref, place: int, later: list[Ref]) -> bool:
    """Whether the step still needs this gradient. Autograd cannot see that of a new view, and
    would adopt it as a `.grad`."""
    return lifetimes.last[ref.buffer] > place or _is_among(ref.buffer, later)


def laid_out(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    """`tensor`, copied if its elements lie otherwise than `stride` says."""
    axes = list(zip(tensor.shape, tensor.stride(), stride, strict=True))
    if not tensor.numel() or all(size == 1 or found == wanted for size, found, wanted in axes):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, stride)
    distinct = tuple(slice(None if step else 1) for step in stride)
    copy[distinct].copy_(tensor[distinct])
    return copy


def _state(drawn: dict[Buffer, draws.Draw], key: Buffer, generator: torch.Generator) -> draws.Draw:
    if key not in drawn:
        drawn[key] = draws.Draw(generator)
    return drawn[key]


class _Writer:
    """Gathers the lines of one function. No text of the user's goes into them."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lines: list[str] = []
        self._lifetimes, self._scope = lifetimes, dict[str, Any]()
        self._names: dict[Buffer, str] = {}
        self._dimensions: dict[Any, str] = {}
        self._count = 0
        step, self._inputs = lifetimes.step, lifetimes.step.inputs
        refs = [*(ref for call in step.calls for ref in call.refs), *step.gradients.values()]
        self._viewed = {ref.buffer for ref in refs if ref.layout != ref.buffer.layout}
        for call in reversed(step.calls):
            if isinstance(call.op, Loop | Group):  # their code goes by strides
                self._viewed.update(ref.buffer for ref in call.refs)
            self._viewed.update(old for old, new in call.writes if new in self._viewed)

    def _name(self, buffer: Buffer) -> str:
        self._count += 1
        self._names[buffer] = f"v{self._count}"
        return self._names[buffer]

    def unpack(self, buffers: Iterable[Buffer], argument: str) -> None:
        self.lines.append(f"[{', '.join(map(self._name, buffers))}] = {argument}")

    def free(self, buffers: Iterable[Buffer]) -> None:
        own = (each for each in buffers if each.source is None or each.source < self._inputs)
        if names := [self._names.pop(each) for each in own if each in self._names]:
            self.lines.append(f"del {', '.join(names)}")

    def check(self, buffers: Iterable[Buffer]) -> None:
        for buffer in filter(self._viewed.__contains__, buffers):
            name, stride = self._names[buffer], self.text(buffer.layout.stride)
            mend = f"{name} = {self.text(laid_out)}({name}, {stride})"
            self.lines.append(f"if {name}.stride() != {stride}: {mend}")

    def text(self, value: Any) -> str:
        if isinstance(value, Ref):
            return self._tensor(value)
        if isinstance(value, sympy.Basic):
            return self._dimensions.setdefault(value, f"d{len(self._dimensions)}")
        if isinstance(value, (list, tuple)):
            items = "".join(f"{self.text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        is_finite = type(value) is float and math.isfinite(value)
        if value is None or is_finite or type(value) in (bool, int):
            return repr(value)
        self._scope[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def _first_version(self, buffer: Buffer) -> Buffer:
        """A source is edited where it is."""
        return buffer if buffer.source is None else self._lifetimes.step.sources[buffer.source]

    def _tensor(self, ref: Ref) -> str:
        text, layout, whole = (
            self._names[self._first_version(ref.buffer)],
            ref.layout,
            ref.buffer.layout,
        )
        is_absolute = any(view.op is _torch.aten.as_strided.default for view in ref.views)
        if layout.dtype != whole.dtype or ref.is_lazy or is_absolute:
            for view in reversed(ref.views):
                text = self._invoke(view.op, [text, *map(self.text, view.args)], view.kwargs)
                text = text if view.index is None else f"{text}[{view.index}]"
            return text
        if layout == whole:
            return text
        transposed = whole._replace(shape=whole.shape[::-1], stride=whole.stride[::-1])
        if len(layout.shape) == 2 and layout == transposed:
            return f"{text}.t()"
        geometry = f"{self.text(layout.shape)}, {self.text(layout.stride)}"
        if layout.offset != whole.offset:
            geometry += f", {text}.storage_offset() + {self.text(layout.offset - whole.offset)}"
        return f"{text}.as_strided({geometry})"

    def _invoke(self, op: Any, args: list[str], kwargs: dict[str, Any]) -> str:
        named = [f"**{{{key!r}: {self.text(value)}}}" for key, value in kwargs.items()]
        function = BINDINGS.get(op) or _torch.fastest_callable(op)
        return f"{self.text(function)}({', '.join([*args, *named])})"

    def call(self, place: int) -> None:
        call = self._lifetimes.step.calls[place]
        taken = self._lifetimes.overwritten(call, place)
        op, args, kwargs = _form(call, is_in_place=bool(taken))
        names = dict(self._names)
        for old, new in call.writes:
            if old.source is not None:
                continue
            copy = self._names[old]
            if old not in taken:
                copy = self._invoke(kernels.restride, [copy, self.text(old.layout.stride)], {})
            self.lines.append(f"{self._name(new)} = {copy}")
            self._names[old] = self._names[new]
        texts = list(map(self.text, args))
        if place < self._lifetimes.turn and steers(call):
            generator = operators.generator_of(call)
            state = f"{self.text(_state)}(drawn, {self.text(call.made[0])}, {self.text(generator)})"
            op, texts = draws.drawing(op), [state, *texts]
        if call.switches is not None:
            op = switches.bound(op, call.switches)
        result = self._invoke(op, texts, kwargs)
        self._names.update(names)
        if [path for _, path in call.outputs] == [()]:
            self.lines.append(f"{self._name(call.outputs[0].buffer)} = {result}")
        else:
            self.lines.append(f"result = {result}")
            for buffer, path in call.outputs:
                indices = "".join(f"[{index}]" for index in path)
                self.lines.append(f"{self._name(buffer)} = result{indices}")
            self.lines.append("del result")
        self.check(buffer for buffer, _ in call.outputs)

    def code(self, arguments: str) -> Code:
        first = f"[{', '.join(self._dimensions.values())}] = dimensions"
        source = "\n    ".join([f"def run(dimensions, {arguments}):", first, *self.lines])
        made: dict[str, Any] = {}
        exec(compile(source, "<checkmate_py layer>", "exec"), self._scope, made)
        return Code(made["run"], tuple(self._dimensions))


def _form(call: Call, is_in_place: bool) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function that makes the call most cheaply, and its arguments."""
    if call.twin and is_in_place and not call.writes:
        op, position, keyword = call.twin
        kwargs = call.kwargs | {keyword: call.args[position]} if keyword else call.kwargs
        return op, call.args[::-1] if position else call.args, kwargs
    if changes_only_dtype(call) and call.made[0].layout.dtype in _CASTS:
        return _CASTS[call.made[0].layout.dtype], call.args, {}
    return loops.executable(call.op), call.args, call.kwargs
