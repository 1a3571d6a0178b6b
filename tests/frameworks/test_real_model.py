"""Trainer fine-tunes a published model on text of changing length, evaluates, and resumes."""

import inspect
import textwrap

import pytest
import torch
import transformers
from datasets import Dataset

from tests.frameworks.support import measure
from tests.trainers.support import attach

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MiB = 2**20


def trainer_for(folder):
    """It trains the last layers. The text is the documentation of a module of Python's."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = "<|endoftext|>"
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model.requires_grad_(False).model.layers[-3:].requires_grad_(True)
    text = inspect.getdoc(textwrap.TextWrapper)
    cuts = (0, 150), (100, 900), (900, 1200), (1200, 1700), (300, 500), (1500, 1900)
    data = Dataset.from_dict(dict(tokenizer([text[start:stop] for start, stop in cuts])))
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=1, num_train_epochs=1, learning_rate=0.01,
        optim="sgd", eval_strategy="steps", eval_steps=2, save_steps=2, use_cpu=True,
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    parts = data.select(range(4)), data.select(range(4, 6))
    return transformers.Trainer(model, arguments, collator, *parts)


def test_smollm2(tmp_path):
    runs, budget = {}, 80 * MiB
    for name in "plain", "attached", "resumed":
        try:
            trainer = trainer_for(tmp_path / name)
        except OSError as error:
            pytest.skip(f"{NAME} cannot be fetched: {error}")
        if name != "plain":
            attach(trainer, budget)
        for method in "training_step", "prediction_step":
            measure(trainer, method, peaks := runs.setdefault((name, "peaks"), []))
        saved = str(tmp_path / "attached" / "checkpoint-2") if name == "resumed" else None
        trainer.train(resume_from_checkpoint=saved)
        assert (max(peaks) <= budget) == (name != "plain")
        losses = [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]
        runs[name] = [*trainer.model.model.layers[-3:].parameters(), torch.tensor(losses)]
    torch.testing.assert_close(runs["attached"], runs["plain"])
    torch.testing.assert_close(runs["resumed"], runs["plain"])
