"""TRL's trainers, as they come and with adapters."""

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

from tests.frameworks.support import arguments, assert_trains_alike, measure, saved_llama, texts
from tests.support import solve_auto
from tests.trainers.support import attach

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

NO_CHECKPOINTS = {"activation_checkpointing": False}


def llama(folder):
    """The logits and what is computed from them take a third of checkpointing's peak under SFT.

    TRL's chunked loss cannot be made smaller, so the MLPs are wide enough that it is not the peak.
    """
    return saved_llama(folder, vocabulary=2048, inner=12288)


def run(trainer, budget, peaks):
    if budget:
        attach(trainer, budget)
    measure(trainer, "training_step", peaks)
    trainer.train()
    return trainer.model


def adapters():
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)


@pytest.mark.parametrize("lora", [False, True])
def test_sft(tmp_path, lora):
    name, data = llama(tmp_path), Dataset.from_dict({"text": texts(12, 64)})

    def train(budget, peaks):
        config, lora_config = trl.SFTConfig(**arguments(tmp_path)), adapters() if lora else None
        trainer = trl.SFTTrainer(name, config, train_dataset=data, peft_config=lora_config)
        return run(trainer, budget, peaks)

    assert_trains_alike(train, 0.9)  # the plain run checkpoints each block


def test_sft_on_a_planned_module(tmp_path):
    name, data = llama(tmp_path), Dataset.from_dict({"text": texts(12, 64)})

    def train(budget, peaks):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        config = trl.SFTConfig(**arguments(tmp_path), **NO_CHECKPOINTS)
        model = solve_auto(model, budget) if budget else model
        return run(trl.SFTTrainer(model, config, train_dataset=data), None, peaks)

    assert_trains_alike(train, 0.6)


def test_dpo(tmp_path):
    columns = {"prompt": texts(12, 40), "chosen": texts(12, 48, 1), "rejected": texts(12, 48, 2)}
    name, data = llama(tmp_path), Dataset.from_dict(columns)

    def train(budget, peaks):
        config = trl.DPOConfig(**arguments(tmp_path))
        return run(trl.DPOTrainer(name, args=config, train_dataset=data), budget, peaks)

    assert_trains_alike(train, 0.9)


def test_label_smoothing_on_logits_that_take_most_of_the_peak(tmp_path):
    """Trainer computes that loss outside the model. Adam would make much of a rounding error."""
    name = saved_llama(tmp_path, vocabulary=8192, inner=32)
    options = arguments(tmp_path) | {"optim": "sgd", "label_smoothing_factor": 0.1}

    def train(budget, peaks):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        data = [{"input_ids": each, "labels": each} for each in torch.randint(8192, (12, 128))]
        config = transformers.TrainingArguments(**options)
        return run(transformers.Trainer(model, config, train_dataset=data), budget, peaks)

    assert_trains_alike(train, 0.1, 1e-4)


def test_grpo(tmp_path):
    name, data = llama(tmp_path), Dataset.from_dict({"prompt": texts(6, 96)})

    def reward(completions, **_):
        return [float(len(each)) for each in completions]

    def train(budget, peaks):
        config = trl.GRPOConfig(**arguments(tmp_path), num_generations=2, max_completion_length=8)
        return run(trl.GRPOTrainer(name, reward, config, data), budget, peaks)

    assert_trains_alike(train, 0.9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_qlora(tmp_path, dtype, caplog):
    """In float32, the trainer's autocast applies inside the 4-bit product."""
    name, data = llama(tmp_path), Dataset.from_dict({"text": texts(12, 64)})
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )

    def train(budget, peaks):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4)
        config = trl.SFTConfig(**arguments(tmp_path), **NO_CHECKPOINTS)
        trainer = trl.SFTTrainer(model, config, train_dataset=data, peft_config=adapters())
        return run(trainer, budget, peaks)

    assert_trains_alike(train, 0.6)  # with checkpoints the plain run is almost at the floor
    assert "tokens, fits" in caplog.text
