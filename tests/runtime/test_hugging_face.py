"""Hugging Face's Trainer, on distilgpt2 from the hub, and its models' own habits."""

import pytest
import torch

from checkmate_py.runtime.planned import runner_of
from checkmate_py.tracing import code
from tests.support import differences, recomputed, snapshot, solve, step_peak

transformers = pytest.importorskip("transformers")

NAME = "distilbert/distilgpt2"
TEXT = "a plan keeps some values and makes the others again when backward needs them " * 3


def fine_tune(folder, lora, budget):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    torch.manual_seed(0)
    if lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    if budget:
        model = solve(model, budget)
    data = [tokenizer(" ".join(TEXT.split()[:count])) for count in (24, 9, 21, 12, 7, 16)]
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, data, data[:2])
    plans = []
    model.register_forward_hook(lambda module, *_: plans.append(getattr(module, "plan", None)))
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate()["eval_loss"])
    prompt = tokenizer("a plan", return_tensors="pt")
    text = model.generate(**prompt, max_new_tokens=4, pad_token_id=tokenizer.eos_token_id)
    return trainer, losses, text.tolist(), plans[0]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_trainer_reaches_the_plain_models_losses(tmp_path, lora):
    _, want, want_text, _ = fine_tune(tmp_path, lora, None)
    trainer, got, got_text, plan = fine_tune(tmp_path, lora, "85%" if lora else "min")
    assert len(got) == 4 and got == pytest.approx(want, rel=1e-4) and got_text == want_text
    assert plan.peak_bytes < plan.baseline_peak_bytes
    trainer.save_model(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = torch.tensor(got_text)
    with torch.no_grad():
        assert torch.allclose(loaded(tokens).logits, trainer.model(tokens).logits, atol=1e-4)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 64}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_its_own_gradient_checkpointing_and_cache_work(reentrant):
    tokens, seen = torch.randint(64, (8, 64)), []
    for budget in None, "60%":
        model = llama()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        used = solve(model, budget) if budget else model
        result = used(tokens, labels=tokens, output_hidden_states=reentrant is None)
        result.loss.backward()
        seen.append(snapshot(model, (result.loss, result.logits, result.hidden_states)))
    assert differences(*seen) == [] and recomputed(used.plan)


def test_a_model_takes_eagers_path_and_builds_no_dense_mask():
    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def forward(self, tokens):
            return self.model(tokens, labels=tokens, use_cache=False).loss

    module, tokens = Loss(), torch.randint(64, (4, 256))
    assert step_peak(solve(module, "1GiB", tokens), tokens) <= step_peak(module, tokens)


def test_a_large_code_base_of_the_users_own_can_be_watched(monkeypatch):
    """As if Transformers were installed from a checkout."""
    plain = code._is_users_file
    monkeypatch.setattr(code, "_is_users_file", lambda path: "transformers" in path or plain(path))
    tokens = torch.randint(64, (8, 64))
    planned = solve(llama(), "60%")
    for _ in range(3):
        planned(tokens, labels=tokens).loss.backward()
    assert recomputed(planned.plan) and len(runner_of(planned).graphs._entries) == 1
