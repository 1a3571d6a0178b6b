"""A schedule's transfers as calls, beside those of its step."""

from ..costs.table import Table
from ..ir import Call, Ref
from ..solvers import Schedule
from ..solvers.problem import FETCH, STORE, transfer_at
from . import copies

_OPERATORS = (copies.store, copies.wait_for_store, copies.fetch, copies.wait_for_fetch)


def calls_of(table: Table, schedule: Schedule) -> list[Call]:
    """A transfer's only argument is its buffer, and its scope is that of the buffer's maker."""
    own = table.step.calls
    if max(schedule) < len(own):
        return [own[index] for index in schedule]
    scopes = {buffer: call.scope for call in own for buffer in call.made}
    calls, fetched = [], set()
    for index in schedule:
        if (transfer := transfer_at(index, len(own))) is None:
            calls.append(own[index])
            continue
        buffer = table.buffers[transfer.buffer]
        if transfer.kind == FETCH:
            fetched.add(buffer)
        op = _OPERATORS[2 * (buffer in fetched) + (transfer.kind not in (STORE, FETCH))]
        calls.append(Call(op, (Ref(buffer),), scope=scopes[buffer], rerunnable=False))
    return calls


def is_transfer(call: Call) -> bool:
    return any(call.op is each for each in _OPERATORS)
