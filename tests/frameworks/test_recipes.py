"""Each recipe in the manual runs, and its steps go through its limit."""

import sentence_transformers as st
from datasets import Dataset

import checkmate_py
from tests.frameworks.support import arguments, saved_llama, texts
from tests.frameworks.test_others import Task, batches
from tests.test_docs import EXAMPLE, RECIPES


def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    limits, within = [], checkmate_py.within

    def noted(budget):
        limits.append(within(budget))
        return limits[-1]

    def dataset(*columns):
        return Dataset.from_dict({each: texts(4, 16, seed) for seed, each in enumerate(columns)})

    monkeypatch.setattr(checkmate_py, "within", noted)
    name = saved_llama(tmp_path / "model")
    encoder = st.SentenceTransformer(name, device="cpu")
    scope = {
        "name": name,
        "budget": "1GiB",
        "settings": arguments(tmp_path) | {"max_steps": 1},
        "texts": dataset("text"),
        "pairs": dataset("prompt", "chosen", "rejected"),
        "prompts": dataset("prompt"),
        "reward": lambda completions, **_: [float(len(each)) for each in completions],
        "task": Task(),
        "loader": batches(),
        "encoder": encoder,
        "sentences": dataset("anchor", "positive"),
        "contrastive_loss": st.sentence_transformer.losses.MultipleNegativesRankingLoss(encoder),
    }
    recipes = EXAMPLE.findall(RECIPES.read_text("utf-8"))
    for recipe in recipes:
        exec(compile(recipe, str(RECIPES), "exec"), scope)
    assert [each.plan.mode for each in limits] == ["live"] * len(recipes)
