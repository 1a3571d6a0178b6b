"""What one forward holds, and what its backward needs, in a step that has other forwards too."""

from collections import Counter
from functools import cached_property
from itertools import accumulate

from ..costs.memory import block_bytes
from ..ir import Buffer, Call, draws
from ..lowering.graph import pieces_of
from ..offload.calls import calls_of
from .history import History
from .solution import Solution

Pieces = tuple[tuple[int, ...], ...]
"""The sources whose gradients each piece of a backward hands over."""


class Holdings:
    """The memory of one plan, in the parts that add up over several forwards.

    The weights' gradients are left out from the moment that they are handed over, since autograd
    adds them to one sum for all forwards. The caller counts that sum once.

    Attributes:
        gradient_bytes: By source, what each weight's gradient takes in that sum.
        output_bytes: By its place, what each output with a storage of its own takes.
        saved_bytes: What it holds for backward alone, and would make again by a second forward.
        lasting_bytes: All else that stays beside the other forwards: what a second forward needs,
            and the outputs' gradients or, later, the inputs'.
    """

    def __init__(self, solution: Solution) -> None:
        self.solution, self._history = solution, History(solution)
        prepared, self._sizes = solution.prepared, solution.prices.buffer_bytes
        step, self._table = prepared.step, prepared.table
        self.gradient_bytes = {each: self._source_bytes(each) for each in step.trained}
        outputs = {ref.buffer: place for place, ref in enumerate(step.outputs)}
        self.output_bytes = {place: self._bytes(each) for each, place in outputs.items()}
        self._tangent_bytes = sum(map(self._bytes, step.tangents.values()))
        held = {each for call in step.held for each in call.made} - outputs.keys()
        self._record_bytes = sum(map(self._bytes, held))
        turn, kept = self._history.turn, held | outputs.keys()
        crossing = (life for life in self._history.lives if life.first < turn < life.last)
        self._saved = [life for life in crossing if self._table.buffers[life.buffer] not in kept]
        self.saved_bytes = sum(life.nbytes for life in self._saved)
        inputs = sum(self._source_bytes(i) for i in step.gradients if not step.is_weight(i))
        copies = sum(map(self._source_bytes, prepared.replayed))
        self.lasting_bytes = self._record_bytes + copies + max(self._tangent_bytes, inputs)
        self._again: dict[Pieces, int] = {}

    @cached_property
    def peak_bytes(self) -> int:
        """Of its forward, and of a backward from what that saved."""
        return max(self._memory(self.pieces))

    def peak_bytes_again(self, pieces: Pieces) -> int:
        """Of a backward that begins with a second forward, and hands over in these `pieces`.

        The first forward's results are still there, and the second edits copies of the sources.
        """
        if pieces not in self._again:
            memory, turn = self._memory(pieces), self._history.turn
            first = sum(self.output_bytes.values()) + self._record_bytes
            copies = sum(map(self._source_bytes, self.solution.prepared.volatile))
            states = 0 if self._table.cards else 2 * draws.CPU_STATE_BYTES
            forward = max(memory[:turn], default=0) + self._tangent_bytes + states
            backward = max(memory[turn:]) - self._unread_output_bytes
            self._again[pieces] = first + copies + max(forward, backward)
        return self._again[pieces]

    @cached_property
    def retaining_bytes(self) -> int:
        """How much higher a backward can go if it frees and overwrites nothing that was saved."""
        memory, turn = self._history.memory, self._history.turn
        changes = [0] * (len(memory) + 1)
        for life in self._saved:
            changes[turn if life.is_overwritten else life.last + 1] += life.nbytes
        retained = zip(memory, accumulate(changes), strict=False)
        return max(held + more for held, more in retained) - max(memory)

    @cached_property
    def forward_share(self) -> float:
        """The part of the step's time, with no reruns, that forward takes."""
        costs = self.solution.prices.cost_ns
        return sum(costs[: self._history.forward_operators]) / max(sum(costs), 1)

    @cached_property
    def pieces(self) -> Pieces:
        return tuple(self._ends.values())

    @cached_property
    def _calls(self) -> list[Call]:
        return calls_of(self._table, self.solution.result.schedule)

    @cached_property
    def _ends(self) -> dict[int, tuple[int, ...]]:
        return pieces_of(self._table, self._calls)

    @cached_property
    def _unread_output_bytes(self) -> int:
        """Nobody is given the outputs of a second forward, so these go as soon as it ends."""
        later = self._calls[self._history.turn + 1 :]
        used = {each for call in later for each in (*call.made, *(r.buffer for r in call.refs))}
        return sum(map(self._bytes, {ref.buffer for ref in self._table.step.outputs} - used))

    def _memory(self, pieces: Pieces) -> list[int]:
        """During each run. Autograd may need a new tensor to add a gradient to the sum."""
        memory, gradients = list(self._history.memory), self._table.step.gradients
        ready = {source: end for end, piece in self._ends.items() for source in piece}
        readers = Counter(ref.buffer for ref in gradients.values())
        readers.update(ref.buffer for ref in self._table.step.outputs)
        gone, adding, end = [0] * (len(memory) + 1), [0] * len(memory), self._history.turn
        for number, piece in enumerate(pieces, start=1):
            is_last = number == len(pieces)
            end = len(memory) - 1 if is_last else max([end, *(ready.get(i, 0) for i in piece)])
            for source in self.gradient_bytes.keys() & piece:
                adding[end] = max(adding[end], self.gradient_bytes[source])
                readers[buffer := gradients[source].buffer] -= 1
                if not readers[buffer] and buffer not in self._table.step.tangents.values():
                    gone[end + 1] += self._bytes(buffer)
        rows = zip(memory, accumulate(gone), adding, strict=False)
        return [held - handed + more for held, handed, more in rows]

    def _bytes(self, buffer: Buffer) -> int:
        return self._sizes[self._table.index[buffer]] if buffer.source is None else 0

    def _source_bytes(self, source: int) -> int:
        layout = self._table.step.sources[source].layout
        if layout.device.type != self._table.device.type:
            return 0
        return block_bytes(self.solution.sizes(layout.nbytes), layout.device)
