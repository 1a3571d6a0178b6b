"""Make dropped values again, in the order in which forward made them, and without recursion."""

import time
from collections import Counter
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from .. import _torch
from ..ir import autocasting, switches
from ..offload.copies import bytes_of
from ..tracing.cleanup import Cleanup, with_cleanup
from .keys import Geometry
from .ledger import Ledger
from .sparse import Sparse
from .values import OnlyRead, Operation, Value

MakeRoom = Callable[[int], None]


def is_at_hand(value: Value) -> bool:
    """Whether a rerun can read it now. One that was edited since is made afresh."""
    if value.producer is not None and value.is_edited():
        value.leave()
    storage = value.find()
    return storage is not None and storage.nbytes() >= value.size and not value.is_edited()


def missing_operations(target: Value) -> list[Operation] | Value:
    """The operations that lead to `target`, or else a value on the way that is lost."""
    operations: set[Operation] = set()
    pending = [target]
    while pending:
        value = pending.pop()
        if not is_at_hand(value) and value.producer not in operations:
            if value.producer is None:
                return value
            operations.add(value.producer)
            pending += value.producer.inputs
    return sorted(operations, key=lambda operation: operation.number)


def lost_error(value: Value) -> RuntimeError:
    if value.is_edited() or value.find() is None:
        return RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace"
            f" operation: a weight, buffer or input of {value.size} bytes changed between forward"
            " and backward, and checkmate_py needs it to recompute a tensor"
        )
    return RuntimeError(
        "checkmate_py cannot recompute a tensor, because the storage of one that it was made from"
        " has been freed. Under FSDP, a unit's weights are there only during its own backward"
    )


def remake(
    target: Value,
    operations: list[Operation],
    ledger: Ledger,
    make_room: MakeRoom,
    dying: Container[int] | None = None,
) -> None:
    """A plan gives the numbers of the values that are `dying`, and drops all else by itself.
    With no plan, what is made on the way stays only if autograd has saved it."""
    uses = Counter(each for operation in operations for each in operation.inputs)
    uses[target] += 1
    held = {each: each.find() for each in uses}  # the user may let go of one at any time
    passing: set[Value] = set()
    for each in uses:
        each.locks += 1
    try:
        with _torch.function_modes_off(), _torch.autocast_off(), _torch.below_autograd():
            for operation in operations:
                last = [each for each in operation.inputs if uses[each] == 1]
                spent = last if dying is None else [v for v in last if v.number in dying]
                made = _rerun(operation, ledger, make_room, spent)
                for value in made:
                    if dying is None and not (value.saves or value.is_kept):
                        passing.add(value)
                        if not uses[value]:
                            value.storage = None
                uses.subtract(operation.inputs)
                for value in last:
                    value.locks -= 1
                    del held[value]
                    if value in passing:
                        value.storage = None
    finally:
        for each in held:
            each.locks -= 1


def _rerun(
    operation: Operation, ledger: Ledger, make_room: MakeRoom, spent: list[Value]
) -> list[Value]:
    storages: dict[Value, Any] = {each: each.find() for each in operation.inputs}
    edited = [origin for origin, _ in operation.made if isinstance(origin, Value)]
    copied = [
        each
        for each in edited
        if each not in spent or each.producer is None or _torch.is_viewed(storages[each])
    ]
    demand = operation.demand
    is_counted = (demand.device.type == "cuda") == ledger.on_card and not operation.is_block
    needed = demand.total_bytes if is_counted else 0
    make_room(needed + sum(ledger.size(each.size, demand.device) for each in copied))

    def tensor(leaf: Any) -> Any:
        if type(leaf) is not Geometry:
            return leaf.as_read(make_room) if type(leaf) is Sparse else leaf
        if (value := operation.operands[leaf.place]) is None:
            options = {"dtype": leaf.dtype, "device": demand.device}
            return torch.empty_strided(leaf.shape, leaf.stride, **options).fill_(1)  # type: ignore[arg-type]
        return leaf.on(storages[value])

    with _torch.modes_off():
        for each in edited:
            if each in copied:
                storages[each] = bytes_of(storages[each]).clone().untyped_storage()
            else:
                each.leave()
        args, kwargs = _filled(tensor, operation.args), _filled(tensor, operation.kwargs)
        # Values are still armed if forward takes a gradient of its own.
        armed = ((each, bytes_of(storages[each])) for each in operation.inputs if each.is_armed)
        read = OnlyRead(pair for pair in armed if _torch.is_copy_on_write(pair[1]))
    try:
        result = with_cleanup(partial(_as_then, operation, args, kwargs))
    finally:
        read.end()
    made = []
    for origin, known in operation.made:
        if (value := known()) is not None and value.producer is operation and value.find() is None:
            if operation.is_block and origin[0] not in result:  # type: ignore[index]
                continue
            storage = storages[origin] if isinstance(origin, Value) else _at(result, origin)
            if storage.nbytes() != value.size:
                raise RuntimeError(
                    f"checkmate_py ran {operation.traits.op} a second time, and got a result of"
                    " another size. Its results must depend on its arguments alone"
                )
            value.move_to(ledger.block_of(storage))
            made.append(value)
    return made


def _filled(tensor: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _filled(tensor, each) for key, each in value.items()}
    if type(value) is list:
        return [_filled(tensor, each) for each in value]
    return tensor(value)


def _at(result: Any, path: tuple[int, ...]) -> UntypedStorage:
    for index in path:
        result = result[index]
    return result.untyped_storage()


def _as_then(operation: Operation, args: Any, kwargs: Any, cleanup: Cleanup) -> Any:
    """Call the operator under the settings of its first run."""
    setting = operation.setting
    cleanup.add(_torch.set_modes, _torch.dispatch_modes())
    _torch.set_modes(setting.modes)
    if (now := switches.read()) != setting.switches:
        cleanup.add(switches.write, *now)
        switches.write(*setting.switches)
    if (dtype := torch.get_default_dtype()) != setting.default_dtype:
        cleanup.add(torch.set_default_dtype, dtype)
        torch.set_default_dtype(setting.default_dtype)
    if torch.is_grad_enabled() != operation.has_grad:
        cleanup.add(torch.set_grad_enabled, not operation.has_grad)
        torch.set_grad_enabled(operation.has_grad)
    start = time.perf_counter_ns()
    if operation.draw is None:
        result = operation.traits.call(*args, **kwargs)
    else:
        run = autocasting.bound(operation.draw.run, operation.traits.autocast)
        result = run(operation.traits.op, args, kwargs)
    operation.demand.time_ns = min(operation.demand.time_ns, time.perf_counter_ns() - start)
    return result
