"""`profile`: what each node of a forward pass makes, keeps for backward and computes."""

import dataclasses
import logging
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import TensorMetadata

from .. import _torch, text
from ..budget import format_bytes
from ..costs.estimate import flops
from ..errors import InputError
from ..ir import leaves
from ..tracing.dry_run import DryRun, Example, NeedsDataError
from ..tracing.tensors import dense_tensors, has_storage
from .arguments import read_example

logger = logging.getLogger(__name__)

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


@dataclass(frozen=True)
class Row:
    """One node of a forward pass.

    A storage counts once in each field, at the first node to make it, use it or save it.

    Attributes:
        name: The node's name.
        module: The submodule that it belongs to. The root is "".
        shape: That of its value. Like `dtype` and `stride`, it is None if the value holds no
            tensor, and has one entry for each if it holds several.
        output_bytes: The new storage in its value. Inputs, views and in-place results own none.
        parameters: How many parameter elements it is the first to use.
        parameter_bytes: Their size.
        saved_bytes: What it is the first to keep for backward, weights and buffers aside. The
            workspace that an LSTM keeps on the CPU is left out.
        flops: Those of matrix products, convolutions, attention and recurrence.
    """

    name: str
    module: str
    shape: Any = None
    dtype: Any = None
    stride: Any = None
    output_bytes: int = 0
    parameters: int = 0
    parameter_bytes: int = 0
    saved_bytes: int = 0
    flops: int = 0

    @property
    def macs(self) -> int:
        """Multiply-accumulates, each of which is two FLOPs."""
        return self.flops // 2


class Totals(NamedTuple):
    """The sums of some rows of a profile."""

    output_bytes: int
    parameters: int
    parameter_bytes: int
    saved_bytes: int
    flops: int
    macs: int


@dataclass(frozen=True, repr=False)
class Profile(Sequence[Row]):
    """What `profile` returns: a sequence of rows in execution order.

    Index it by position or by a node's name, and print it for a table.
    """

    rows: tuple[Row, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        return {row.name: row for row in self.rows}[key] if isinstance(key, str) else self.rows[key]

    @property
    def total(self) -> Totals:
        """The sums of the rows' bytes, parameters, FLOPs and MACs, under the same names."""
        return _sum(self.rows)

    def by_module(self, depth: int | None = 1) -> dict[str, Totals]:
        """The same sums for each submodule, `depth` levels down, or with None at every depth."""
        if depth is not None and (not isinstance(depth, int) or depth < 1):
            raise InputError(f"depth must be a whole number from 1 up, or None, not {depth!r}")
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(".".join(row.module.split(".")[:depth]), []).append(row)
        return {name: _sum(rows) for name, rows in groups.items()}

    def table(self, depth: int | None = None) -> str:
        """A line for each node, or with `depth` for each submodule, and then the totals."""
        if depth is None:
            header = ["name", "module", "shape", "dtype", "stride"]
            lines = [[row.name, row.module, *_layout_cells(row), *_cells(row)] for row in self.rows]
        else:
            header = ["module"]
            groups = self.by_module(depth).items()
            lines = [[name or "(root)", *_cells(totals)] for name, totals in groups]
        lines.insert(0, [*header, "output", "parameters", "weights", "saved", "FLOPs", "MACs"])
        lines.append(["total", *[""] * (len(header) - 1), *_cells(self.total)])
        return text.table(lines, "<" * len(header) + ">" * len(Totals._fields))

    def __repr__(self) -> str:
        return self.table()


def profile(
    module: nn.Module, example_inputs: Any, *, example_kwargs: Mapping[str, Any] | None = None
) -> Profile:
    """Describe each node of the forward pass of `module`, which is left as it was.

    The rows of a `GraphModule` are its own nodes, which also get `meta["tensor_meta"]` and
    `meta["profile"]`. Those of any other module are the operators that it runs. Inputs and weights
    may be on the meta device. Nothing is allocated, unless forward needs the values of real
    tensors (`.item()`, `x[mask]`): then it runs once on copies of them, saving nothing.

    Raises:
        UnsupportedError: Forward needs the values of meta tensors, or a tensor is not a plain,
            dense one.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module, not a {type(module).__name__}")
    example = read_example(module, example_inputs, example_kwargs, record_is_one=True)
    kind = _NodeLedger if isinstance(module, GraphModule) else _OperatorLedger
    ledger = kind(module, real=False)
    try:
        return ledger.fill(example)
    except NeedsDataError as error:
        if ledger.dry_run.abstract:
            raise
        logger.info("profiling on real tensors, because %s", error)
    return kind(module, real=True).fill(example)


class _Ledger:
    """Charges each storage to the first row that makes it, reads it or saves it."""

    def __init__(self, module: Any, real: bool) -> None:
        self.module = module
        self.dry_run = DryRun(self.observe, real)
        self.rows: list[Row] = []
        self.unread: dict[int, dict[tuple[Any, ...], tuple[str, Tensor]]] = {}
        self.owned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def fill(self, example: Example) -> Profile:
        with self.dry_run.of(self.module, example) as stand_ins:
            for name, parameter in self.module.named_parameters():
                place = parameter.storage_offset(), parameter.numel()
                self.unread.setdefault(_torch.storage_id(parameter), {})[place] = name, parameter
            self.saved.update(x.untyped_storage() for x in self.module.parameters())
            self.saved.update(x.untyped_storage() for x in self.module.buffers())
            self.owned.update(x.untyped_storage() for x in self.dry_run.stand_ins)
            with torch.autograd.graph.saved_tensors_hooks(self.pack, lambda packed: packed()):
                self.run(stand_ins)
        return self.finish()

    def run(self, example: Example) -> None:
        raise NotImplementedError

    def observe(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        raise NotImplementedError

    def charge_saved(self, nbytes: int) -> None:
        self.add(saved_bytes=nbytes)

    def finish(self) -> Profile:
        return Profile(tuple(self.rows))

    def add(self, index: int = -1, **amounts: int) -> None:
        row = self.rows[index]
        sums: dict[str, Any] = {name: getattr(row, name) + more for name, more in amounts.items()}
        self.rows[index] = dataclasses.replace(row, **sums)

    def pack(self, tensor: Tensor) -> Any:
        if has_storage(tensor) and (nbytes := _claim(self.saved, [tensor])):
            self.charge_saved(nbytes)
        # Forward may itself take a gradient. Zeros serve it, and hold no memory until then.
        return partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def read(self, values: Iterable[Any]) -> None:
        for tensor in filter(has_storage, values):
            for _, parameter in self.unread.pop(_torch.storage_id(tensor), {}).values():
                self.add(parameters=parameter.numel(), parameter_bytes=parameter.nbytes)

    def describe(self, value: Any) -> None:
        """Give the last row its value."""
        tensors = dense_tensors(value)
        layouts = [(tensor.shape, tensor.dtype, tensor.stride()) for tensor in tensors]
        if layouts:
            columns = layouts[0] if len(layouts) == 1 else zip(*layouts, strict=True)
            shape, dtype, stride = columns
            self.rows[-1] = dataclasses.replace(
                self.rows[-1], shape=shape, dtype=dtype, stride=stride
            )
        self.add(output_bytes=_claim(self.owned, tensors))


class _NodeLedger(_Ledger):
    """A row for each node of a graph."""

    def run(self, example: Example) -> None:
        ledger = self
        self.metadata: list[Any] = []

        class Describer(Interpreter):
            """Runs the graph, and fills in a row for each node."""

            def run_node(self, node: Node) -> Any:
                ledger.rows.append(Row(node.name, _module_of(node)))
                value = super().run_node(node)
                used = self.fetch_attr(str(node.target)) if node.op == "call_module" else value
                ledger.read(used.parameters() if isinstance(used, nn.Module) else [used])
                ledger.describe(value)
                ledger.metadata.append(map_aggregate(value, _tensor_meta))
                return value

        Describer(self.module).run(*example.args)

    def observe(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if work := flops(op, args, kwargs, result):
            self.add(flops=work)
        return result

    def finish(self) -> Profile:
        for node, row, meta in zip(self.module.graph.nodes, self.rows, self.metadata, strict=True):
            node.meta.update(tensor_meta=meta, profile=row)
        return super().finish()


class _OperatorLedger(_Ledger):
    """A row for each operator: the graph that `make_fx` would trace."""

    def __init__(self, module: Any, real: bool) -> None:
        super().__init__(module, real)
        self.scopes = [""]
        self.names: Counter[str] = Counter()
        # Autograd saves inputs before an operator runs and outputs after, under the same number.
        self.row_by_number: dict[int, int] = {}
        self.saves: list[tuple[int, int, int]] = []

    def run(self, example: Example) -> None:
        def enter(name: str, *_: Any) -> None:
            self.scopes.append(name)

        def leave(*_: Any) -> None:
            self.scopes.pop()

        for name, submodule in self.module.named_modules():  # the dry run forgets these hooks
            if not isinstance(submodule, torch.jit.ScriptModule):
                submodule.register_forward_pre_hook(partial(enter, name), prepend=True)
                submodule.register_forward_hook(leave, always_call=True)
        for tensor in dense_tensors(tuple(example)):
            self.begin("input")
            self.describe(tensor)
        result = self.module(*example.args, **example.kwargs)
        for parameters in list(self.unread.values()):
            name, parameter = next(iter(parameters.values()))
            self.rows.append(Row(name, name.rpartition(".")[0]))
            self.describe(parameter)
            self.read([parameter])
        self.begin("output")
        self.describe(result)

    def begin(self, stem: str) -> None:
        count = self.names[stem]
        self.names[stem] += 1
        self.rows.append(Row(f"{stem}_{count}" if count else stem, self.scopes[-1]))

    def observe(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if op is not torch.ops.aten.detach.default:
            self.begin(op.__name__.partition(".")[0])
            self.row_by_number.setdefault(_torch.next_node_number(), len(self.rows) - 1)
            self.describe(result)
            self.add(flops=flops(op, args, kwargs, result))
            if not op.is_view:
                self.read(leaves((args, kwargs)))
        return result

    def charge_saved(self, nbytes: int) -> None:
        self.saves.append((_torch.next_node_number(), len(self.rows) - 1, nbytes))

    def finish(self) -> Profile:
        for number, latest, nbytes in self.saves:
            self.add(self.row_by_number.get(number, latest), saved_bytes=nbytes)
        return super().finish()


def _claim(claimed: weakref.WeakSet[torch.UntypedStorage], tensors: list[Tensor]) -> int:
    """The bytes of the storages not yet in `claimed`, which now are."""
    storages = {tensor.untyped_storage() for tensor in tensors}.difference(claimed)
    claimed.update(storages)
    return sum(storage.nbytes() for storage in storages)


def _module_of(node: Node) -> str:
    if node.op == "call_module":
        return str(node.target)
    if node.op == "get_attr":
        return str(node.target).rpartition(".")[0]
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return stack[-1][0] if stack and node.op != "output" else ""


def _tensor_meta(value: Any) -> TensorMetadata | None:
    if not has_storage(value):
        return None
    order = next((each for each in _FORMATS if value.is_contiguous(memory_format=each)), None)
    return TensorMetadata(
        value.shape, value.dtype, value.requires_grad, value.stride(), order, False, {}
    )


def _sum(rows: Sequence[Row]) -> Totals:
    return Totals(*(sum(getattr(row, name) for row in rows) for name in Totals._fields))


def _cells(item: Row | Totals) -> Iterator[str]:
    for name in Totals._fields:
        amount = getattr(item, name)
        yield "-" if not amount else format_bytes(amount) if "bytes" in name else f"{amount:,}"


def _layout_cells(row: Row) -> list[str]:
    """Of the first tensor, with the number of others."""
    if row.dtype is None:
        return ["", "", ""]
    shape, dtype, stride, others = row.shape, row.dtype, row.stride, ""
    if isinstance(dtype, tuple):
        shape, dtype, stride, others = shape[0], dtype[0], stride[0], f" (+{len(dtype) - 1})"
    size = "x".join(map(str, shape)) or "scalar"
    return [size + others, str(dtype).removeprefix("torch."), ",".join(map(str, stride))]
