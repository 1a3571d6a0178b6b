"""`apply_regions`: turn a graph's labels into code.

Each region or offload range becomes a small graph of its own, called through `checkpoint` or
`offload`. It receives the modules and weights that it uses as arguments, so it owns none, and
every name in the `state_dict` stays as it was.
"""

import copy
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node, map_arg

from .. import _torch
from ..errors import InputError
from ..ir import leaves, operators
from ..tracing.labels import CHECKPOINT, OFFLOAD, Span, computes, spans
from .edits import before_edit
from .host import offload
from .rerun import checkpoint

_EDITING_OPERATORS = (
    "setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand",
    "ior", "ixor", "ilshift", "irshift",
)  # fmt: skip


def apply_regions(gm: GraphModule) -> GraphModule:
    """Return a `GraphModule` that checkpoints and offloads as the nodes of `gm` are labelled.

    It shares the parameters, buffers and submodules of `gm`, which is left as it was. The labels
    are `node.meta["activation_checkpoint"]` and `node.meta["activation_offload"]`.

    The result survives `deepcopy` and `recompile()`. Offload never moves weights, and on the CPU it
    saves no RAM. Editing an input or a weight between forward and backward raises. Regions run as
    plain code under `torch.func`, and uncompiled under `torch.compile`. They refuse cuDNN's RNNs
    with dropout.
    """
    require_graph_module(gm, "apply_regions")
    return with_spans(gm, copy.deepcopy(gm.graph))


def require_graph_module(gm: object, caller: str) -> None:
    if not isinstance(gm, GraphModule):
        raise InputError(
            f"{caller} takes a torch.fx.GraphModule as gm, not a {type(gm).__name__}:"
            " trace the module first, as with torch.fx.symbolic_trace"
        )


def with_spans(gm: GraphModule, graph: Graph) -> GraphModule:
    """A module on the attributes of `gm` that runs `graph`, which is rewritten as labelled."""
    found = spans(graph)
    result = _sharing_attributes(gm)
    graph.owning_module = result
    _announce_edits(gm, graph, found)
    _Outliner(result, graph).outline_all(found)
    graph.lint()
    result.graph = graph
    return result


def _sharing_attributes(gm: GraphModule) -> GraphModule:
    """GraphModule's constructor would drop unused weights and hooks, and reorder the rest."""
    result = GraphModule(nn.Module(), Graph(), type(gm).__name__)
    for name, value in vars(gm).items():
        vars(result)[name] = copy.copy(value) if isinstance(value, (dict, set, list)) else value
    return result


def _announce_edits(gm: GraphModule, graph: Graph, found: list[Span]) -> None:
    """A node outside all spans may edit what an earlier region keeps. Inside, edits are seen."""
    inside = {node for span in found for node in span.nodes}
    for node in list(itertools.dropwhile(lambda node: node not in inside, graph.nodes)):
        if computes(node) and node not in inside:
            for edited in leaves(_edited(gm, node)):
                if isinstance(edited, Node):
                    with graph.inserting_before(node):
                        graph.call_function(before_edit, (edited,))


def _edited(gm: GraphModule, node: Node) -> Any:
    """The arguments that `node` says it edits in place."""
    first = node.args[:1] or tuple(node.kwargs.values())[:1]
    if node.op == "call_module":
        return first if getattr(gm.get_submodule(str(node.target)), "inplace", False) else ()
    if isinstance(node.target, _torch.OpOverload):
        return operators.written_arguments(node.target, node.args, node.kwargs)
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if getattr(operator, name, None) is node.target or name.endswith("__"):
        return first if name.strip("_") in _EDITING_OPERATORS else ()
    return first if name.endswith("_") or node.kwargs.get("inplace") else node.kwargs.get("out")


class _Outliner:
    """Moves spans out of a graph, innermost first, each leaving one call in its place."""

    def __init__(self, root: GraphModule, graph: Graph) -> None:
        self.root, self.graph = root, graph
        self.replaced: dict[Node, list[Node]] = {}

    def outline_all(self, found: list[Span]) -> None:
        names = [self._reserve_name(span) for span in found]
        for span, name in reversed(list(zip(found, names, strict=True))):
            self._outline(span, name)
        for graph in (self.graph, *(getattr(self.root, name).graph for name in names)):
            for node in graph.nodes:
                node.meta.pop(CHECKPOINT, None)
                node.meta.pop(OFFLOAD, None)

    def _reserve_name(self, span: Span) -> str:
        kind, labels = ("offload", [span.offload.number]) if span.offload else ("region", span.path)
        stem = "_".join([kind, *(str(each) for each in labels if each is not None)])
        stem = stem.replace("-", "minus")
        names = itertools.chain([stem], (f"{stem}_part{n}" for n in itertools.count(2)))
        name = next(name for name in names if not hasattr(self.root, name))
        self.root.add_module(name, nn.Module())
        return name

    def _present(self, nodes: tuple[Node, ...] | list[Node]) -> Iterator[Node]:
        """`nodes`, with the call of each inner span in place of its members."""
        for node in nodes:
            yield from self._present(self.replaced[node]) if node in self.replaced else [node]

    def _outline(self, span: Span, name: str) -> None:
        members = list(self._present(span.nodes))
        inside = set(members)
        read = dict.fromkeys(
            source for node in members for source in node.all_input_nodes if source not in inside
        )
        results = [node for node in members if not inside.issuperset(node.users)]
        targets = dict.fromkeys(str(node.target) for node in members if node.op == "call_module")
        with self.graph.inserting_before(members[-1].next):
            function = self.graph.get_attr(name)
            modules = {
                target: self.graph.create_node("get_attr", target, name=f"{target}_module")
                for target in targets
            }
            args = tuple(node for node in read if node.op != "get_attr")
            state = (*(node for node in read if node.op == "get_attr"), *modules.values())
            body = _body(members, (*args, *state), modules, results)
            self.root.add_module(name, GraphModule(nn.Module(), body, name))
            call = self._call(span, (function, args, state))
            values = [call]
            if len(results) != 1:
                values = [
                    self.graph.create_node("call_function", operator.getitem, (call, index))
                    for index in range(len(results))
                ]
        for result, value in zip(results, values, strict=True):
            result.replace_all_uses_with(value, lambda user: user not in inside)
            value.name = result.name  # which is free once the members have gone
        for node in reversed(members):
            self.graph.erase_node(node)
            self.replaced[node] = []
        self.replaced[members[0]] = list(dict.fromkeys([call, *values]))

    def _call(self, span: Span, args: tuple[Any, ...]) -> Node:
        if span.offload:
            _, inputs, intermediates = span.offload
            kinds: dict[str, Any] = {"inputs": inputs, "intermediates": intermediates}
            return self.graph.call_function(offload, args, kinds)
        return self.graph.call_function(
            checkpoint, args, {"offload": True} if span.offloads_inputs else {}
        )


def _body(
    members: list[Node], arguments: tuple[Node, ...], modules: dict[str, Node], results: list[Node]
) -> Graph:
    body = Graph()
    copies = {node: body.placeholder(node.name) for node in arguments}
    for node in members:
        if node.op == "call_module":
            args = map_arg((modules[str(node.target)], *node.args), copies.__getitem__)
            kwargs = map_arg(node.kwargs, copies.__getitem__)
            copies[node] = body.create_node("call_method", "__call__", args, kwargs, node.name)
        else:
            copies[node] = body.node_copy(node, copies.__getitem__)
    values = tuple(copies[node] for node in results)
    body.output(values[0] if len(values) == 1 else values)
    return body
