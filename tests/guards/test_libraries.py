"""What the libraries' own code reads is guarded, as the user's is."""

import contextlib
import contextvars
import copy
import functools
import gc
import logging
import os
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize

from checkmate_py import UnsupportedError
from checkmate_py.runtime.planned import runner_of
from tests.guards.test_audit import accepts, captured
from tests.support import (
    Function,
    assert_like_eager,
    mlp,
    rows,
    solve,
    solve_auto,
    train_step,
    within,
)

pytestmark = pytest.mark.usefixtures("brief_annealing")
like_eager = functools.partial(assert_like_eager, budget="1GiB", tolerance=0, mode="auto")


def before_under_and_after(change, step=train_step):
    def use(module, *args):
        before = step(module, *args)
        with change():
            under = step(module, *args)
        assert not torch.equal(before, under)
        return before, under, step(module, *args)

    return use


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.drop = mlp(2), nn.LayerNorm(32), nn.Dropout(0.0)

    def forward(self, x):
        hidden = self.drop(self.norm(self.body(x))).sigmoid()
        return F.softmin(hidden, dim=1) + torch.distributions.Normal(hidden, 2.0, False).entropy()


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


TORCH_CHANGES = {
    "a function": lambda: mock.patch.object(F, "gelu", doubled(F.gelu)),
    "a function by another": lambda: mock.patch.object(F, "linear", doubled(F.linear)),
    "a function's callee": lambda: mock.patch.object(
        torch, "layer_norm", doubled(torch.layer_norm)
    ),
    "a computed name": lambda: mock.patch.object(torch._VF, "dropout", doubled(torch.dropout)),
    "a module's alias": lambda: mock.patch.object(
        nn.modules.activation, "F", types.SimpleNamespace(gelu=doubled(F.gelu))
    ),
    "a method": lambda: mock.patch.object(nn.Linear, "forward", doubled(nn.Linear.forward)),
    "a new special method": lambda: mock.patch.object(
        nn.GELU, "__call__", doubled(nn.GELU.forward)
    ),
    "a special method": lambda: mock.patch.object(
        nn.Sequential, "__iter__", lambda self: reversed(self._modules.values())
    ),
    "a tensor's method": lambda: mock.patch.object(
        torch.Tensor, "sigmoid", lambda self: self.tanh()
    ),
    "a tensor's operator": lambda: mock.patch.object(torch.Tensor, "__neg__", lambda self: self),
    "an object's method": lambda: mock.patch.object(
        torch.distributions.Normal, "entropy", lambda self: self.loc
    ),
    "a function's code": lambda: swapped(
        nn.Dropout.forward, "__code__", (lambda self, input: input * 2).__code__
    ),
}


@contextlib.contextmanager
def swapped(holder, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(holder, name, value)
        yield


@pytest.mark.slow_but_first
@pytest.mark.parametrize("mode", ["auto", "graph"])
@pytest.mark.parametrize("change", TORCH_CHANGES)
def test_a_change_to_torch_is_honoured(change, mode):
    like_eager(Mixed(), (rows(8),), before_under_and_after(TORCH_CHANGES[change]), mode=mode)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, vocab_size=32, initializer_range=0.5, use_cache=False, **sizes
    )
    torch.manual_seed(0)
    return Function(
        lambda net, x: net(input_ids=x, labels=x).loss, transformers.LlamaForCausalLM(config)
    )


@pytest.mark.slow
def test_each_change_to_transformers_misses_the_guard():
    module, x = llama(), torch.arange(16).view(2, 8)
    from transformers import AttentionInterface, masking_utils, modeling_utils
    from transformers.loss import loss_utils
    from transformers.models.llama import modeling_llama

    made, other = captured(module, x), doubled(abs)
    attention = modeling_utils.ALL_ATTENTION_FUNCTIONS
    changes = [
        mock.patch.object(modeling_llama, "apply_rotary_pos_emb", other),
        mock.patch.object(modeling_llama, "rotate_half", other),
        mock.patch.object(modeling_llama.LlamaRMSNorm, "forward", other),
        mock.patch.object(modeling_llama.LlamaMLP, "forward", other),
        mock.patch.object(loss_utils, "fixed_cross_entropy", other),
        mock.patch.object(F, "cross_entropy", other),
        mock.patch.object(F, "scaled_dot_product_attention", other),
        mock.patch.dict(attention._local_mapping, sdpa=other),
        mock.patch.dict(AttentionInterface._global_mapping, sdpa=other),
        mock.patch.dict(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, sdpa=other),
        mock.patch.dict(loss_utils.LOSS_MAPPING, ForCausalLM=other),
    ]
    assert made.finding is None
    for index, change in enumerate(changes):
        with change:
            assert not accepts(made, x), index
        assert accepts(made, x), index


@pytest.mark.slow
def test_ordinary_use_of_the_libraries_is_no_change():
    module, x = llama(), torch.arange(16).view(2, 8)
    import transformers

    made = captured(module, x)
    train_step(module, x)
    copy.deepcopy(module)
    module.parts[0].generate(x, max_new_tokens=2)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=32)
    transformers.GPT2LMHeadModel(config)(x)
    transformers.logging.get_logger("transformers.modeling_utils").warning_once("once")
    logging.getLogger("transformers.unheard_of")
    with torch.profiler.profile():
        assert accepts(made, x)


def test_our_own_patches_are_no_change():
    def forward(body, x):
        return F.cross_entropy(
            torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False), x.data
        )

    module, x = Function(forward, mlp(1)), rows(8, requires_grad=True)
    outside = captured(module, x)
    with ThreadPoolExecutor(1) as other, contextlib.ExitStack() as stack:
        limit = within("1GiB")
        other.submit(limit.__enter__).result()
        stack.callback(lambda: other.submit(limit.__exit__, None, None, None).result())
        inside = captured(module, x)
        assert accepts(outside, x) and accepts(inside, x)
    assert accepts(outside, x) and accepts(inside, x)


def test_a_backward_that_is_awaited_is_no_change():
    module = Function(lambda body, x: body(x.data) if x.dim() else x.numpy(), mlp())
    planned, x = solve_auto(module, "60%"), rows()
    first = planned(x)
    made = captured(module, x)
    (first + planned(x)).sum().backward()
    del first
    assert accepts(made, x) and len(runner_of(planned).graphs._entries) == 1


def test_a_class_wide_setting_is_guarded():
    distribution = torch.distributions.Distribution
    module = Function(lambda body, x: torch.distributions.Normal(body(x), 1.0).rsample(), mlp(1))
    with swapped(distribution, "_validate_args", False):
        made = captured(module)
        assert made.finding is None and accepts(made)
        distribution.set_default_validate_args(True)
        assert not accepts(made)


def test_a_setting_behind_a_function_is_guarded():
    module, x = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), rows(8)[None]
    made = captured(module, x)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert not accepts(made, x)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert accepts(made, x)


LIBRARY = """
import contextvars, os, threading
from torch import nn

TABLE, ORDER, KINDS, SEEN, CALLS = {"gain": 1}, [1], {1}, set(), 0
VARIABLE, LOCAL = contextvars.ContextVar("gain", default=1), threading.local()

def enclosing(gain=1):
    def set_gain(value):
        nonlocal gain
        gain = value
    return (lambda: gain), set_gain

enclosed, set_enclosed = enclosing()

class Layer(nn.Linear):
    def forward(self, x):
        global CALLS
        from torch.nn.functional import softsign
        CALLS += 1
        SEEN.add(x.shape[0])
        gain = TABLE["gain"] * TABLE.get("more", 1) * ORDER[-1] * len(KINDS) * enclosed()
        gain *= VARIABLE.get() * getattr(LOCAL, "gain", 1) * int(os.getenv("LAYER_GAIN", "1"))
        return softsign(super().forward(x)) * gain
"""


def library(source, name="torchvision.models.example"):
    module = types.ModuleType(name)
    exec(compile(source, "/elsewhere/site-packages/example.py", "exec"), vars(module))
    return module


STATE_CHANGES = {
    "an entry": lambda lib, patch: lib.TABLE.update(gain=2),
    "a new entry": lambda lib, patch: lib.TABLE.update(more=2),
    "a list": lambda lib, patch: lib.ORDER.append(2),
    "a set": lambda lib, patch: lib.KINDS.add(2),
    "a closure": lambda lib, patch: lib.set_enclosed(2),
    "a context variable": lambda lib, patch: lib.VARIABLE.set(2),
    "a thread's variable": lambda lib, patch: setattr(lib.LOCAL, "gain", 2),
    "the environment": lambda lib, patch: patch.setitem(os.environ, "LAYER_GAIN", "2"),
    "an import in forward": lambda lib, patch: patch.setattr(F, "softsign", torch.tanh),
}


@pytest.mark.parametrize("change", STATE_CHANGES)
def test_a_librarys_state_is_guarded_but_not_its_notes(change, monkeypatch):
    lib = library(LIBRARY)
    made = captured(module := lib.Layer(32, 32))
    module(rows(4))
    lib.TABLE = dict(lib.TABLE)
    assert made.finding is None and accepts(made)
    STATE_CHANGES[change](lib, monkeypatch)
    assert not accepts(made)


def recurrent(cell, x):
    for _ in range(3):
        x = cell(x).tanh()
    return x


def normalized(forward=recurrent):
    return Function(forward, parametrizations.spectral_norm(nn.Linear(32, 32)))


@pytest.mark.parametrize("mode", ["auto", "graph"])
@pytest.mark.parametrize("order", ["CPC", "PCP"])
def test_steps_with_and_without_cached_parametrizations(order, mode):
    def use(module, x):
        for each in order:
            with parametrize.cached() if each == "C" else contextlib.nullcontext():
                yield train_step(module, x)
                assert {type(weight) for weight in parametrize._cache.values()} <= {torch.Tensor}

    like_eager(normalized(), (rows(8),), lambda *args: list(use(*args)), mode=mode)


@pytest.mark.parametrize("is_read_first", [False, True])
def test_two_forwards_share_a_cached_parametrization(is_read_first):
    def use(module, x):
        for _ in range(2):
            with parametrize.cached():
                penalty = module.parts[0].weight.sum() if is_read_first else 0
                (module(x).sum() + module(-x).square().sum() + penalty).backward()

    like_eager(normalized(lambda cell, x: cell(x).tanh()), (rows(8),), use)


def test_an_example_leaves_no_cached_parametrization():
    with parametrize.cached():
        solve_auto(normalized(lambda cell, x: cell(x) * cell(x).sum().item()), "1GiB", rows(8))
        assert not parametrize._cache


def test_a_cache_that_lasts_for_one_forward_is_no_finding():
    def forward(cell, x):
        with parametrize.cached():
            return recurrent(cell, x)

    made = captured(module := normalized(forward))
    module(rows(8))
    assert made.finding is None and accepts(made)


CACHES = """
import functools, threading, torch
from torch import nn

TABLE, NESTED, LAST, STACK, LOCAL = {}, {"cpu": {}}, None, [], threading.local()

def memoized(function):
    known = {}
    def wrapper(key):
        if key not in known:
            known[key] = function(key)
        return known[key]
    return wrapper

by_closure = memoized(lambda count: torch.ones(count))
by_lru = functools.lru_cache(lambda count: {"mask": (torch.ones(count),)})

class Layer(nn.Linear):
    shared = None

    @staticmethod
    @functools.cache
    def by_method(count):
        return torch.ones(count)

    def forward(self, x):
        global LAST
        ones = torch.ones(32)
        if LAST is None:
            LAST = Layer.shared = TABLE[32] = NESTED["cpu"][32] = LOCAL.ones = ones
            STACK.append(ones)
        x = x * by_closure(32) * by_lru(32)["mask"][0] * self.by_method(32)
        return super().forward(x) * (x.sum().item() if self.fails else 1)

def cached():
    held = LAST, Layer.shared, getattr(LOCAL, "ones", None), *TABLE.values(), *STACK
    made = by_closure(32), by_lru(32)["mask"][0], Layer.by_method(32)
    return *held, *made, *NESTED["cpu"].values()
"""


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("name", ["torchvision.models.example", "unknown_package"])
def test_no_fake_stays_in_a_frozen_cache(name, fails):
    lib = library(CACHES, name)
    lib.Layer.fails = fails
    gc.freeze()
    with pytest.raises(UnsupportedError) if fails else contextlib.nullcontext():
        assert captured(lib.Layer(32, 32)).finding
    assert {type(each) for each in lib.cached()} == {torch.Tensor, type(None)}


@pytest.mark.parametrize("mode", ["auto", "graph"])
def test_no_fake_stays_in_the_users_frozen_lru_cache(mode):
    @functools.lru_cache
    def positions(count):
        return torch.arange(count).float().sin()

    module = Function(lambda body, x: body(x + positions(x.shape[1])), mlp(1))
    gc.freeze()
    train_step(solve(module, "1GiB", rows(8), mode=mode), rows(8))
    assert type(positions(32)) is torch.Tensor


def test_capture_keeps_no_global_that_forward_does_not_name():
    lib = library(LIBRARY)
    lib.batch = rows(8)
    batch = weakref.ref(lib.batch)
    made = captured(lib.Layer(32, 32))
    del lib.batch
    assert batch() is None and accepts(made)


TEMPERATURE = contextvars.ContextVar("temperature", default=1.0)


def tempered(x):
    return x / TEMPERATURE.get()


def shifted(x):
    return x + SHIFT


SHIFT = 1.0
torch.fx.wrap("tempered")
torch.fx.wrap("shifted")


class Tempered(nn.Module):
    def forward(self, x):
        return x / TEMPERATURE.get()


class KeepsLeaves(torch.fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, Tempered) or super().is_leaf_module(module, name)


class Calls(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.body, self.leaf, self.how = mlp(2), Tempered(), how

    def forward(self, x):
        hidden = self.body(x)
        if self.how == "leaf":
            return self.leaf(hidden)
        return tempered(hidden) if self.how == "wrapped" else F.gelu(shifted(hidden))


def traced(how):
    return torch.fx.GraphModule(module := Calls(how), KeepsLeaves().trace(module))


@pytest.mark.parametrize("how", ["wrapped", "leaf"])
def test_what_a_graph_module_calls_is_audited(how):
    @contextlib.contextmanager
    def cooler():
        token = TEMPERATURE.set(0.25)
        yield
        TEMPERATURE.reset(token)

    assert "ContextVar" in captured(traced(how)).finding
    like_eager(traced(how), (rows(8),), before_under_and_after(cooler))


def test_a_wrapped_function_that_can_be_watched_stays_in_the_graph():
    use = before_under_and_after(lambda: mock.patch.dict(globals(), SHIFT=2.0))
    assert like_eager(traced("plain"), (rows(8),), use).plan.mode == "graph"


def convolutional():
    layers = (
        nn.Conv1d(8, 8, 3),
        nn.BatchNorm1d(8),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Flatten(),
    )
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, x: torch.fx.symbolic_trace(module),
        lambda module, x: make_fx(module)(x),
        lambda module, x: torch.export.export(module, (x,)).module(),
        lambda module, x: torch.export.export(
            module, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        ).module(),
    ],
)
def test_an_ordinary_graph_module_is_captured_once(trace):
    x = torch.randn(4, 8, 8)
    planned = solve(trace(convolutional(), x), "1GiB", mode="auto")
    for _ in range(3):
        train_step(planned, x)
    assert planned.plan.mode == "graph" and len(runner_of(planned).graphs._entries) == 1


def test_a_class_is_still_guarded_after_its_table_has_passed():
    made = captured(mlp(1))
    for _ in range(2):
        with swapped(nn.Linear, "forward", nn.Linear.forward):
            assert accepts(made)
        with swapped(nn.Linear, "forward", doubled(nn.Linear.forward)):
            assert not accepts(made) and not accepts(made)
        assert accepts(made)
