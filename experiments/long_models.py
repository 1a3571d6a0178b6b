"""Language models on long sequences, with a real share of vocabulary, and what is written by hand
to make them fit. The vocabulary is 64 times the width, as in a model of a billion weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .models import Size

JOBS = ("llama", "qwen_with_lora", "preference_pair")
# Layers, width, tokens in a batch, and rows in a chunk that is cut by hand.
_DIMENSIONS = {
    "suite": (6, 128, 2560, 256),
    "tiny": (2, 16, 512, 64),
    "gpu": (16, 1024, 16384, 2048),
}

_rerun = partial(checkpoint, use_reentrant=False)


class AsWritten(nn.Module):
    """The model's own loss or, with `prefers`, one on the first text's lead over the second."""

    def __init__(self, net: Any, prefers: bool, chunk: int) -> None:
        super().__init__()
        self.net: Any = net
        self.prefers, self.chunk = prefers, chunk

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.prefers:
            return self.net(tokens, labels=tokens, use_cache=False).loss
        logits = self.net(tokens, use_cache=False).logits
        return self.loss(self.scores(logits[:, :-1], tokens[:, 1:]))

    def scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.prefers:
            return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return -functional.cross_entropy(logits, labels, reduction="none")

    def loss(self, scores: Tensor) -> Tensor:
        if self.prefers:
            return -functional.logsigmoid(0.1 * (scores[0].mean() - scores[1].mean()))
        return -scores.mean()


class ChunkedLoss(AsWritten):
    """Checkpointed blocks, and the head and the loss a chunk of rows at a time."""

    def __init__(self, plain: AsWritten, tiles_mlp: bool = False) -> None:
        super().__init__(copy.deepcopy(plain.net), plain.prefers, plain.chunk)
        for layer in self.net.model.layers:
            if tiles_mlp:
                layer.mlp.forward = partial(self._in_chunks, layer.mlp.forward)
            layer.forward = partial(_rerun, layer.forward)

    def _in_chunks(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        chunks = x.flatten(0, 1).split(self.chunk)
        return torch.cat([_rerun(forward, each) for each in chunks]).view_as(x)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.net.model(tokens, use_cache=False).last_hidden_state
        return self.of_rows(hidden[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), len(tokens))

    def of_rows(self, hidden: Tensor, labels: Tensor, texts: int) -> Tensor:
        def of_chunk(rows: Tensor, labels: Tensor) -> Tensor:
            return self.scores(self.net.lm_head(rows), labels)

        chunks = zip(hidden.split(self.chunk), labels.split(self.chunk), strict=True)
        return self.loss(torch.cat([_rerun(of_chunk, *each) for each in chunks]).view(texts, -1))


class LinearCrossEntropy(ChunkedLoss):
    """Checkpointed blocks, and torch's own chunked head, which newer releases have."""

    is_available = hasattr(functional, "linear_cross_entropy")

    def of_rows(self, hidden: Tensor, labels: Tensor, texts: int) -> Tensor:
        modules: Any = functional, nn
        options = modules[1].LinearCrossEntropyOptions(batch_chunk_size=self.chunk)
        head = partial(modules[0].linear_cross_entropy, hidden, self.net.lm_head.weight, labels)
        if not self.prefers:
            return head(options=options)
        return self.loss(-head(reduction="none", options=options).view(texts, -1))


def build(job: str, size: Size, device: str) -> tuple[AsWritten, tuple[Tensor]]:
    """Seeds torch, so that two builds are alike."""
    import transformers

    depth, width, tokens, chunk = _DIMENSIONS[size]
    heads = max(width // 64, 2)
    options: dict[str, Any] = {
        "num_hidden_layers": depth, "hidden_size": width, "intermediate_size": width * 7 // 2,
        "head_dim": width // heads, "num_attention_heads": heads, "num_key_value_heads": heads // 2,
        "vocab_size": 64 * width, "max_position_embeddings": tokens,
    }  # fmt: skip
    torch.manual_seed(0)
    net: Any
    if job == "llama":
        net, shape = transformers.LlamaForCausalLM(transformers.LlamaConfig(**options)), (1, tokens)
    elif job == "qwen_with_lora":
        import peft

        config = transformers.Qwen3Config(**options, tie_word_embeddings=True)
        adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        net = peft.inject_adapter_in_model(adapters, transformers.Qwen3ForCausalLM(config))
        shape = 2, tokens // 2 - 49  # so that the last chunk is short
    else:
        mistral = transformers.MistralConfig(**options, sliding_window=None)
        net, shape = transformers.MistralForCausalLM(mistral), (2, tokens // 2)
    module = AsWritten(net, job == "preference_pair", chunk).to(device).train()
    return module, (torch.randint(64 * width, shape).to(device),)
