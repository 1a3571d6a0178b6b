"""The seven benchmark models, with random weights. Each module returns its scalar loss.

They come in three sizes: "suite" takes seconds a step on two CPU cores, "tiny" is so small that
dispatch is all there is, and "gpu" makes a step of several GiB.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

Size = Literal["suite", "tiny", "gpu"]
SIZES: tuple[Size, ...] = ("suite", "tiny", "gpu")
NAMES = ("resnet50", "densenet121", "mobilenet_v2", "unet", "vit", "gpt2", "llama")

_IMAGE_CLASSES = 100
_PIXEL_CLASSES = 4


class Workload(NamedTuple):
    """`blocks` names the classes that a user would wrap in `torch.utils.checkpoint`."""

    module: nn.Module
    inputs: tuple[Tensor, ...]
    blocks: tuple[str, ...]


class _Dimensions(NamedTuple):
    """`extent` is an image's side, or a number of tokens."""

    batch: int
    extent: int
    depth: int = 0
    width: int = 0
    heads: int = 0
    vocabulary: int = 0


_CONVOLUTIONAL = _Dimensions(8, 224), _Dimensions(2, 32), _Dimensions(64, 224)
_LANGUAGE = (
    _Dimensions(8, 256, depth=12, width=256, heads=4, vocabulary=2048),
    _Dimensions(2, 8, depth=12, width=16, heads=2, vocabulary=32),
    _Dimensions(8, 1024, depth=12, width=768, heads=12, vocabulary=8192),
)
_DIMENSIONS = {  # in the order of SIZES
    "resnet50": _CONVOLUTIONAL,
    "densenet121": _CONVOLUTIONAL,
    "mobilenet_v2": _CONVOLUTIONAL,
    "unet": (
        _Dimensions(4, 256, depth=5, width=16),
        _Dimensions(2, 16, depth=5, width=2),
        _Dimensions(8, 512, depth=5, width=32),
    ),
    "vit": (
        _Dimensions(16, 224, depth=12, width=256, heads=4),
        _Dimensions(2, 32, depth=12, width=16, heads=2),
        _Dimensions(64, 224, depth=12, width=768, heads=12),
    ),
    "gpt2": _LANGUAGE,
    "llama": _LANGUAGE,
}


class CrossEntropy(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.net(images), labels)


class NextToken(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, labels=tokens, use_cache=False).loss


class ConvPair(nn.Sequential):
    def __init__(self, before: int, after: int) -> None:
        def unit(channels: int) -> tuple[nn.Module, ...]:
            convolution = nn.Conv2d(channels, after, kernel_size=3, padding=1, bias=False)
            return convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)

        super().__init__(*unit(before), *unit(after))


class UNet(nn.Module):
    """Ronneberger et al. 2015, with padding and batch normalization."""

    def __init__(self, levels: int, width: int) -> None:
        super().__init__()
        steps = list(pairwise(width << level for level in range(levels)))
        self.stem = ConvPair(3, width)
        self.encoder = nn.ModuleList(ConvPair(fine, coarse) for fine, coarse in steps)
        self.upsample = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, kernel_size=2, stride=2) for fine, coarse in steps
        )
        self.decoder = nn.ModuleList(ConvPair(coarse, fine) for fine, coarse in steps)
        self.head = nn.Conv2d(width, _PIXEL_CLASSES, kernel_size=1)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.stem(images)]
        for stage in self.encoder:
            maps.append(stage(functional.max_pool2d(maps[-1], 2)))
        x = maps.pop()
        while maps:
            level = len(maps) - 1
            x = self.decoder[level](torch.cat((maps.pop(), self.upsample[level](x)), 1))
        return self.head(x)


def _torchvision(name: str, _: _Dimensions) -> nn.Module:
    from torchvision import models

    return CrossEntropy(models.get_model(name, num_classes=_IMAGE_CLASSES))


def _vit(size: _Dimensions) -> nn.Module:
    from torchvision import models

    net = models.VisionTransformer(
        image_size=size.extent,
        patch_size=16,
        num_layers=size.depth,
        num_heads=size.heads,
        hidden_dim=size.width,
        mlp_dim=4 * size.width,
        num_classes=_IMAGE_CLASSES,
    )
    net.heads.head.reset_parameters()  # it starts at zero, and so would every other gradient
    return CrossEntropy(net)


def _gpt2(size: _Dimensions) -> nn.Module:
    import transformers

    config = transformers.GPT2Config(
        vocab_size=size.vocabulary,
        n_embd=size.width,
        n_layer=size.depth,
        n_head=size.heads,
        bos_token_id=0,
        eos_token_id=0,
    )
    return NextToken(transformers.GPT2LMHeadModel(config))


def _llama(size: _Dimensions) -> nn.Module:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.width * 11 // 4,
        num_hidden_layers=size.depth,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 2,
    )
    return NextToken(transformers.LlamaForCausalLM(config))


_BUILDERS: dict[str, tuple[Callable[[_Dimensions], nn.Module], str]] = {
    "resnet50": (partial(_torchvision, "resnet50"), "Bottleneck"),
    "densenet121": (partial(_torchvision, "densenet121"), "_DenseLayer"),
    "mobilenet_v2": (partial(_torchvision, "mobilenet_v2"), "InvertedResidual"),
    "unet": (lambda size: CrossEntropy(UNet(size.depth, size.width)), "ConvPair"),
    "vit": (_vit, "EncoderBlock"),
    "gpt2": (_gpt2, "GPT2Block"),
    "llama": (_llama, "LlamaDecoderLayer"),
}


def build(
    name: str,
    size: Size = "suite",
    device: str | torch.device = "cpu",
    batch: int | None = None,
    depth: int | None = None,
) -> Workload:
    """Seeds torch, so that two builds are alike. `depth` sets a transformer's number of layers."""
    dimensions = _dimensions(name, size)
    make, block = _BUILDERS[name]
    torch.manual_seed(0)
    module = make(dimensions._replace(depth=depth or dimensions.depth))
    return Workload(module.to(device).train(), inputs(name, size, device, batch), (block,))


def inputs(
    name: str, size: Size = "suite", device: str | torch.device = "cpu", batch: int | None = None
) -> tuple[Tensor, ...]:
    """The arguments of one step. They leave the global random state alone."""
    dimensions = _dimensions(name, size)
    batch, extent = batch or dimensions.batch, dimensions.extent
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randint, generator=generator)
    if dimensions.vocabulary:
        return (draw(dimensions.vocabulary, (batch, extent)).to(device),)
    images = torch.randn(batch, 3, extent, extent, generator=generator)
    if name == "unet":
        labels = draw(_PIXEL_CLASSES, (batch, extent, extent))
    else:
        labels = draw(_IMAGE_CLASSES, (batch,))
    return images.to(device), labels.to(device)


def _dimensions(name: str, size: Size) -> _Dimensions:
    if name not in NAMES:
        raise ValueError(f"unknown model {name!r}: choose one of {', '.join(NAMES)}")
    if size not in SIZES:
        raise ValueError(f"unknown size {size!r}: choose one of {', '.join(SIZES)}")
    return _DIMENSIONS[name][SIZES.index(size)]


def with_block_checkpoints(workload: Workload, **options: Any) -> Workload:
    """A copy whose blocks run under `torch.utils.checkpoint`, which is given `options`."""
    module = copy.deepcopy(workload.module)
    for block in module.modules():
        if type(block).__name__ in workload.blocks:
            block.forward = partial(_checkpointed, block.forward, options)
    return workload._replace(module=module)


def _checkpointed(forward: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    # DenseNet goes on appending to the list that it hands to a layer.
    args = tuple(list(each) if isinstance(each, list) else each for each in args)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)
