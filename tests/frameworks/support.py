"""Train once plainly and once within a budget that the plain run exceeds."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import differences, peak_bytes

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(126))]


def tokenizer(vocabulary=None):
    words = [*WORDS, *(f"rare{index}" for index in range(len(WORDS), vocabulary or 0))]
    plain = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", eos_token="<eos>"
    )


def texts(count, longest, seed=0):
    """The first is the longest."""
    generator = torch.Generator().manual_seed(seed)
    draws = (torch.randint(2, 128, (longest - 3 * n,), generator=generator) for n in range(count))
    return ["".join(f"{WORDS[index]} " for index in each) for each in draws]


def saved_llama(folder, vocabulary=None, inner=8192):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary or len(WORDS), hidden_size=16, intermediate_size=inner,
        num_hidden_layers=3, num_attention_heads=2, pad_token_id=0, eos_token_id=1,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer(vocabulary).save_pretrained(folder)
    return str(folder)


def arguments(folder):
    return {
        "output_dir": str(folder / "out"), "max_steps": 3, "per_device_train_batch_size": 4,
        "learning_rate": 1e-2, "use_cpu": True, "report_to": [], "save_strategy": "no",
        "disable_tqdm": True,
    }  # fmt: skip


def measure(holder, name, peaks):
    """Have each call of this method add its peak to `peaks`."""
    method = getattr(holder, name)

    def measured(*args, **kwargs):
        results = []
        peaks.append(peak_bytes(lambda: results.append(method(*args, **kwargs))))
        return results[0]

    setattr(holder, name, measured)


def assert_trains_alike(train, share, tolerance=0):
    """`train(budget, peaks)` returns the trained module. The plain run's budget is None."""
    seen, budget = [], None
    for _ in range(2):
        transformers.set_seed(0)
        module = train(budget, peaks := [])
        seen.append({name: each.detach().clone() for name, each in module.named_parameters()})
        assert len(peaks) >= 3 and max(peaks) <= (budget or max(peaks))
        budget = budget or int(share * max(peaks))
    assert differences(*seen, tolerance) == []
