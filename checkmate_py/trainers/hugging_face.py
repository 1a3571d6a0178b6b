"""Put the steps of Hugging Face's `Trainer`, and of those that derive from it, under a limit."""

import functools
import inspect
from typing import Any

from transformers import TrainerCallback

from ..api.limits import Within
from ..errors import UnsupportedError
from .telling import Teller
from .trying import try_longest_batches


def connect(trainer: Any, limit: Within) -> None:
    if trainer.is_deepspeed_enabled:
        raise UnsupportedError("attach cannot hold DeepSpeed's steps to a budget: use DDP or FSDP2")
    if trainer.args.n_gpu > 1:
        raise UnsupportedError(
            f"this trainer would run DataParallel on {trainer.args.n_gpu} GPUs, whose threads no"
            " limit sees. Start it with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    create, uses_its_loss = trainer.create_optimizer, _calls_compute_loss(trainer)
    trainer.add_callback(callback := _Callback(trainer, limit, uses_its_loss))

    @functools.wraps(create)
    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        """Each run calls it, before anything wraps the optimizer or loads a checkpoint's state."""
        result = create(*args, **kwargs)
        limit.control.restart(trainer.optimizer)
        trainer.remove_callback(callback)  # it goes last, since another may take memory at first
        trainer.add_callback(callback)
        return result

    trainer.create_optimizer, trainer.compute_loss = create_optimizer, limit(trainer.compute_loss)
    if not uses_its_loss:
        trainer.training_step = limit(trainer.training_step)


def _calls_compute_loss(trainer: Any) -> bool:
    """If so, the rest of its step stays outside the limit, since that may generate text."""
    for kind in type(trainer).__mro__:
        if (method := vars(kind).get("training_step")) is not None:
            names = inspect.unwrap(method).__code__.co_names
            if "training_step" not in names:
                return "compute_loss" in names
    return False


class _Callback(TrainerCallback):
    def __init__(self, trainer: Any, limit: Within, may_try: bool) -> None:
        self._trainer, self._limit, self._may_try = trainer, limit, may_try
        self._teller = Teller(limit, False, 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        self._teller = Teller(self._limit, state.is_world_process_zero, state.global_step)
        if self._may_try:
            try_longest_batches(self._trainer, rest["train_dataloader"], self._limit, self._teller)

    def on_step_end(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        self._teller.after(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        self._teller.tell()
