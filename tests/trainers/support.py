"""Small runs of Hugging Face's Trainer."""

import torch
import transformers

import checkmate_py

WORDS = 4096


def attach(trainer, budget, **options):
    options = {"solver": "anneal", "costs": "estimate", "time_limit": 0.5} | options
    return checkmate_py.attach(trainer, budget, **options)


def llama(**sizes):
    transformers.set_seed(0)
    sizes = {
        "vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3,
        "num_attention_heads": 2, "use_cache": False,
    } | sizes  # fmt: skip
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def examples(lengths):
    generator = torch.Generator().manual_seed(0)
    draws = (torch.randint(1, WORDS, (n,), generator=generator) for n in lengths)
    return [{"input_ids": each, "labels": each} for each in draws]


def padded(rows):
    def column(name, value):
        return torch.nn.utils.rnn.pad_sequence([each[name] for each in rows], True, value)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}


def trainer_of(model, folder, lengths, kind=transformers.Trainer, evaluated=None, **settings):
    """Adam would make much of a rounding error."""
    settings = {
        "output_dir": str(folder), "per_device_train_batch_size": 2, "num_train_epochs": 1,
        "learning_rate": 0.1, "optim": "sgd", "use_cpu": True, "report_to": [],
        "save_strategy": "no", "disable_tqdm": True,
    } | settings  # fmt: skip
    data = examples(lengths), evaluated and examples(evaluated)
    return kind(model, transformers.TrainingArguments(**settings), padded, *data)


def weights(trainer):
    return {name: each.clone() for name, each in trainer.model.state_dict().items()}
