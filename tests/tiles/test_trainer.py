"""Hugging Face's Trainer, on batches of changing length and a budget that only tiles can meet."""

import pytest
import torch

from tests.support import solve

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

VOCABULARY = 4096
LENGTHS = 128, 120, 97, 65
BUDGET = 2 * 128 * VOCABULARY * 4  # one copy of the logits


def padded(rows):
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def fine_tune(folder, bf16, budget):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes))
    data = [torch.randint(50, (length - less,)) for length in LENGTHS for less in (0, 9)]
    plans = []
    if budget:
        model = solve(model, budget, outputs=["loss"], mode="auto")
        model.register_forward_hook(lambda module, *_: plans.append(module.plan))
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=1, per_device_train_batch_size=2, learning_rate=1.0, optim="sgd",
        train_sampling_strategy="sequential", logging_steps=1, save_strategy="no", report_to=[],
        use_cpu=True, bf16=bf16, disable_tqdm=True, remove_unused_columns=False,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, padded, data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], plans


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_reaches_the_plain_models_losses(tmp_path, bf16):
    want, _ = fine_tune(tmp_path, bf16, None)
    got, plans = fine_tune(tmp_path, bf16, BUDGET)
    assert got == pytest.approx(want, rel=1e-3 if bf16 else 1e-5) and want[-1] < want[0] - 0.1
    assert [(plan.exact, plan.peak_bytes <= BUDGET) for plan in plans] == [(False, True)] * 4
