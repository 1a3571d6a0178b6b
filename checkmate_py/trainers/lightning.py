"""Put the steps of Lightning's trainer under a limit."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..api.limits import Within
from ..errors import UnsupportedError
from .telling import Teller


def connect(trainer: Any, limit: Within) -> None:
    if "DeepSpeed" in type(trainer.strategy).__name__:
        raise UnsupportedError("attach cannot hold DeepSpeed's steps to a budget: use DDP or FSDP2")
    _Connection(trainer, limit)


class _Connection:
    """It stands round methods of the strategy, so it serves any module that the trainer is given.
    All of it can be pickled, as spawning needs."""

    def __init__(self, trainer: Any, limit: Within) -> None:
        self._trainer, self._limit = trainer, limit
        self._teller = Teller(limit, False, 0)
        self._is_new = False
        strategy = trainer.strategy
        strategy.setup_optimizers = partial(self._set_up, strategy.setup_optimizers)
        strategy.training_step = partial(self._train, strategy.training_step)
        strategy.validation_step = partial(self._validate, strategy.validation_step)
        strategy.on_train_end = partial(self._end, strategy.on_train_end)

    def _set_up(self, method: Callable[..., None], trainer: Any) -> None:
        """A checkpoint's state comes later. With several optimizers, each is taken to be Adam."""
        method(trainer)
        optimizers = trainer.optimizers
        self._limit.control.restart(optimizers[0] if len(optimizers) == 1 else None)
        self._is_new = True

    def _train(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self._is_new:
            self._teller = Teller(self._limit, trainer.is_global_zero, trainer.global_step)
            self._is_new = False
        self._teller.after(trainer.global_step)
        return self._limit(method)(*args, **kwargs)

    def _validate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Outside `fit` it runs in inference mode, where nothing could be put off."""
        is_fitting = self._trainer.state.fn == "fit"
        return (self._limit(method) if is_fitting else method)(*args, **kwargs)

    def _end(self, method: Callable[[], None]) -> None:
        self._teller.tell()
        method()
