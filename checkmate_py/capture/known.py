"""Tensors whose values capture can work out for real, so that forward may branch on them.

Some follow from shapes alone, such as positions and causal masks. Their answers are computed again
before the capture is used at other sizes. Others follow from inputs, such as a padding mask. Only
Transformers may look at those, where it chooses a kernel, and the guard asks again at each call.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from .. import _torch
from ..guards.questions import Question
from ..guards.shapes import Shapes
from ..ir import Buffer, Call, Ref, Step, operators
from ..ir.descriptions import describe
from ..tracing.patching import Replacement

_MOST_BYTES = 2**26  # for one answer, so that planning stays small
_CHECKS = "transformers.utils.import_utils"
_GO_BETWEENS = ("torch.", "checkmate_py.", _CHECKS)
_ONLY_LOGS = "warn_if_padding_and_no_attention_mask"


class Branch(Step):
    """The step for one set of answers about its inputs. Other inputs of its shapes have others."""


class KnownValues:
    """Works out the real values of the fake tensors that forward may branch on. `answers` are those
    that forward has been given about its inputs' values."""

    def __init__(self, shapes: Shapes) -> None:
        self.answers: list[tuple[Question, bool]] = []
        self._shapes = shapes
        self._makers: dict[Buffer, tuple[int, Call]] = {}
        self._readable: set[Buffer] = set()
        self._looking: set[CodeType | None] = set()  # the functions that asked if they may look

    def note_source(self, buffer: Buffer, real: Tensor) -> None:
        is_abstract = real.is_meta or isinstance(real, _torch.FakeTensor)
        if not (is_abstract or real.requires_grad or isinstance(real, nn.Parameter)):
            self._readable.add(buffer)

    def note(self, call: Call) -> None:
        if (
            all(ref.buffer in self._makers or ref.buffer in self._readable for ref in call.refs)
            and call.op.namespace == "aten"
            and describe(call.op).moves_data
            and not operators.is_random(call.op, call.args, call.kwargs)
        ):
            self._makers.update(dict.fromkeys(call.made, (len(self._makers), call)))

    def let_look(self, ref: Ref) -> bool:
        """Whether the function now running may read this tensor. If so, it gets its answers."""
        if self._question((ref,)) is None:
            return False
        self._looking.add(_asker())
        return True

    def answer(self, call: Call, sources: list[Tensor]) -> Any:
        """The Python value that `call` returns, or None if forward may not have it."""
        if (question := self._question(call.refs, call)) is None:
            return None
        if not question.reads:
            answer = question.answer(self._shapes.example)
            self._shapes.answers.append((question.answer, answer))
            return answer
        if _asker() not in self._looking:
            return None
        if not isinstance(answer := question.answer(self._shapes.example, sources), bool):
            return None  # each number would take a capture
        self.answers.append((question, answer))
        return answer

    def _question(self, refs: tuple[Ref, ...], call: Call | None = None) -> Question | None:
        """How to compute `refs` and then `call`, if that takes no weights and little memory."""
        pending, needed, reads = [ref.buffer for ref in refs], {}, []
        while pending:
            if (buffer := pending.pop()) in self._readable:
                reads.append(buffer)
            elif (found := self._makers.get(buffer)) is None:
                return None
            elif found[0] not in needed:
                needed[found[0]] = found[1]
                pending += [ref.buffer for ref in found[1].refs]
        calls, sizes = [needed[place] for place in sorted(needed)], self._shapes.example
        if sum(sizes(each.nbytes) for maker in calls for each in maker.made) > _MOST_BYTES:
            return None
        return Question((*calls, call) if call else tuple(calls), tuple(dict.fromkeys(reads)))


def _asker() -> CodeType | None:
    """The function on whose behalf torch, Transformers' checks and we are running."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not f"{frame.f_globals.get('__name__')}.".startswith(_GO_BETWEENS):
            return frame.f_code
    return None


def shown_as_real(is_known: Callable[[Any], bool]) -> Iterator[Replacement]:
    """Transformers avoids looking at a fake tensor, and then builds a dense attention mask that
    eager does without. Let it look at the ones that we can answer for."""
    checks, thread = sys.modules.get(_CHECKS), threading.get_ident()

    def is_hidden(is_fake: Callable[[Any], bool], value: Any) -> bool:
        if threading.get_ident() != thread or not isinstance(value, Tensor):
            return bool(is_fake(value))
        # A line in the log is not worth a capture for each answer.
        return getattr(_asker(), "co_name", None) == _ONLY_LOGS or not is_known(value)

    if checks and "is_fake_tensor" in vars(checks):
        yield checks, "is_fake_tensor", is_hidden
