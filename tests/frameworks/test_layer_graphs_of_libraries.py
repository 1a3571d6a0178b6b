"""The layers of other libraries run as graphs inside their models' own forwards."""

from functools import partial

import bitsandbytes
import peft
import pytest
import torch
import transformers
from torch import nn

from checkmate_py.layers.graphs import LayerGraphs
from tests.layers.test_layer_graphs import assert_like_eager, captures, no_replay  # noqa: F401
from tests.support import rows, same_bits

pytestmark = pytest.mark.usefixtures("no_replay")


def route(run, layers):
    for layer in layers:
        layer._compiled_call_impl = partial(run, layer)


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def with_adapters(net):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    net = peft.inject_adapter_in_model(config, net)
    net.enable_input_require_grads()
    for weight in (each for each in net.parameters() if each.requires_grad):
        weight.data = weight.data.float()
    return net


def language_steps(run, net, lengths=(8,), autocast=False):
    route(run, net.model.layers)
    for length in lengths:
        tokens = torch.randint(64, (2, length))
        with torch.autocast("cpu", enabled=autocast):
            loss = net(tokens, labels=tokens).loss
        loss.backward()
    return loss


def test_llama_with_adapters_under_autocast(captures):  # noqa: F811
    steps = partial(language_steps, lengths=(8, 11, 6), autocast=True)
    assert_like_eager(with_adapters(llama().bfloat16()), steps)
    assert len(captures) == 2


def test_llama_is_a_graph_only_while_nobody_collects_its_outputs():
    net, graphs, found = llama(), LayerGraphs(), []
    tokens = torch.zeros(1, 8, dtype=torch.long)
    expected = net(tokens, output_hidden_states=True).hidden_states

    def look(layer, args, kwargs):
        found.append(graphs.find(layer, args, kwargs))

    net.model.layers[1].register_forward_pre_hook(look, with_kwargs=True)
    net(tokens)
    assert all(map(same_bits, expected, net(tokens, output_hidden_states=True).hidden_states))
    net(tokens)
    assert [isinstance(each, str) for each in found] == [False, True, False]
    assert "enclosing model" in found[1]


def packed(layer, compresses=False):
    sizes = layer.in_features, layer.out_features
    new = bitsandbytes.nn.LinearNF4(*sizes, False, torch.float32, compresses)
    new.load_state_dict(layer.state_dict())
    return new.to("cpu")


@pytest.mark.parametrize("compresses", [False, True])
def test_llama_with_four_bit_weights(compresses, captures):  # noqa: F811
    net = llama()
    for owner in list(net.model.layers.modules()):
        for name, layer in owner.named_children():
            if isinstance(layer, nn.Linear):
                setattr(owner, name, packed(layer, compresses))
    net.is_loaded_in_4bit = True
    assert_like_eager(with_adapters(net), language_steps)
    assert len(captures) == 1


def test_a_new_four_bit_weight_brings_its_own_scales():
    def step(run, layer):
        first = run(layer, rows(4, 64, requires_grad=True))
        layer.weight = packed(nn.Linear(64, 64, False)).weight
        return first, run(layer, rows(4, 64, requires_grad=True))

    assert_like_eager(packed(nn.Linear(64, 64, False)), step)


def test_eight_bit_weights_are_refused_before_their_layer_runs():
    layer = bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")
    assert "bitsandbytes" in LayerGraphs().find(layer, (rows(4, 64, requires_grad=True),), {})
    assert layer.weight.CB is not None


def test_the_blocks_of_a_diffusion_model_under_autocast():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    net = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        block_out_channels=(32,),
        layers_per_block=1,
        cross_attention_dim=16,
    )

    def step(run, net):
        kinds = diffusers.models.resnet.ResnetBlock2D, diffusers.Transformer2DModel
        route(run, (each for each in net.modules() if isinstance(each, kinds)))
        text = torch.randn(2, 5, 16, requires_grad=True)
        with torch.autocast("cpu"):
            guess = net(torch.randn(2, 4, 8, 8), torch.tensor([3, 7]), text * 2).sample
        guess.float().square().mean().backward()
        return guess, text.grad

    assert_like_eager(net, step)


def test_the_blocks_of_timm():
    models = pytest.importorskip("timm").models
    torch.manual_seed(0)
    blocks = nn.ModuleList(
        [
            models.convnext.ConvNeXtBlock(32),
            models.swin_transformer.SwinTransformerBlock(
                32, (8, 8), 2, window_size=4, shift_size=2
            ),
            models.vision_transformer.Block(32, 2, drop_path=0.2),
        ]
    )

    def step(run, blocks):
        x = run(blocks[0], torch.randn(2, 32, 8, 8)).permute(0, 2, 3, 1)
        run(blocks[2], run(blocks[1], x).flatten(1, 2)).mean(1).square().sum().backward()

    assert_like_eager(blocks, step)
