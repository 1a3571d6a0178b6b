"""`attach` on Hugging Face's Trainer."""

import itertools
import logging
import queue
import random
import re
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import checkmate_py
from checkmate_py import BudgetError, InputError
from checkmate_py.trainers.longest import longest_rows
from tests.support import differences, peak_bytes
from tests.trainers.support import WORDS, attach, examples, llama, trainer_of, weights

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

MiB = 2**20
LENGTHS = [40, 64, 24, 256, 32, 48, 56, 16]


def note_peaks(trainer, name):
    method, peaks = getattr(trainer, name), []

    def measured(*args, **kwargs):
        results = []
        peaks.append(peak_bytes(lambda: results.append(method(*args, **kwargs))))
        return results[0]

    setattr(trainer, name, measured)
    return peaks


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_training_and_evaluation_hold_a_budget_below_their_logits(smoothing, tmp_path, caplog):
    runs, budget = [], 5 * MiB
    for is_attached in False, True:
        settings = {"eval_strategy": "steps", "eval_steps": 2, "label_smoothing_factor": smoothing}
        trainer = trainer_of(llama(), tmp_path, LENGTHS, evaluated=[200, 90, 8], **settings)
        limit = attach(trainer, budget) if is_attached else None
        peaks = [note_peaks(trainer, each) for each in ("training_step", "prediction_step")]
        trainer.train()
        assert [max(each) <= budget for each in peaks] == [is_attached] * 2
        losses = [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]
        runs.append(weights(trainer) | {"losses": torch.tensor(losses)})
    assert differences(*runs, 1e-4) == [] and limit.plan.budget_bytes == budget
    assert caplog.text.count("Extra time") == 1 and "of 2 by 256 tokens, fits" in caplog.text


class Restless(nn.Module):
    """Forward draws from every generator, and edits its buffers, attributes and weights."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, 16, max_norm=0.5)
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.2))
        self.scale, self.shift = (nn.Parameter(torch.ones(16)) for _ in range(2))
        self.calls, self.seen, self.total = 0, {"lengths": []}, torch.zeros(())
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, input_ids, labels):
        self.calls += 1
        self.seen["lengths"].append(input_ids.shape[1])
        self.scale.data.mul_(0.9)
        self.shift.data = self.shift.data + 0.1
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        x = self.layers(self.table(input_ids.flatten())) * self.scale + self.shift
        loss = x.tanh().square().mean() * (noise + self.calls + len(self.seen["lengths"]))
        self.total += loss.detach()
        return {"loss": loss}


class Counting(transformers.Trainer):
    steps = 0

    def compute_loss(self, *args, **kwargs):
        self.steps += 1
        self.log({"steps": self.steps})
        return super().compute_loss(*args, **kwargs)


def test_the_try_leaves_no_trace(tmp_path, caplog):
    runs = []
    for is_attached in False, True:
        transformers.set_seed(0)
        settings = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
        trainer = trainer_of(Restless(), tmp_path, LENGTHS, Counting, [9, 7], **settings)
        if is_attached:
            attach(trainer, "1GiB")
        trainer.train()
        logged = torch.tensor([each.get("steps", 0) for each in trainer.state.log_history])
        runs.append(weights(trainer) | {"total": trainer.model.total, "logged": logged})
    assert differences(*runs) == [] and "tokens, fits" in caplog.text


CALLS = 0


class Meter:
    __slots__ = ("count",)
    total = 0

    def __init__(self):
        self.count = 0

    def __call__(self):
        global CALLS
        CALLS, self.count, Meter.total = CALLS + 1, self.count + 1, Meter.total + 1
        return CALLS + self.count + Meter.total


class Window(list):
    def __call__(self):
        Window.calls = getattr(Window, "calls", 0) + 1
        self.seen = getattr(self, "seen", 0) + 1
        return Window.calls + self.seen


def warming_up(trainer):
    """A loss with state in each kind of place."""
    calls, bag = 0, types.SimpleNamespace(meter=Meter(), array=np.zeros(2), pair=([], 0))
    draws, norm = (random.Random(0), np.random.default_rng(0)), nn.BatchNorm1d(1)
    window, shared, adam = Window(), torch.zeros(1), torch.optim.Adam(norm.parameters(), 0.1)

    def loss(outputs, labels, num_items_in_batch):
        nonlocal calls
        calls += 1
        bag.array += 1
        bag.pair[0].append(0)
        shared.numpy()[0] += 1
        adam.zero_grad()
        (norm(torch.arange(4.0)[:, None]) - 1).square().sum().backward()
        adam.step()
        trainer.state.seen = getattr(trainer.state, "seen", 0) + 1
        scale = calls + bag.meter() + bag.array[0] + len(bag.pair[0]) + trainer.state.seen
        scale += sum(each.random() for each in draws) + norm.running_mean.item()
        scale += window() + shared.item() + norm.bias.item()
        return outputs.logits.square().mean() * scale

    return loss


def test_the_try_leaves_no_trace_in_what_the_loss_can_reach(tmp_path, caplog):
    global CALLS
    runs = []
    for is_attached in False, True:
        trainer, CALLS, Meter.total = trainer_of(llama(), tmp_path, [16] * 4), 0, 0
        if hasattr(Window, "calls"):
            del Window.calls
        trainer.compute_loss_func = warming_up(trainer)
        if is_attached:
            attach(trainer, "1GiB")
        trainer.train()
        runs.append(weights(trainer))
    assert differences(*runs) == [] and "tokens, fits" in caplog.text


def test_the_try_comes_after_a_callback_that_is_added_later(tmp_path):
    trainer, plans = trainer_of(llama(), tmp_path, [16] * 2), []
    limit = attach(trainer, "1GiB")

    class Later(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            plans.append(limit.plan)

        on_step_begin = on_train_begin

    trainer.add_callback(Later())
    trainer.train()
    assert plans[0] is None and plans[1] is not None


def test_what_a_callbacks_thread_does_during_the_try_is_kept(tmp_path, caplog):
    trainer, monitor = trainer_of(llama(), tmp_path, [16] * 2), transformers.TrainerCallback()
    monitor.samples, asked = [], queue.Queue()

    def sample():
        while asked.get():
            monitor.samples.append(0)
            asked.task_done()

    def loss(outputs, *args, **kwargs):
        asked.put(True)
        asked.join()
        return outputs.logits.mean()

    trainer.add_callback(monitor)
    trainer.compute_loss_func = loss
    threading.Thread(target=sample, daemon=True).start()
    attach(trainer, "1GiB")
    trainer.train()
    asked.put(False)
    assert len(monitor.samples) > 1 and "tokens, fits" in caplog.text


def test_a_loss_that_could_advance_an_iterator_is_not_tried(tmp_path, caplog):
    trainer, counter = trainer_of(llama(), tmp_path, [16] * 4), itertools.count(1)
    trainer.compute_loss_func = lambda outputs, *_, **__: outputs.logits.mean() * next(counter)
    attach(trainer, "1GiB")
    trainer.train()
    assert next(counter) == 3 and "can reach an iterator" in caplog.text


@pytest.mark.slow
def test_a_batch_that_cannot_fit_is_refused_before_any_update_with_a_length_that_does(tmp_path):
    trainer = trainer_of(llama(), tmp_path, LENGTHS)
    before, _ = weights(trainer), attach(trainer, 12 * MiB, exact=True)
    with pytest.raises(BudgetError, match="training batch, of 2 by 256 tokens, does not") as found:
        trainer.train()
    assert differences(before, weights(trainer)) == [] and trainer.state.global_step == 0
    assert all(each.grad is None for each in trainer.model.parameters())
    length = int(re.search(r"A length of (\d+) tokens would fit", str(found.value))[1])
    trainer = trainer_of(llama(), tmp_path, [length] * 4)
    attach(trainer, 12 * MiB, exact=True)
    peaks = note_peaks(trainer, "training_step")
    trainer.train()
    assert 0.8 * 12 * MiB < max(peaks) <= 12 * MiB


@pytest.mark.slow
def test_so_is_an_evaluation_batch(tmp_path):
    trainer = trainer_of(llama(), tmp_path, [16] * 4, evaluated=[128] * 8, eval_strategy="epoch")
    attach(trainer, 12 * MiB, exact=True)
    with pytest.raises(BudgetError, match=r"evaluation batch, of 8 by 128.*per_device_eval_batch"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.slow
def test_a_share_is_taken_of_the_longest_batch(tmp_path):
    plain, trainer = (trainer_of(llama(vocab_size=WORDS), tmp_path, LENGTHS) for _ in range(2))
    limit, peaks = attach(trainer, "50%"), note_peaks(plain, "training_step")
    plain.train(), trainer.train()
    assert limit.plan.budget_bytes == pytest.approx(max(peaks) / 2, rel=0.15)


def test_a_run_resumes_with_its_state_on_the_host(tmp_path):
    """Whether the first half was attached to makes no difference."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "vocab_size": WORDS}
    settings = {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 2}
    runs = []
    for is_attached, checkpoint in (False, None), (True, str(tmp_path / "checkpoint-2")):
        trainer = trainer_of(llama(**sizes), tmp_path, [8] * 10, learning_rate=1e-3, **settings)
        if is_attached:
            limit = attach(trainer, "20MiB total", offload="1GiB", exact=True)
        trainer.train(resume_from_checkpoint=checkpoint)
        runs.append(weights(trainer))
    assert differences(*runs) == [] and limit.plan.solution.hosted.state_bytes


@pytest.mark.slow
def test_a_step_that_has_no_compute_loss_is_limited_as_a_whole(tmp_path):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    trainer = trainer_of(llama(), tmp_path, LENGTHS, Own)
    attach(trainer, 5 * MiB)
    peaks = note_peaks(trainer, "training_step")
    trainer.train()
    assert max(peaks) <= 5 * MiB


def test_data_that_is_made_as_it_is_read_is_not_tried(tmp_path, caplog):
    class Made(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.reads += 1
            return examples([16])[0]

    trainer = trainer_of(llama(), tmp_path, LENGTHS)
    trainer.train_dataset = Made()
    attach(trainer, "1GiB")
    trainer.train()
    assert "cannot be known" in caplog.text and caplog.text.count("Extra time") == 1
    assert trainer.train_dataset.reads == 4


def test_an_error_of_the_try_alone_is_logged_and_training_goes_on(tmp_path, caplog):
    class Particular(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return super().training_step(model, inputs | {"extra": 1}, num_items_in_batch)

        def compute_loss(self, model, inputs, **options):
            del inputs["extra"]
            return super().compute_loss(model, inputs, **options)

    trainer = trainer_of(llama(), tmp_path, [16] * 4, Particular)
    attach(trainer, "1GiB")
    trainer.train()
    (record,) = (each for each in caplog.records if each.levelno == logging.WARNING)
    assert "could not be tried: KeyError" in record.message and trainer.state.global_step == 2


def test_the_longest_rows_have_each_columns_longest():
    rows = [{"a": "x" * a, "b": "x" * b} for a, b in [(5, 5), (9, 1), (6, 6), (1, 8), (6, 5)]]
    assert longest_rows(rows, 3) == [2, 1, 3] and longest_rows(rows, 1) == [2]
    assert longest_rows(torch.utils.data.Subset(rows, [4, 0]), 4) == [0, 1]
    assert longest_rows([], 2) is None and longest_rows([1, 2], 2) is None


def test_bad_input(tmp_path):
    for given in nn.Linear(1, 1), transformers.Trainer, None:
        with pytest.raises(InputError, match=r"attach takes a Trainer.*within"):
            checkmate_py.attach(given)
    trainer = trainer_of(llama(), tmp_path, [8])
    with pytest.raises(InputError, match="no option 'optimizer'"):
        checkmate_py.attach(trainer, optimizer=None)
    with pytest.raises(InputError, match="budget"):
        checkmate_py.attach(trainer, "much")
    checkmate_py.attach(trainer)
    with pytest.raises(InputError, match=r"attached to already.*within"):
        checkmate_py.attach(trainer)


@pytest.mark.slow
def test_no_framework_is_imported():
    script = "import sys, checkmate_py; checkmate_py.attach; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "checkmate_py.trainers" in imported
    assert not {"transformers", "accelerate", "lightning", "trl", "datasets"} & {*imported}


@pytest.mark.slow
def test_a_share_below_the_logits_takes_tiles(tmp_path):
    trainer = trainer_of(llama(), tmp_path, LENGTHS)
    limit, peaks = attach(trainer, "30%"), note_peaks(trainer, "training_step")
    trainer.train()
    assert max(peaks) <= limit.plan.budget_bytes < 1.1 * 2 * 256 * WORDS * 4


def test_a_share_that_is_too_low_is_given_no_length(tmp_path):
    trainer = trainer_of(llama(), tmp_path, LENGTHS)
    attach(trainer, "30%", exact=True)
    with pytest.raises(BudgetError, match=r"no update has been made\. A lower per_device"):
        trainer.train()
