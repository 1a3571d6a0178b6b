"""Try a Hugging Face trainer's longest batches before its first update."""

import contextlib
import copy
import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ..api.control import Control
from ..api.limits import Within
from ..errors import BudgetError, BudgetWarning, CheckmateError, CheckmateWarning
from ..planning.solution import Miss
from . import longest, undoing
from .telling import Teller

Batch = Mapping[str, Any]

_CLOSE_ENOUGH = 1.1  # a length that failed, over one that fitted
_SHORTEST = 8
_SEARCH_SECONDS = 2


def try_longest_batches(trainer: Any, loader: Any, limit: Within, teller: Teller) -> None:
    """It raises if one does not fit. Any other error is logged: the real step may not share it."""
    if cause := undoing.why_not_undone(trainer):
        teller.say(f"the longest batch is not tried, since {cause}.")
        return
    tries = _Tries(trainer, limit.control)
    try:
        if (batch := tries.longest_batch(loader)) is None:
            teller.say("the longest batch cannot be known in advance, so it is not tried.")
            return
        tries.check("training", batch, tries.train)
        teller.say(f"the longest training batch{_described(batch)} fits the budget.")
        for each in tries.evaluation_batches():
            tries.check("evaluation", each, tries.evaluate)
    except (CheckmateError, CheckmateWarning):
        raise
    except Exception as error:
        text = f"the longest batch could not be tried: {type(error).__name__}: {error}"
        teller.say(text, logging.WARNING)


def _described(batch: Batch) -> str:
    shape = longest.tokens_shape(batch)
    return "" if shape is None else f", of {shape[0]:,} by {shape[1]:,} tokens,"


class _Tries:
    def __init__(self, trainer: Any, control: Control) -> None:
        self._trainer, self._control = trainer, control
        # A share would be of the shorter batch's peak.
        self._has_a_size = control.planner.request.wanted.share is None

    @contextlib.contextmanager
    def _undone(self, *others: object) -> Iterator[None]:
        trainer = self._trainer
        with undoing.undone(trainer, (trainer.data_collator, *others), self._control):
            trainer.log, trainer.current_gradient_accumulation_steps = lambda *_, **__: None, 1
            yield

    def longest_batch(self, loader: Any) -> Batch | None:
        """None also if the step makes its own tensors from it, as one that generates does."""
        count = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        if not count or (rows := longest.longest_rows(loader.dataset, count)) is None:
            return None
        with self._undone(loader.collate_fn):
            batch = loader.collate_fn(copy.deepcopy([loader.dataset[each] for each in rows]))
        is_ready = isinstance(batch, Mapping) and any(map(torch.is_tensor, batch.values()))
        return batch if is_ready else None

    def evaluation_batches(self) -> Iterator[Batch]:
        trainer = self._trainer
        data = trainer.eval_dataset
        if data is None or not (trainer.args.eval_strategy != "no" or trainer.args.eval_on_start):
            return
        for name in data if isinstance(data, dict) else [None]:
            with self._undone():
                loader = trainer.get_eval_dataloader(name)
            if (batch := self.longest_batch(loader)) is not None:
                yield batch

    def train(self, batch: Batch) -> None:
        self._control.limit.adviser.try_out(partial(self._step, batch))

    def _step(self, batch: Batch) -> None:
        trainer, model = self._trainer, self._trainer.model_wrapped
        with self._undone(), _unsynchronized(model):
            model.train()
            inputs = trainer._prepare_inputs(copy.deepcopy(dict(batch)))
            _, count = trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)
            with trainer.compute_loss_context_manager():
                loss = trainer.compute_loss(model, inputs, num_items_in_batch=count)
            loss.backward()

    def evaluate(self, batch: Batch) -> None:
        trainer = self._trainer
        with self._undone():
            trainer.model.eval()
            trainer.prediction_step(trainer.model, copy.deepcopy(dict(batch)), True)

    def check(self, kind: str, batch: Batch, run: Callable[[Batch], None]) -> None:
        if (miss := _miss_of(partial(run, batch))) is None:
            return
        advice = ""
        if (shape := longest.tokens_shape(batch)) is not None and self._has_a_size:
            advice = " Run it on one process to learn what length would fit."
            if self._trainer.args.world_size == 1:  # others could wait in a collective for ever
                advice = self._length_that_fits(batch, shape[1], run)
        setting = f"per_device_{'train' if kind == 'training' else 'eval'}_batch_size"
        raise BudgetError(
            f"the longest {kind} batch{_described(batch)} does not fit, and no update has been"
            f" made.{advice} A lower {setting} would also help. The cause: {miss.reason}",
            miss.peak_bytes or 0,
        )

    def _length_that_fits(self, batch: Batch, failed: int, run: Callable[[Batch], None]) -> str:
        fitted = 0
        with self._control.searching_for_at_most(_SEARCH_SECONDS), warnings.catch_warnings():
            warnings.simplefilter("error", BudgetWarning)
            while failed > max(_CLOSE_ENOUGH * fitted, fitted + 1, _SHORTEST):
                length = (fitted + failed) // 2
                try:
                    fits = _miss_of(partial(run, longest.cut(batch, length))) is None
                except BudgetWarning:  # it is not sure to
                    fits = False
                except Exception as error:  # as when an image's tokens are cut off
                    return f" A shorter one could not be tried ({type(error).__name__}: {error})."
                fitted, failed = (length, failed) if fits else (fitted, length)
        return f" A length of {fitted:,} tokens would fit." if fitted else " No length would fit."


def _miss_of(run: Callable[[], None]) -> Miss | None:
    """The error is not kept, since its frames hold the step's tensors."""
    try:
        run()
    except (BudgetError, torch.OutOfMemoryError) as error:
        miss = Miss(str(error), getattr(error, "smallest_found", None))
    else:
        return None
    gc.collect()
    return miss


def _unsynchronized(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """DDP would lay out its buckets anew after a first reduction. One that notes which weights
    were used needs that reduction, in order to forget them."""
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    if is_ddp and not (model.find_unused_parameters or model.static_graph):
        return model.no_sync()  # type: ignore[operator]
    return contextlib.nullcontext()
