"""Vision-language models, whose logits are far larger than what their own checkpointing keeps."""

import contextlib

import pytest
import torch
import transformers

from tests.support import differences, peak_bytes, snapshot, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

WORDS, IMAGE, START, END = 8192, 5, 6, 7
TEXT = {
    "vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3,
    "num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False,
}  # fmt: skip


def prompt(length, places):
    tokens = torch.randint(8, WORDS, (1, length))
    tokens[0, 3 : 5 + places] = torch.tensor([START, *[IMAGE] * places, END])
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 8, -100)}


def qwen():
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"out_hidden_size": 64, "fullatt_block_indexes": [1]},
        **{"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END},
    )

    def batch(length):
        found = prompt(length, 16)
        kinds = (found["input_ids"] == IMAGE).int()
        image = {"pixel_values": torch.randn(64, 1176), "image_grid_thw": torch.tensor([[1, 8, 8]])}
        return found | image | {"mm_token_type_ids": kinds}

    return transformers.Qwen2_5_VLForConditionalGeneration(config), batch


def gemma():
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 32, "sliding_window": 64},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 56, "patch_size": 7},
        **{"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
        mm_tokens_per_image=16,
    )

    def batch(length):
        found = prompt(length, 16)
        kinds, mask = (found["input_ids"] == IMAGE).long(), torch.ones(1, length, dtype=torch.long)
        image = {"pixel_values": torch.randn(1, 3, 56, 56), "token_type_ids": kinds}
        return found | image | {"attention_mask": mask}

    return transformers.Gemma3ForConditionalGeneration(config), batch


@pytest.mark.parametrize("build", [qwen, gemma])
def test_it_trains_at_half_the_peak_of_its_own_checkpointing(build):
    def train(limit):
        torch.manual_seed(0)
        (net, batch), seen, peaks = build(), {}, []
        net.train().gradient_checkpointing_enable({"use_reentrant": False})

        def step(inputs):
            with limit:
                result = net(**inputs)
            result.loss.backward()
            return result.loss

        for length in 400, 360, 390:
            net.zero_grad()
            inputs, losses = batch(length), []
            peaks.append(peak_bytes(lambda i=inputs, found=losses: found.append(step(i))))
            seen |= {(length, name): each for name, each in snapshot(net, losses).items()}
        return seen, max(peaks)

    want, own_peak = train(contextlib.nullcontext())
    got, peak = train(within(own_peak // 2))
    assert differences(want, got, 1e-4) == [] and peak <= own_peak // 2
