"""Each recipe in the manual runs, and its steps go through its plan."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset

import checkmate_py
from tests.frameworks.support import arguments, saved_llama, texts
from tests.frameworks.test_others import Task, batches
from tests.test_docs import EXAMPLE, RECIPES


@pytest.fixture
def process_group(monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[[], None]]:
    """Gives a function that starts one, since the trainers must not find it running."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if dist.is_initialized():
        dist.destroy_process_group()


def test_the_recipes_run(tmp_path, monkeypatch, process_group):
    monkeypatch.chdir(tmp_path)
    made = []

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            made.append(function(*args, **kwargs))
            return made[-1]

        return noted

    monkeypatch.setattr(checkmate_py, "attach", noting(checkmate_py.attach))
    monkeypatch.setattr(checkmate_py, "solve", noting(checkmate_py.solve))
    name = saved_llama(tmp_path / "model")
    scope = {
        "name": name,
        "settings": arguments(tmp_path) | {"max_steps": 1},
        "tokens": [{"input_ids": row, "labels": row} for row in torch.randint(10, (4, 16))],
        "net": torch.nn.Linear(8, 8),
        "batch": torch.randn(4, 8),
        "texts": Dataset.from_dict({"text": texts(4, 16)}),
        "task": Task(),
        "loader": batches(),
    }
    recipes = EXAMPLE.findall(RECIPES.read_text("utf-8"))
    for recipe in recipes:
        if "DistributedDataParallel" in recipe:
            process_group()
        exec(compile(recipe, str(RECIPES), "exec"), scope)
    modes = ["live" if "attach" in recipe else "graph" for recipe in recipes]
    assert [each.plan.mode for each in made] == modes
