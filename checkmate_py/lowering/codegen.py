"""Compile a lowered graph to two Python functions that free each tensor at its last use.

FX's own code would hold the tensors that forward saved until backward's end, and could not pause
between two pieces of backward. No text of the user's goes into the source: constants are globals.
"""

import keyword
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .. import _torch
from ..ir import Step, boundary, draws, kernels
from ..offload import copies
from .graph import Lowered
from .reads import Reads

aten = _torch.aten

_STATES = (draws.random_state, copies.wait_for_store)  # autograd is not given these to save

# Torch's Python bindings of these take the operator's arguments and cost a third of its dispatch.
BINDINGS: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _torch.private._softmax,
    aten.add.Tensor: torch.add,
    aten.add_.Tensor: torch.Tensor.add_,
    aten.addmm.default: torch.addmm,
    aten.as_strided.default: torch.as_strided,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
    aten.clone.default: torch.clone,
    aten.convolution.default: torch.convolution,
    aten.div.Scalar: torch.div,
    aten.div_.Scalar: torch.Tensor.div_,
    aten.expand.default: torch.Tensor.expand,
    aten.gelu.default: torch.nn.functional.gelu,
    aten.mean.dim: torch.mean,
    aten.mm.default: torch.mm,
    aten.mul.Scalar: torch.mul,
    aten.mul.Tensor: torch.mul,
    aten.mul_.Scalar: torch.Tensor.mul_,
    aten.mul_.Tensor: torch.Tensor.mul_,
    aten.native_batch_norm.default: torch.native_batch_norm,
    aten.native_layer_norm.default: torch.native_layer_norm,
    aten.neg.default: torch.neg,
    aten.permute.default: torch.permute,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.pow_.Scalar: torch.Tensor.pow_,
    aten.relu.default: torch.relu,
    aten.relu_.default: torch.relu_,
    aten.rsqrt.default: torch.rsqrt,
    aten.rsqrt_.default: torch.rsqrt_,
    aten.select.int: torch.select,
    aten.sum.dim_IntList: torch.sum,
    aten.t.default: torch.t,
    aten.tanh.default: torch.tanh,
    aten.tanh_.default: torch.tanh_,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.view.default: torch.Tensor.view,
}


@dataclass(frozen=True)
class Executable:
    """A schedule as two Python functions, which is what a planned call runs.

    `forward(sources, sizes, earlier)` gives the outputs, the saved tensors, the saved random states
    with what is offloaded, and a record. To run it a second time, give an iterator over that record
    as `earlier`.

    `backward(sources, sizes, saved, states, tangents, handed, as_in_forward)` empties `saved` and
    `tangents`. It yields once for each of `pieces`, having appended that piece's gradients to
    `handed`. Each rerun is inside the context that `as_in_forward()` gives.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Iterator[None]]
    pieces: tuple[tuple[int, ...], ...]
    replays: bool  # whether it copies the state of a generator
    overwritten: tuple[int, ...]  # the saved tensors that backward edits
    rereads: frozenset[int]  # the sources that backward reads
    reads: Reads | None = None  # a tile loop's body has none


def compile_executable(step: Step, lowered: Lowered) -> Executable:
    nodes = list(lowered.graph.nodes)[:-1]
    inputs = iter(nodes)
    sources, sizes, generators, tangents = (
        [next(inputs) for _ in group]
        for group in (step.sources, step.symbols, lowered.generators, step.tangents)
    )
    body = list(inputs)
    turn = next(index for index, node in enumerate(body) if node.target is boundary)
    forward, backward = body[:turn], body[turn + 1 :]
    read_later = {each for node in backward for each in node.all_input_nodes}
    crossing = [node for node in forward if node in read_later]
    states = [node for node in crossing if node.target in _STATES]
    saved = [node for node in crossing if node.target not in _STATES]

    writer = _Writer(
        nodes, set(lowered.recorded), {n for n in backward if "recompute_of" in n.meta}
    )
    writer.scope.update(zip(map(writer.text, generators), lowered.generators, strict=True))
    lasting = {*sources, *sizes, *generators}
    unpack = [f"{writer.text(sources)} = sources", f"{writer.text(sizes)} = sizes"]
    forward_lines = [
        *unpack,
        *writer.lines(
            forward, lasting | {*crossing, *lowered.recorded, *body[turn].all_input_nodes}
        ),
        f"return {writer.text((list(body[turn].args), saved, states, list(lowered.recorded)))}",
    ]
    backward_lines = [
        *unpack,
        f"{writer.text((saved, states, tangents))} = saved, states, tangents",
        "saved.clear(); tangents.clear()",
        *writer.lines(backward, lasting),
    ]
    return Executable(
        writer.define("forward(sources, sizes, earlier)", forward_lines),
        writer.define(
            "backward(sources, sizes, saved, states, tangents, handed, as_in_forward)",
            backward_lines,
        ),
        lowered.pieces,
        any(node.target is draws.random_state for node in body),
        tuple(index for index, node in enumerate(saved) if node in lowered.overwritten),
        frozenset(index for index, node in enumerate(sources) if node in read_later),
    )


class _Writer:
    """Turns nodes into lines of Python, and keeps the constants that those name in `scope`."""

    def __init__(self, nodes: list[Node], recorded: set[Node], reruns: set[Node]) -> None:
        self._recorded, self._reruns = recorded, reruns
        self.scope: dict[str, Any] = {}
        self._names = {node: f"v{index}" for index, node in enumerate(nodes)}
        self._constants: dict[int, str] = {}

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._names[value]
        if isinstance(value, (list, tuple)):
            items = "".join(f"{self.text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if (
            value is None
            or type(value) in (bool, int)
            or (type(value) is float and math.isfinite(value))
        ):
            return repr(value)
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self.scope[name] = value
        return name

    def _expression(self, node: Node) -> str:
        if node.target is operator.getitem:
            return f"{self.text(node.args[0])}[{node.args[1]}]"
        function = BINDINGS.get(node.target) or _torch.fastest_callable(node.target)
        arguments = [self.text(each) for each in node.args]
        for key, value in node.kwargs.items():
            plain = key.isidentifier() and not keyword.iskeyword(key)
            arguments.append(
                f"{key}={self.text(value)}" if plain else f"**{{{key!r}: {self.text(value)}}}"
            )
        return f"{self.text(function)}({', '.join(arguments)})"

    def lines(self, nodes: list[Node], lasting: set[Node]) -> Iterator[str]:
        last_use = {each: node for node in nodes for each in (node, *node.all_input_nodes)}
        for node in nodes:
            touched = (node, *node.all_input_nodes)
            done = [each for each in touched if last_use[each] is node and each not in lasting]
            if node.target is kernels.hand_over:
                yield f"handed.append({self.text(node.args[1:])})"
            else:
                line = self._expression(node)
                line = f"next(earlier) if earlier else {line}" if node in self._recorded else line
                line = line if node in done else f"{self.text(node)} = {line}"
                yield f"with as_in_forward(): {line}" if node in self._reruns else line
            if freed := [self.text(each) for each in done if each is not node]:
                yield f"del {', '.join(freed)}"
            if node.target is kernels.hand_over:
                yield "yield"

    def define(self, header: str, lines: list[str]) -> Any:
        made: dict[str, Any] = {}
        source = "\n    ".join([f"def {header}:", *lines])
        exec(compile(source, "<checkmate_py plan>", "exec"), self.scope, made)
        return made.popitem()[1]
