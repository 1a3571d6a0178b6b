"""Lightning, sentence-transformers, timm, and frozen weights that are quantized."""

import pickle

import bitsandbytes
import lightning
import pytest
import sentence_transformers as st
import timm
import torch
import torchao.quantization
import transformers
from datasets import Dataset
from torch import nn

from tests.frameworks.support import (
    WORDS,
    arguments,
    assert_trains_alike,
    measure,
    texts,
    tokenizer,
)
from tests.support import mlp, peak_bytes, rows, solve_auto
from tests.trainers.support import attach, examples, llama, padded

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = mlp(8, extra=lambda: (nn.BatchNorm1d(32), nn.Dropout(0.1)))

    def training_step(self, batch, index):
        loss = self.backbone(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_trainer():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **quiet)


def batches():
    return torch.utils.data.DataLoader([rows(n) for n in (512, 512, 400, 512)], batch_size=None)


def test_lightning():
    def train(budget, peaks):
        task, trainer = Task(), lightning_trainer()
        if budget:
            attach(trainer, budget)
        measure(trainer.strategy, "optimizer_step", peaks)
        task.on_train_batch_start = lambda *_: task.zero_grad()
        trainer.fit(task, batches())
        return task

    assert_trains_alike(train, 0.5)


class LanguageTask(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.validated = llama(vocab_size=32_000), []

    def training_step(self, batch, index):
        logits = self.net(batch["input_ids"]).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    def validation_step(self, batch, index):
        self.validated.append(self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_lightning_with_a_real_vocabulary_and_validation(caplog):
    loader = torch.utils.data.DataLoader(
        examples([200, 180, 256, 90, 64, 99]), 2, collate_fn=padded
    )

    def train(budget, peaks):
        task, trainer = LanguageTask(), lightning_trainer()
        if budget:
            attach(trainer, budget)
            trainer = pickle.loads(pickle.dumps(trainer))  # as spawning does
        measure(trainer.strategy, "optimizer_step", peaks)
        measure(trainer.strategy, "validation_step", peaks)
        task.on_train_batch_start = lambda *_: task.zero_grad()
        trainer.fit(task, loader, loader)
        task.losses = nn.Parameter(torch.stack(task.validated))
        return task

    assert_trains_alike(train, 0.15, 1e-4)
    assert caplog.text.count("Extra time") == 1


def test_a_planned_lightning_module_says_that_its_step_goes_round_the_plan():
    with pytest.warns(UserWarning, match="training_step.*within"):
        lightning_trainer().fit(solve_auto(Task(), "50%"), batches())


def test_timms_features_are_not_silently_unplanned():
    planned = solve_auto(timm.create_model("test_resnet"), "70%")
    with pytest.warns(UserWarning, match="forward_features.*within"):
        planned.forward_features(torch.randn(2, 3, 64, 64))


def test_sentence_transformers(tmp_path):
    sizes = {"hidden_size": 48, "num_hidden_layers": 4, "intermediate_size": 96}
    config = transformers.BertConfig(vocab_size=len(WORDS), **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    data = Dataset.from_dict({"anchor": texts(12, 96), "positive": texts(12, 128, 1)})
    losses = st.sentence_transformer.losses

    def train(budget, peaks):
        model = st.SentenceTransformer(str(tmp_path), device="cpu")
        trainer = st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(**arguments(tmp_path)),
            data,
            loss=losses.MultipleNegativesRankingLoss(model),
        )
        if budget:
            attach(trainer, budget)
        measure(trainer, "training_step", peaks)
        trainer.train()
        return model

    assert_trains_alike(train, 0.5)


def nf4(layer):
    packed = bitsandbytes.nn.LinearNF4(64, 64, compute_dtype=torch.float32)
    packed.load_state_dict(layer.state_dict())
    return packed.to("cpu")


def int8(layer):
    torchao.quantization.quantize_(layer, torchao.quantization.Int8WeightOnlyConfig())
    return layer


@pytest.mark.parametrize("quantize", [nf4, int8])
def test_a_planned_module_with_quantized_weights(quantize):
    def train(budget, peaks):
        def block():
            return quantize(nn.Linear(64, 64)).requires_grad_(False), nn.GELU(), nn.LayerNorm(64)

        net = nn.Sequential(nn.Linear(64, 64), *(layer for _ in range(8) for layer in block()))
        trained = nn.ParameterList(each for each in net.parameters() if each.requires_grad)
        optimizer, x = torch.optim.SGD(trained.parameters(), lr=0.1), rows(1024, 64)
        used = solve_auto(net, budget) if budget else net
        for _ in range(3):
            peaks.append(peak_bytes(lambda: used(x).backward(x)))
            optimizer.step()
            optimizer.zero_grad()
        return trained

    assert_trains_alike(train, 0.5)
