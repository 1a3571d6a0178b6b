"""`attach` under "auto", on a card that the plain run overflows."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from checkmate_py import BudgetError
from tests.trainers.support import attach, llama, trainer_of

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:checkmate_py")]

MiB = 2**20
SIZES = {"vocab_size": 32_000, "hidden_size": 512, "intermediate_size": 1024}  # 155 MiB
LENGTHS = [128, 300, 64, 2048, 256, 700, 90, 1000]
SETTINGS = {"use_cpu": False, "optim": "adamw_torch_fused", "dataloader_pin_memory": False}


@pytest.fixture(autouse=True)
def one_card(stub_settings, monkeypatch):
    """Accelerate remembers the first device that it was asked for."""
    from accelerate.state import AcceleratorState

    stub_settings.booleans_read_true = True
    AcceleratorState._reset_state(True)
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 1)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def leave_free(nbytes):
    gc.collect()
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + nbytes) / total_bytes
    )


@pytest.mark.slow
@pytest.mark.parametrize("free_mib", [1600, 2000])
def test_training_and_evaluation_fit_beside_the_optimizers_state(free_mib, tmp_path):
    settings = SETTINGS | {"eval_strategy": "steps", "eval_steps": 2}
    plain, trainer = (
        trainer_of(llama(**SIZES), tmp_path, LENGTHS, evaluated=[4000] * 8, **settings)
        for _ in range(2)
    )
    leave_free(free_mib * MiB)
    with pytest.raises(torch.OutOfMemoryError):
        plain.train()
    del plain
    leave_free(free_mib * MiB)
    attach(trainer, "auto")
    assert trainer.train().global_step == 4


@pytest.mark.slow
def test_a_card_that_is_too_small_is_refused_before_any_update(tmp_path):
    trainer = trainer_of(llama(**SIZES), tmp_path, LENGTHS, **SETTINGS)
    leave_free(1300 * MiB)
    attach(trainer, "auto", exact=True)
    with pytest.raises(BudgetError, match=r"A length of [\d,]{3,} tokens would fit"):
        trainer.train()
    assert not trainer.optimizer.state


@pytest.mark.slow
@pytest.mark.parametrize("keeps_its_optimizer", [True, False])
def test_a_total_holds_in_a_second_run(keeps_its_optimizer, tmp_path, caplog):
    sizes = SIZES | {"vocab_size": 4096, "intermediate_size": 4096, "num_hidden_layers": 4}
    trainer = trainer_of(llama(**sizes), tmp_path, [64] * 4, **SETTINGS)  # 128 MiB of weights
    gc.collect()
    total_bytes = torch.cuda.memory_allocated() + 200 * MiB
    attach(trainer, f"{total_bytes // MiB}MiB total", offload="1GiB")
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
        assert torch.cuda.max_memory_allocated() <= total_bytes
        if not keeps_its_optimizer:
            trainer.optimizer = trainer.lr_scheduler = None
    assert caplog.text.count("tokens, fits") == 2


UNDER_FSDP2 = """
import os, sys, torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from tests.cuda_stub import counters
from tests.trainers.test_cuda import *

counters.settings.booleans_read_true = True
torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
settings = SETTINGS | {"fsdp": True, "fsdp_config": {"version": 2}, "eval_strategy": "epoch"}
trainer = trainer_of(llama(**SIZES), sys.argv[1], LENGTHS * 2, evaluated=[2000] * 16, **settings)
limit = attach(trainer, 700 * MiB)
step, peaks = trainer.training_step, []
def measured(*args):
    torch.cuda.reset_peak_memory_stats()
    before, loss = torch.cuda.memory_allocated(), step(*args)
    peaks.append(torch.cuda.max_memory_allocated() - before)
    return loss
trainer.training_step = measured
trainer.train()
assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule) and not limit.plan.exact
assert len(peaks) == 4 and max(peaks) <= 700 * MiB, peaks
"""


@pytest.mark.slow
def test_accelerates_fsdp2(tmp_path):
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    command = [sys.executable, "-W", "error:checkmate_py", "-c", UNDER_FSDP2, str(tmp_path)]
    options = {"env": os.environ | ranks, "cwd": Path(__file__).parents[2], "text": True}
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0 and "tokens, fits" in done.stderr, done.stderr
    assert "could not be tried" not in done.stderr
