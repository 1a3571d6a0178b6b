"""`attach` on two gloo ranks, under Accelerate's DDP and FSDP2."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.frameworks.support import measure
from tests.support import differences, run_ranks
from tests.trainers.support import attach, llama, trainer_of

LENGTHS = [40, 64, 24, 256, 32, 48, 56, 16] * 2
BUDGET = 6 * 2**20


def trained(folder, is_attached, **settings):
    settings |= {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    trainer = trainer_of(llama(), folder, LENGTHS, evaluated=[100, 20, 9, 9], **settings)
    limit = attach(trainer, BUDGET) if is_attached else None
    measure(trainer, "training_step", peaks := [])
    trainer.train()
    assert limit is None or (max(peaks) <= BUDGET and not limit.plan.exact)
    found = trainer.model.state_dict().items()
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in found}, trainer


def rank_main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")  # Accelerate asks for it, and then has no use for it
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for finds_unused in False, True:
        runs = [trained(folder, e, ddp_find_unused_parameters=finds_unused) for e in (False, True)]
        assert isinstance(runs[1][1].model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert differences(runs[0][0], runs[1][0], 1e-4) == []
    dist.destroy_process_group()


def test_two_ranks_give_the_plain_runs_weights(tmp_path):
    run_ranks("tests.frameworks.test_ranks", tmp_path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank_main(int(sys.argv[2]), Path(sys.argv[1]))
