"""`attach`: put the steps of a framework's trainer under a limit.

A framework's own file is imported only when one of its trainers is given.
"""

import inspect
from typing import Any

from ..api.limits import Within, within
from ..budget import Budget
from ..errors import InputError

_LIMIT = "_checkmate_limit"
_LIGHTNING = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


def attach(trainer: Any, budget: int | float | str | Budget = "auto", **options: Any) -> Within:
    """Hold each training and evaluation step of `trainer` to `budget`, and return that limit.

    Call it before training. It logs the plan's summary once, on the logger
    `checkmate_py.trainers`. Where a Hugging Face trainer's longest batch can be known, that batch
    is tried before the first update, and the try is undone.

    Args:
        trainer: Hugging Face's `Trainer` or one that derives from it, as those of TRL and
            sentence-transformers do, or Lightning's `Trainer`.
        budget: As in `solve`. A share is taken of the longest batch if that is known, and else of
            the first.
        options: Those of `within`. The optimizer is the trainer's own.

    Raises:
        InputError: It is no such trainer, or has been attached to already.
        UnsupportedError: It trains with DeepSpeed or `DataParallel`.
        BudgetError: From training, and before any update if the longest batch does not fit.
    """
    homes = {each.__module__ for each in type(trainer).__mro__ if each.__name__ == "Trainer"}
    if "transformers.trainer" in homes:
        from .hugging_face import connect
    elif not homes.isdisjoint(_LIGHTNING):
        from .lightning import connect
    else:
        kind = f"the class {trainer.__name__}" if isinstance(trainer, type) else None
        raise InputError(
            "attach takes a Trainer of Hugging Face or of Lightning, not"
            f" {kind or f'a {type(trainer).__name__}'}. For any other training code, run its step"
            " under checkmate_py.within(budget)."
        )
    if _LIMIT in vars(trainer):
        raise InputError(
            "this trainer has been attached to already, and has one budget. For another, make a"
            " new trainer, or run your own step under checkmate_py.within(budget)."
        )
    known = [*inspect.signature(within).parameters][1:]
    known.remove("optimizer")
    if unknown := sorted(options.keys() - known):
        raise InputError(
            f"attach has no option {unknown[0]!r}. It finds the optimizer itself, and takes these"
            f" options of within: {', '.join(known)}."
        )
    connect(trainer, limit := within(budget, **options))
    vars(trainer)[_LIMIT] = limit
    return limit
