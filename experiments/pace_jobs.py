"""Training code as people run it, each with its own checkpointing on, and with random weights.

A job imports its libraries when it is built, so that a machine which lacks one can run the others.
"""

import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from . import harness
from .pace_meter import Work

Step = Callable[[int], Work]
"""From a length to a forward with its backward. A loader's batch is made before that work."""
Limit = Callable[[Callable[..., Any]], Callable[..., Any]]
"""A decorator for the function that gives the loss."""

_rerun = partial(checkpoint, use_reentrant=False)


@dataclass(frozen=True)
class Training:
    """One job's model, and its step under any limit. `tokens` is the usual length of a batch."""

    net: nn.Module
    step_under: Callable[[Limit], Step]
    tokens: int

    @contextlib.contextmanager
    def without_checkpoints(self) -> Iterator[None]:
        """Transformers and diffusers both keep the switch on each module that checkpoints."""
        name = "gradient_checkpointing"
        switched = [each for each in self.net.modules() if getattr(each, name, False)]
        if not switched:
            raise ValueError("the job has no checkpointing of its own to compare with")
        with contextlib.ExitStack() as stack:
            for each in switched:
                stack.enter_context(mock.patch.object(each, name, False))
            yield


def _of_loss(net: nn.Module, loss: Callable[[int], Tensor], tokens: int) -> Training:
    def step_under(limit: Limit) -> Step:
        limited = limit(loss)
        return lambda length: lambda: limited(length).backward()

    return Training(net, step_under, tokens)


class _Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    tokens: int
    vocabulary: int = 128256
    heads: int = 32


_LLAMA_1B, _HALF_LLAMA_8B = _Llama(16, 2048, 8192, 4096), _Llama(16, 4096, 14336, 4096)
_QUICK_LLAMA = _Llama(3, 64, 256, 256, vocabulary=512, heads=4)
_CHUNK_ROWS = 1024


def _llama(size: _Llama, device: str) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=size.vocabulary, hidden_size=size.width, intermediate_size=size.inner,
        num_hidden_layers=size.layers, num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 4, max_position_embeddings=2**17, use_cache=False,
    )  # fmt: skip
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def _adapters() -> Any:
    import peft

    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def _with_adapters(net: Any) -> Any:
    import peft

    return peft.inject_adapter_in_model(_adapters(), net)


def _checkpointed(net: Any) -> Any:
    renamed = getattr(net, "activation_checkpointing_enable", None)  # in later releases
    (renamed or net.gradient_checkpointing_enable)({"use_reentrant": False})
    return net


def _chunked_loss(net: Any, length: int) -> Tensor:
    def of_chunk(rows: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(net.lm_head(rows).float(), labels, reduction="sum")

    tokens = torch.randint(net.config.vocab_size, (1, length), device=net.device)
    hidden = net.model(tokens).last_hidden_state[0, :-1]
    chunks = zip(hidden.split(_CHUNK_ROWS), tokens[0, 1:].split(_CHUNK_ROWS), strict=True)
    return torch.stack([_rerun(of_chunk, *each) for each in chunks]).sum() / length


def _sft_trainer(net: Any, folder: str, device: str) -> Any:
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    config = trl.SFTConfig(
        folder, max_steps=1, per_device_train_batch_size=1, max_length=None, report_to=[],
        save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False, use_cpu=device == "cpu",
    )  # fmt: skip
    datasets.disable_progress_bars()
    data = datasets.Dataset.from_dict({"input_ids": [[2] * 64], "labels": [[2] * 64]})
    trainer = trl.SFTTrainer(
        net, config, train_dataset=data, processing_class=tokenizer, peft_config=_adapters()
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@contextlib.contextmanager
def _trl_lora(device: str, is_quick: bool) -> Iterator[Training]:
    """TRL's SFTTrainer with LoRA, on a Llama of 1B."""
    size = _QUICK_LLAMA if is_quick else _LLAMA_1B
    with contextlib.ExitStack() as stack:
        if device == "cuda" and torch.cuda.get_device_name() == harness.STUB:
            # Its Triton path would read from the stub that no row has a label.
            triton = "trl.trainer.utils._use_triton"
            stack.enter_context(mock.patch(triton, lambda _: False, create=True))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        trainer = _sft_trainer(_llama(size, device), folder, device)
        stack.callback(trainer.accelerator.free_memory)
        trainer.train()  # one short step, which has it set up autocast and its checkpoints
        compute_loss = trainer.compute_loss

        def step(limited: Callable[..., Any], length: int) -> Work:
            tokens = torch.randint(2, size.vocabulary, (1, length), device=device)
            batch = {"input_ids": tokens, "labels": tokens, "attention_mask": tokens.clamp(max=1)}
            trainer.compute_loss = limited
            labelled = tokens.new_full((), length - 1)
            return partial(trainer.training_step, trainer.model, batch, labelled)

        yield Training(trainer.model, lambda limit: partial(step, limit(compute_loss)), size.tokens)


def _in_nf4(linear: nn.Linear, device: str) -> nn.Module:
    import bitsandbytes

    options: dict[str, Any] = {"compress_statistics": False, "quant_type": "nf4"}
    layer = bitsandbytes.nn.Linear4bit(
        linear.in_features, linear.out_features, False, torch.bfloat16, device="meta", **options
    )
    weight = bitsandbytes.nn.Params4bit(linear.weight.data, False, module=layer, **options)
    layer.weight = weight.to(device)
    return layer


@contextlib.contextmanager
def _qlora(device: str, is_quick: bool) -> Iterator[Training]:
    """Half of a Llama of 8B in bitsandbytes' NF4, with LoRA."""
    size = _QUICK_LLAMA if is_quick else _HALF_LLAMA_8B._replace(tokens=2048)
    net = _llama(size, device)
    layers = net.model.layers
    for name in [name for name, each in layers.named_modules() if isinstance(each, nn.Linear)]:
        layers.set_submodule(name, _in_nf4(layers.get_submodule(name), device))
    net.is_loaded_in_4bit = True
    net = _checkpointed(_with_adapters(net))
    yield _of_loss(net, partial(_chunked_loss, net), size.tokens)


@contextlib.contextmanager
def _fsdp2(device: str, is_quick: bool) -> Iterator[Training]:
    """One of eight ranks that train all of half of a Llama of 8B. Nothing is sent or received."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    size, ranks = _QUICK_LLAMA if is_quick else _HALF_LLAMA_8B, 8
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        net, mesh = _checkpointed(_llama(size, device)), init_device_mesh(device, (ranks,))
        for unit in *net.model.layers, net:
            fully_shard(unit, mesh=mesh)
        net.forward = partial(_chunked_loss, net)  # the head is gathered only inside the root
        yield _of_loss(net, net.__call__, size.tokens)
    finally:
        torch.distributed.destroy_process_group()


_QUICK_UNET = {
    "block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4,
    "attention_head_dim": 2, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
}  # fmt: skip


@contextlib.contextmanager
def _diffusion(device: str, is_quick: bool) -> Iterator[Training]:
    """Stable Diffusion 1.5's U-Net under autocast. Every batch has the same shape."""
    import diffusers

    batch, side, width = (4, 16, 32) if is_quick else (16, 64, 768)
    options = _QUICK_UNET if is_quick else {}
    with torch.device(device):
        net = diffusers.UNet2DConditionModel(cross_attention_dim=width, **options).train()
    net.enable_gradient_checkpointing()

    def loss(_: int) -> Tensor:
        noise = torch.randn(batch, 4, side, side, device=device)
        text = torch.randn(batch, 77, width, device=device)
        with torch.autocast(device, torch.bfloat16):
            guess = net(noise, torch.randint(1000, (batch,), device=device), text).sample
        return functional.mse_loss(guess.float(), noise)

    yield _of_loss(net, loss, 0)


class _ThroughPointers(torch.autograd.Function):
    """Looks to torch as Liger's SwiGLU does: it takes pointers, and backward returns what it saved.

    It launches nothing, so its values mean nothing.
    """

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        result = torch.empty_like(up)
        for each in gate, up, result:
            each.data_ptr()
        ctx.save_for_backward(gate, up)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        for each in gate, up, gradient:
            each.data_ptr()
        return gate, up


@contextlib.contextmanager
def _pointer_kernels(device: str, is_quick: bool) -> Iterator[Training]:
    """A Llama of 1B with LoRA, and in each MLP a kernel that the dispatcher cannot see."""

    def forward(mlp: Any, x: Tensor) -> Tensor:
        return mlp.down_proj(_ThroughPointers.apply(mlp.gate_proj(x), mlp.up_proj(x)))

    size = _QUICK_LLAMA if is_quick else _LLAMA_1B
    net = _checkpointed(_with_adapters(_llama(size, device)))
    for layer in net.model.layers:
        layer.mlp.forward = partial(forward, layer.mlp)
    yield _of_loss(net, partial(_chunked_loss, net), size.tokens)


class Job(NamedTuple):
    """`build` takes the device, and whether the size is the quick one."""

    build: Callable[[str, bool], contextlib.AbstractContextManager[Training]]
    libraries: tuple[str, ...]

    def missing(self) -> list[str]:
        return [name for name in self.libraries if importlib.util.find_spec(name) is None]


JOBS = {
    "trl_lora": Job(_trl_lora, ("transformers", "peft", "trl", "datasets")),
    "qlora": Job(_qlora, ("transformers", "peft", "bitsandbytes")),
    "fsdp2": Job(_fsdp2, ("transformers",)),
    "diffusion": Job(_diffusion, ("diffusers",)),
    "pointer_kernels": Job(_pointer_kernels, ("transformers", "peft")),
}
