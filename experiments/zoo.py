"""Plan every classification family of torchvision and several Hugging Face architectures.

Each gets a budget halfway between eager's peak and the lowest one found. Its results and its
measured peak are then held against eager's. A budget close to eager's peak would prove nothing, so
it is at least a tenth below, and the batch grows until that can be met.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import checkmate_py

from . import harness, measuring
from .harness import Log
from .measuring import MIB
from .showing import Row

COLUMNS = (
    "model",
    "kind",
    "batch",
    "eager_peak_bytes",
    "budget_bytes",
    "peak_bytes",
    "difference",
    "overhead",
)
TORCHVISION = (
    "alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet",
    "inception_v3", "maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small",
    "regnet_x_400mf", "regnet_y_400mf", "resnet18", "resnext50_32x4d", "shufflenet_v2_x0_5",
    "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11", "vit_b_32", "wide_resnet50_2",
)  # fmt: skip
_QUICK = ("squeezenet1_1", "bert")
_VOCABULARY, _CLASSES = 512, 10
_GROWTHS = (1, 4, 16)  # of the batch
_HIGHEST_SHARE = 0.9  # of eager's peak, for a budget

Built = tuple[nn.Module, tuple[Tensor, ...]]


class Classifier(nn.Module):
    """The cross-entropy of every head, the auxiliary ones included."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        heads = self.net(images)
        heads = heads if isinstance(heads, tuple) else (heads,)
        return torch.stack([nn.functional.cross_entropy(each, labels) for each in heads]).sum()


class LossOf(nn.Module):
    def __init__(self, net: nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.net, self.keywords = net, keywords

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.net(**dict(zip(self.keywords, inputs, strict=True))).loss


def _torchvision(name: str, growth: int) -> Built:
    from torchvision import models

    options = {"init_weights": True} if name in ("googlenet", "inception_v3") else {}
    net = models.get_model(name, num_classes=_CLASSES, **options)
    if name.startswith("vit"):
        net.heads.head.reset_parameters()  # it starts at zero, and so would every other gradient
    batch, side = 4 * growth, 299 if name == "inception_v3" else 224
    return Classifier(net), (torch.randn(batch, 3, side, side), torch.randint(_CLASSES, (batch,)))


def _text() -> dict[str, Tensor]:
    tokens = torch.randint(3, _VOCABULARY, (8, 128))
    mask = (torch.arange(128) < torch.randint(64, 129, (8, 1))).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)}


def _pixels() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.randint(2, (8,))}


def _spectrograms() -> dict[str, Tensor]:
    labels = torch.randint(3, _VOCABULARY, (2, 32))
    return {"input_features": torch.randn(2, 80, 600), "labels": labels}


def _waves() -> dict[str, Tensor]:
    return {"input_values": torch.randn(4, 16000), "labels": torch.randint(2, (4,))}


_SMALL = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
_ENCODER = _SMALL | {"intermediate_size": 512}
_DECODER = _ENCODER | {"num_key_value_heads": 2}
_SEQ2SEQ = {"d_model": 128, "decoder_start_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 3), ("attention_heads", 4), ("ffn_dim", 512))
}
_T5 = {"d_model": 128, "d_ff": 512, "num_layers": 3, "num_heads": 4, "decoder_start_token_id": 0}
# By name: the kind, the class, the changes to its default configuration, and its inputs.
HUGGING_FACE: dict[str, tuple[str, str, dict[str, Any], Callable[[], dict[str, Tensor]]]] = {
    "bert": ("encoder", "BertForMaskedLM", _ENCODER, _text),
    "modernbert": ("encoder", "ModernBertForMaskedLM", _ENCODER, _text),
    "gpt2": ("decoder", "GPT2LMHeadModel", _SMALL, _text),
    "qwen3": ("decoder", "Qwen3ForCausalLM", _DECODER | {"head_dim": 32}, _text),
    "t5": ("encoder-decoder", "T5ForConditionalGeneration", _T5, _text),
    "bart": ("encoder-decoder", "BartForConditionalGeneration", _SEQ2SEQ, _text),
    "vit": ("vision", "ViTForImageClassification", _ENCODER, _pixels),
    "whisper": (
        "speech", "WhisperForConditionalGeneration", _SEQ2SEQ | {"max_source_positions": 300},
        _spectrograms,
    ),
    "wav2vec2": (
        "speech", "Wav2Vec2ForSequenceClassification",
        _ENCODER | {"layerdrop": 0.0, "apply_spec_augment": False}, _waves,
    ),
    "mixtral": (
        "mixture of experts", "MixtralForCausalLM", _DECODER | {"num_local_experts": 4}, _text,
    ),
}  # fmt: skip


def _hugging_face(name: str, growth: int) -> Built:
    import transformers

    _, class_name, changes, make_inputs = HUGGING_FACE[name]
    kind, inputs = getattr(transformers, class_name), make_inputs()
    tokens = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    net = kind(kind.config_class(**tokens, **changes))
    return LossOf(net, list(inputs)), tuple(torch.cat([each] * growth) for each in inputs.values())


def _run(name: str, device: str, time_limit: float) -> Row:
    build = _hugging_face if name in HUGGING_FACE else _torchvision
    for growth in _GROWTHS:
        torch.manual_seed(0)
        module, inputs = build(name, growth)
        module, inputs = module.to(device).train(), tuple(each.to(device) for each in inputs)
        eager = measuring.step_peak_bytes(module, inputs, warm_up=False)
        solve: Any = partial(
            checkmate_py.solve, example_inputs=inputs, costs="estimate", time_limit=time_limit
        )
        try:
            lowest = solve(module, "min", "anneal", exact=True).plan.peak_bytes
        except checkmate_py.UnsupportedError as error:
            return {"eager_peak_bytes": eager, "status": "refused", "error": str(error)}
        if lowest <= (budget := min((eager + lowest) // 2, int(_HIGHEST_SHARE * eager))):
            break
    else:
        raise AssertionError(f"its lowest peak is {lowest / eager:.0%} of eager's")
    planned = solve(module, budget, "anneal")
    want, got = measuring.results(module, inputs), measuring.results(planned, inputs)
    peak = measuring.step_peak_bytes(planned, inputs, warm_up=False)
    # Atomic additions make two eager runs on a GPU differ, so only the CPU is held to the bit.
    inexact, wrong = measuring.differences(want, got, 0), measuring.differences(want, got)
    faults = (inexact if device == "cpu" else wrong)[:3] + ["over budget"] * (peak > budget)
    return {
        "batch": len(inputs[0]),
        "eager_peak_bytes": eager,
        "budget_bytes": budget,
        "peak_bytes": peak,
        "difference": "above 1e-4" if wrong else "within 1e-4" if inexact else "none",
        "overhead": planned.plan.overhead,
    } | ({"status": "failed", "error": ", ".join(faults)} if faults else {})


def measure(args: argparse.Namespace, log: Log) -> None:
    for name in args.models or (_QUICK if args.quick else (*TORCHVISION, *HUGGING_FACE)):
        kind = f"Hugging Face, {HUGGING_FACE[name][0]}" if name in HUGGING_FACE else "torchvision"
        with log.attempt(model=name, kind=kind):
            log.add(model=name, kind=kind, **_run(name, args.device, 1 if args.quick else 3))


def draw(figure: Figure, rows: list[Row]) -> None:
    planned = [row for row in rows if "peak_bytes" in row]
    figure.set_size_inches(7, 1.5 + len(planned) / 4)
    axes, names = figure.subplots(), [row["model"] for row in planned]
    axes.barh(names, [row["peak_bytes"] / row["eager_peak_bytes"] for row in planned])
    axes.plot([row["budget_bytes"] / row["eager_peak_bytes"] for row in planned], names, "k|")
    axes.set(xlabel="measured peak and budget, as shares of eager's peak")
    axes.invert_yaxis()


def summarize(rows: list[Row]) -> list[Any]:
    def cells(row: Row) -> list[str]:
        if row["status"] == "refused":
            return ["", "", "", "", f"refused: {row['error']}"]
        sizes = (row[key] for key in ("eager_peak_bytes", "budget_bytes", "peak_bytes"))
        return [row["batch"], *(f"{size / MIB:.1f}" for size in sizes), row["difference"]]

    header = "Model", "Kind", "Batch", "Eager (MiB)", "Budget (MiB)", "Peak (MiB)", "Difference"
    return [header, *((row["model"], row["kind"], *cells(row)) for row in rows)]


def main() -> int:
    parser = harness.parser("zoo", __doc__)
    parser.add_argument(
        "--models", nargs="+", choices=(*TORCHVISION, *HUGGING_FACE), metavar="NAME"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
