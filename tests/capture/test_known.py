"""Transformers looks at a mask to choose its kernels, and a graph asks the same at each call."""

import copy

import pytest
import torch
from torch import nn

from checkmate_py import InputError
from checkmate_py.runtime.planned import runner_of
from tests.cuda_stub import counters
from tests.support import Function, assert_like_eager, peak_bytes, solve, solve_auto

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("brief_annealing")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "use_cache": False}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER | {"initializer_range": 0.2}),
    "gpt2": ("GPT2LMHeadModel", SIZES | {"use_cache": False}),
    "window": ("MistralForCausalLM", DECODER | {"sliding_window": 20}),
    "bert": ("BertForMaskedLM", SIZES | {"intermediate_size": 64}),
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0, "use_cache": False}),
}


def model(name="llama", **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(**MODELS[name][1] | changes)).train()


def batch(length=16, padding=0, **more):
    tokens = torch.arange(2 * length).view(2, length) * 7 % 61 + 1
    mask = torch.ones_like(tokens)
    mask[0, length - padding :] = 0
    return {"input_ids": tokens, "labels": tokens.clone(), "attention_mask": mask} | more


def train(batches):
    def use(module):
        losses = []
        for each in batches:
            losses.append(module(**each).loss)
            losses[-1].backward()
        return losses

    return use


def like_eager(module, batches, budget="1GiB", **options):
    return assert_like_eager(module, (), train(batches), budget, 0, mode="auto", **options)


def answers(planned):
    return sorted(entry.capture.answers for entry in runner_of(planned).graphs._entries)


def has_dense_mask(plan):
    calls = (node for node in plan.graph_module.graph.nodes if "attention" in node.name)
    return any(node.kwargs.get("attn_mask") is not None for node in calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_padded_and_full_batches_of_any_length_give_eagers_bits(name):
    batches = [batch(16), batch(16, 3), batch(12), batch(14, 5), batch(18), batch(16, 1)]
    planned = like_eager(model(name), [*batches, batch(24)])
    assert planned.plan.mode == "graph" and len(set(answers(planned))) > 1
    assert len(answers(planned)) == 4 + (name == "window")


def test_each_call_gets_eagers_kernel_even_from_a_refilled_mask():
    planned, given = solve_auto(model(), "1GiB", example_kwargs=batch()), batch()
    assert not has_dense_mask(planned.plan)
    for last in 1, 0, 1, 0:
        given["attention_mask"].numpy()[0, -1] = last
        planned(**given).loss.backward()
        assert has_dense_mask(planned.plan) == (not last)
    assert len(answers(planned)) == 2


def test_a_long_full_batch_gives_eagers_bits_with_reruns():
    like_eager(model(num_hidden_layers=2), [batch(600)], "80%", exact=True)


def test_packed_and_plain_positions_give_eagers_bits():
    rows = torch.arange(600), torch.arange(600) % 200, torch.arange(600) % 300
    batches = [batch(600, attention_mask=None, position_ids=row.repeat(2, 1)) for row in rows]
    assert answers(like_eager(model(), batches)) == [(False,), (True,)]


def test_a_mask_that_forward_builds_from_inputs_buffers_and_constants_is_asked_too():
    class Prefixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model()
            self.register_buffer("prefix", torch.ones(2, 1))

        def forward(self, input_ids, labels, attention_mask):
            mask = attention_mask[:, 1:] * torch.tensor(1)
            mask[:, 0] = 1
            return self.model(input_ids, torch.cat([self.prefix, mask], 1), labels=labels)

    planned = like_eager(Prefixed(), [batch(), batch(16, 2), batch()])
    assert planned.plan.mode == "graph" and len(answers(planned)) == 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, ids, mask: net(ids, mask, labels=ids).loss * (2 if mask.all() else 3),
        lambda net, ids, mask: net(ids, torch.rand(ids.shape) < 2, labels=ids).loss,
    ],
    ids=["the user's own branch", "a random mask"],
)
def test_any_other_look_at_data_runs_live(forward):
    inputs = batch()["input_ids"], batch()["attention_mask"]
    module = Function(forward, model())
    planned = assert_like_eager(module, inputs, budget="1GiB", tolerance=0, mode="auto")
    assert planned.plan.mode == "live"


def test_tiles_serve_both_kinds_of_batch():
    module = model(vocab_size=4096)
    planned = solve_auto(copy.deepcopy(module), "3MiB", outputs=["loss"])
    for each in batch(256), batch(256, 9):
        loss = planned(**each).loss
        assert torch.allclose(loss, module(**each).loss) and planned.plan.solution.prepared.tiling
        loss.backward()
    assert len(answers(planned)) == 2


def test_a_plan_for_the_other_kind_of_batch_is_made_again(tmp_path):
    """Earlier releases gave every batch the plan of a padded one."""
    solve_auto(model(), "1GiB", example_kwargs=batch(16, 3)).plan.save(path := tmp_path / "p.json")
    assert (
        runner_of(like_eager(model(), [batch(16, 5)], plan=path)).planner.request.known.searches
        == 0
    )
    with pytest.warns(UserWarning, match="replaces the plan file"):
        assert like_eager(model(), [batch()], plan=path).plan.mode == "graph"
    with pytest.raises(InputError, match="another graph"):
        solve_auto(model(), "1GiB", plan=path, example_kwargs=batch(attention_mask=None))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_meta_model_asks_a_real_mask_and_takes_a_meta_one_for_padded(device):
    given = {name: each.to(device) for name, each in batch().items()}
    plan = solve_auto(model().to("meta"), "1GiB", example_kwargs=given).plan
    assert has_dense_mask(plan) == (device == "meta")


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.skipif(not counters.LOADED, reason="only the stub counts waits")
def test_on_a_card_the_guards_wait_no_more_than_eager(stub_settings):
    def cost(module, length, is_full):
        stub_settings.booleans_read_true = is_full
        given = {name: each.cuda() for name, each in batch(length).items()}
        before = counters.read()
        peak = peak_bytes(lambda: module(**given).loss.backward(), "cuda")
        return (counters.read() - before).synchronizations, peak

    module = model().to("cuda", torch.bfloat16)
    planned = solve(module, "1GiB", mode="auto")
    calls = [(1024, 1), (1024, 0), (1000, 1), (1000, 0)]
    for call in calls:
        cost(planned, *call), cost(module, *call)
    for call in calls:
        (waits, peak), (eagers_waits, eagers_peak) = cost(planned, *call), cost(module, *call)
        assert waits <= eagers_waits and peak <= 1.05 * eagers_peak
    assert planned.plan.mode == "graph" and len(answers(planned)) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("error:checkmate_py")
def test_ordinary_training_stays_a_graph():
    def first(count, given):
        return {name: each.repeat(2, 1)[:count] for name, each in given.items()}

    shapes = (4, 16), (4, 12), (3, 14), (1, 14)
    batches = [first(count, batch(length, pad)) for count, length in shapes for pad in (0, 2)]
    planned = like_eager(model(), batches)
    assert planned.plan.mode == "graph" and len(answers(planned)) == 8
