"""A capture has no finding only where its graph and guard can stand in for the Python that ran."""

import argparse
import array
import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import datetime
import enum
import functools
import gc
import io
import itertools
import logging
import math
import operator
import os
import pathlib
import pstats
import queue
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import checkmate_py
from checkmate_py.capture.trace import capture
from checkmate_py.guards.guard import Invocation
from tests.support import Function, mlp, rows


class Scaled(nn.Module):
    """Multiplies by `read(self, hidden, *extra)`."""

    def __init__(self, read, **attributes):
        super().__init__()
        self.layer, self.read = nn.Linear(32, 32), read
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *extra):
        hidden = self.layer(x)
        return hidden * self.read(self, hidden, *extra)


def captured(module, *args, earlier=None):
    return capture(module, Invocation.of(args or (rows(8),), {}), earlier)


def accepts(made, *args):
    return not isinstance(made.guard.sources(Invocation.of(args or (rows(8),), {})), str)


class Box:
    shared = 1

    def __init__(self):
        self.value = 1

    def get(self):
        return self.value


@dataclasses.dataclass(frozen=True)
class Options:
    gain: float = 2.0
    sizes: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


@dataclasses.dataclass
class Stamped:
    when: float = dataclasses.field(default_factory=time.time)


class Clock:
    @property
    def now(self):
        return time.time()

    def __float__(self):
        return time.time()

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return os.getpid()


class Local(threading.local):
    value = 1


class Tagged(dict):
    pass


class Counting(type):
    @property
    def count(cls):
        return time.time()


class Counted(metaclass=Counting):
    pass


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


Pair = collections.namedtuple("Pair", "first second")
TASK = contextvars.ContextVar("task", default=1)
BOX, CLOCK, LOCAL, TAGGED, SLOTTED = Box(), Clock(), Local(), Tagged(), Slotted()
TAGGED.value = 1
HOLDER = Slotted(time)
LINK, PROXY = weakref.ref(BOX), weakref.proxy(BOX)
VIEW, VALUES = types.MappingProxyType({"a": 1}), {"a": 1}.values()
NUMBERS, BYTES, ARRAY = array.array("i", [1]), bytearray(b"a"), np.ones(1)
CYCLE, GENERATOR = itertools.cycle([1, 2]), (each for each in itertools.count())
QUEUE, EVENT, STREAM = queue.SimpleQueue(), threading.Event(), io.StringIO()
LOG, LOOK_UP, DEEP = logging.getLogger(__name__), {"a": 1}.get, [[[[[[[[1]]]]]]]]
TABLE = {"relu": F.relu, "gain": 2.0}
GAIN = 1.0
settings = types.ModuleType("settings")
settings.gain = 1.0
lazy = types.ModuleType("lazy")
lazy.__getattr__ = lambda name: 1 if name == "gain" else getattr(object(), name)


@functools.lru_cache
def remembered():
    return BOX


def sets_a_global(module, hidden):
    global GAIN
    GAIN = GAIN
    return 1


def imports(module, hidden):
    from time import time

    return time()


def catches(module, hidden):
    try:
        return hidden.exp()
    except RuntimeError:
        return 1


def tags_a_class(module, hidden):
    Box.tag = 1
    return 1


def tags_a_function(module, hidden):
    tags_a_function.tag = 1
    return 1


def tags_a_weight(module, hidden):
    module.layer.weight.tag = 1
    return 1


def counts_in_a_default(module, hidden, *, calls=[]):  # noqa: B006
    calls.append(1)
    return len(calls)


def stores_a_closure(module, hidden):
    module.later = lambda: hidden
    return 1


def stores_a_generator(module, hidden):
    module.later = (each for each in [hidden])
    return 1


UNCOVERED = {
    "ContextVar": lambda *_: TASK.get(),
    "ReferenceType": lambda *_: LINK().value,
    "ProxyType": lambda *_: PROXY.value,
    "Local": lambda *_: LOCAL.value,
    "mappingproxy": lambda *_: VIEW["a"],
    "dict_values": lambda *_: sum(VALUES),
    "dict.get": lambda *_: LOOK_UP("a"),
    "array.array": lambda *_: NUMBERS[0],
    "bytearray": lambda *_: BYTES[0],
    "ndarray": lambda *_: float(ARRAY[0]),
    "itertools.cycle": lambda *_: next(CYCLE),
    "reads a generator": lambda *_: next(GENERATOR),
    "SimpleQueue": lambda *_: QUEUE.qsize(),
    "Event": lambda *_: EVENT.is_set(),
    "StringIO": lambda *_: STREAM.write("a"),
    "Logger": lambda *_: LOG.info("a") or 1,
    "a list whose": lambda *_: DEEP[0][0][0][0][0][0][0][0],
    "a Tagged whose": lambda *_: TAGGED.value,
    "lru_cache": lambda *_: remembered().value,
    "time.time": lambda *_: time.time(),
    "return time.time()": lambda *_: CLOCK.now,
    "uses time": lambda *_: float(CLOCK),
    "Stamped": lambda *_: Stamped().when,
    "getpid": lambda *_: CLOCK.anything,
    "metaclass": lambda *_: Counted.count,
    "computed": lambda *_: lazy.gain,
    "datetime": lambda *_: datetime.datetime.now().second,
    "Environ": lambda *_: int(os.environ.get("GAIN", 1)),
    "os.getenv": lambda *_: int(os.getenv("GAIN", 1)),
    "pathlib": lambda *_: pathlib.Path("stop").exists(),
    "open": lambda *_: open(__file__).close() or 1,
    "print": lambda *_: print(end="") or 1,
    "warn": lambda *_: warnings.warn("a", stacklevel=1) if GAIN < 0 else 1,
    "sys.argv": lambda *_: len(sys.argv) + sys.getrefcount(BOX),
    "SystemRandom": lambda *_: random.SystemRandom().random(),
    "default_rng": lambda *_: np.random.default_rng().random(),
    "Thread": lambda *_: threading.Thread(target=int).start() or 1,
    "initial_seed": lambda *_: torch.initial_seed() % 7,
    "is_anomaly_enabled": lambda *_: torch.is_anomaly_enabled(),
    "is_initialized": lambda *_: torch.distributed.is_initialized(),
    "uses id": lambda module, hidden: id(hidden) % 7,
    "uses hash": lambda module, hidden: hash(hidden) % 7,
    "uses type": lambda module, hidden: type(hidden) is torch.Tensor,
    "uses vars": lambda module, hidden: len(vars(module)),
    "uses globals": lambda *_: globals()["GAIN"],
    "uses eval": lambda *_: eval("GAIN"),
    "attrgetter": lambda *_: operator.attrgetter("shared")(Box),
    "Parameter": lambda module, hidden: isinstance(hidden, nn.Parameter),
    "__class__": lambda module, hidden: len(hidden.__class__.__name__),
    "__dict__": lambda module, hidden: len(module.__dict__),
    "grad_fn": lambda module, hidden: hidden.grad_fn is None,
    "_version": lambda module, hidden: module.layer.weight._version,
    "fake_mode": lambda module, hidden: hasattr(hidden, "fake_mode"),
    "computed name": lambda *_: getattr(Box, "SHARED".lower()),
    "by a computed": lambda *_: getattr(max("shared"), "LOWER".lower())() == "s",
    "HOLDER.gain": lambda *_: HOLDER.gain.time(),
    "as a value": lambda *_: [settings][0].gain,
    "sets a global": sets_a_global,
    "imports": imports,
    "catches": catches,
    "sets tag": tags_a_class,
    "tags_a_function.tag": tags_a_function,
    "Python attribute, tag": tags_a_weight,
    "counts_in_a_default": counts_in_a_default,
    "class function": stores_a_closure,
    "class generator": stores_a_generator,
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("words", UNCOVERED)
def test_what_cannot_be_watched_is_reported(words):
    assert words in captured(Scaled(UNCOVERED[words])).finding


def test_a_finding_names_its_cause_and_its_line():
    def read(module, hidden):
        return TASK.get()

    line = f"{__file__}, line {read.__code__.co_firstlineno + 1}: return TASK.get()"
    assert captured(Scaled(read)).finding == f"forward reads a ContextVar ({line})"


def raises_with_any_message(module, hidden):
    if hidden.dim() != 2:
        raise ValueError(f"{type(hidden).__name__} at {time.time()}")
    return 1


@torch.no_grad()
def without_gradients(module, hidden):
    with torch.autocast("cpu", enabled=False), doubled(2) as gain:
        return hidden.mean() * gain


@contextlib.contextmanager
def doubled(value):
    yield 2 * value


def keeps_a_result(module, hidden):
    module.last = hidden.detach()
    return 1


COVERED = {
    "numbers": lambda module, h: math.sqrt(h.shape[1]) * np.sqrt(2) * np.pi * GAIN,
    "table": lambda module, h: TABLE["relu"](h) * TABLE["gain"],
    "objects": lambda module, h: BOX.get() * Box.shared * SLOTTED.gain * settings.gain,
    "new objects": lambda module, h: Options().gain * Pair(1, h).second * Box().value,
    "new module": lambda module, h: nn.Softmax(dim=1)(h),
    "enum": lambda module, h: Mode.SUM.value if Mode.SUM is not Mode.MEAN else 2,
    "loops": lambda module, h: sum(h * i for i, _ in enumerate([n for n in range(2) if GAIN])),
    "weights": lambda module, h: next(module.parameters()).sum(),
    "lookup": lambda module, h: getattr(module, "gain", 1.0) + hasattr(module.layer, "bias"),
    "partial": lambda module, h: functools.reduce(operator.add, map(functools.partial(F.elu), [h])),
    "operator": lambda module, h: torch.ops.aten.relu.default(h) + torch.linalg.norm(h),
    "mark": lambda module, h: checkmate_py.mark_checkpoint(h.tanh()),
    "checkpoint": lambda module, h: torch.utils.checkpoint.checkpoint(
        module.layer, h, use_reentrant=False
    ),
    "reentrant": lambda module, h: torch.utils.checkpoint.checkpoint(
        lambda y: y.sin(), h, use_reentrant=True
    ),
    "distribution": lambda module, h: torch.distributions.Normal(h, 1, False).rsample(),
    "error": raises_with_any_message,
    "contexts": without_gradients,
    "effect": keeps_a_result,
}


@pytest.mark.parametrize("name", COVERED)
def test_ordinary_code_is_covered(name):
    made = captured(Scaled(COVERED[name]))
    assert made.finding is None and accepts(made)


class Named(nn.Linear):
    scale = 2.0

    def forward(self, x):
        return super().forward(x) * getattr(self, f"sca{'le'}") * type(self).scale


def quiet_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(32, 32))


MODULES = {
    "stack": lambda: mlp(2, extra=lambda: (nn.Dropout(), nn.BatchNorm1d(32))),
    "function": lambda: Function(lambda body, x: body(x).sin() + x, mlp(1)),
    "computed name": lambda: Named(32, 32),
    "fx": lambda: torch.fx.symbolic_trace(Scaled(COVERED["mark"], layer=mlp(1)).layer),
    "export": lambda: torch.export.export(mlp(1), (rows(8),)).module(),
    "weight norm": quiet_weight_norm,
    "encoder": lambda: nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval(),
    "planned part": lambda: nn.Sequential(checkmate_py.solve(mlp(1), "1GiB")),
    "configs": lambda: Scaled(
        lambda module, _: module.a.gain * module.b.gain * module.c.first,
        a=Options(),
        b=argparse.Namespace(gain=1, more={"names": {"a"}}),
        c=Pair(1, [2]),
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_ordinary_modules_are_covered(name):
    assert captured(MODULES[name]()).finding is None


@pytest.mark.slow
def test_a_hugging_face_model_with_adapters_is_covered():
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=32, **sizes)
    net = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig())
    module = Function(lambda net, x: net(input_ids=x, labels=x, use_cache=False).loss, net)
    first = captured(module, torch.randint(32, (2, 8)))
    second = captured(module, torch.randint(32, (3, 8)), earlier=first.shapes)
    assert first.finding is second.finding is None


class Callable:
    def __call__(self):
        return GAIN * Box.shared * settings.gain * getattr(Box, "bonus", 1) * helper()


def helper(gain=1.0):
    return F.relu(torch.ones(())) * gain


CHANGES = {
    "global": lambda patch: patch.setitem(globals(), "GAIN", 3.0),
    "class attribute": lambda patch: patch.setattr(Box, "shared", 3),
    "new class attribute": lambda patch: patch.setattr(Box, "bonus", 3, raising=False),
    "module attribute": lambda patch: patch.setattr(settings, "gain", 3.0),
    "method": lambda patch: patch.setattr(Callable, "__call__", lambda self: 3),
    "default": lambda patch: patch.setattr(helper, "__defaults__", (3.0,)),
    "reloaded code": lambda patch: patch.setattr(helper, "__code__", (lambda gain: 3).__code__),
    "patched library": lambda patch: patch.setattr(F, "relu", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_name_that_the_watcher_passes_over_is_guarded(change, monkeypatch):
    made = captured(Scaled(lambda module, hidden, ask: ask()), rows(8), ask := Callable().__call__)
    assert "Callable" in made.finding
    made = captured(Scaled(lambda module, hidden: module.ask(), ask=ask.__self__))
    assert made.finding is None and accepts(made)
    CHANGES[change](monkeypatch)
    assert not accepts(made)


def test_an_installed_package_is_looked_into():
    scope = {"__name__": "layers", "GAIN": 2.0, "TABLE": {"a": 1}}
    source = "plain = lambda *_: GAIN\nlisted = lambda *_: TABLE['a']"
    exec(compile(source, "/elsewhere/site-packages/layers.py", "exec"), scope)
    assert "dict" in captured(Scaled(scope["listed"])).finding
    made = captured(Scaled(scope["plain"]))
    assert made.finding is None and accepts(made)
    scope["GAIN"] = 3.0
    assert not accepts(made)


def test_code_that_a_library_finds_by_itself_is_reported(monkeypatch):
    monkeypatch.setattr(F, "gelu", lambda x, approximate: x * GAIN)
    assert "not watched" in captured(mlp(1)).finding


def test_a_function_in_an_fx_graph_is_looked_into():
    traced = torch.fx.symbolic_trace(mlp(1))
    with traced.graph.inserting_before(list(traced.graph.nodes)[-1]):
        traced.graph.call_function(UNCOVERED["ContextVar"])
    traced.recompile()
    assert "ContextVar" in captured(traced).finding


def test_an_equal_list_that_is_then_edited_misses_the_guard():
    module = Scaled(lambda module, _: module.gains[0], gains=[1])
    made = captured(module)
    module.gains = [1]
    assert made.finding is None and accepts(made)
    module.gains[0] = 2
    assert not accepts(made)


def test_an_empty_dict_that_is_updated_misses_the_guard():
    module = Scaled(lambda module, _: module.gains.get("first", 1), gains={})
    made = captured(module)
    assert made.finding is None and accepts(made)
    module.gains.update({"first": 2})
    assert not accepts(made)


def test_another_default_device_misses_the_guard():
    made, x = captured(mlp(1)), rows(8)
    with torch.device("meta"):
        assert not accepts(made, x)


def test_attributes_on_an_input_are_reported_whenever_they_arrive():
    made, x = captured(mlp(1)), rows(8)
    x.keep = 1
    assert made.finding is None and not accepts(made, x)
    assert "Python attributes" in captured(mlp(1), x).finding


def test_the_marks_of_torch_compile_are_no_attributes():
    made, marked = captured(mlp(1)), rows(8)
    torch._dynamo.mark_dynamic(marked, 0)
    returned = torch.compile(lambda x: x + 1, backend="aot_eager", dynamic=True)(rows(8))
    for x in marked, returned:
        assert vars(x)
        assert accepts(made, x) and captured(mlp(1), x).finding is None
        x.keep = 1
        assert not accepts(made, x)


def test_attributes_on_a_weight_are_reported_whenever_they_arrive():
    module = Scaled(lambda module, _: getattr(module.layer.weight, "gain", 1))
    made = captured(module)
    assert made.finding is None and accepts(made)
    module.layer.weight.gain = 2
    assert not accepts(made) and "gain" in captured(module).finding


def test_arguments():
    def finding(read, argument, **attributes):
        return captured(Scaled(read, **attributes), rows(8), argument).finding

    keep, options = rows(8), Options()
    assert finding(lambda module, h, given: given.gain, options) is None
    assert finding(lambda module, h, given: given(h), torch.tanh) is None
    assert "keep" in finding(lambda module, h, given: given(h), lambda h: h * keep)
    assert "Box" in finding(lambda module, h, given: given(), Box().get)
    assert "identity" in finding(lambda module, h, given: given is options, options)
    assert "identity" in finding(lambda module, h, given: given is module.last, keep, last=keep)


@pytest.mark.parametrize(
    "read",
    [
        lambda module, h: len(f"{h.shape[0]}"),
        lambda module, h: len(str(h.shape)),
        lambda module, h: len("%s" % h.size(0)),  # noqa: UP031
        lambda module, h: isinstance(h.shape[0], int),
    ],
)
def test_a_size_that_varies_may_not_be_examined(read):
    first = captured(module := Scaled(read))
    assert first.finding is None
    assert "size that varies" in captured(module, rows(12), earlier=first.shapes).finding


def test_a_size_as_a_key_is_fixed():
    first = captured(module := Scaled(lambda module, h: {12: 2.0}.get(h.shape[0], 1.0)))
    second = captured(module, rows(12), earlier=first.shapes)
    assert not second.shapes.match(Invocation.of((rows(9),), {}).geometry)


def test_attention_that_eager_runs_for_inference_is_reported():
    attention = nn.MultiheadAttention(32, 2, batch_first=True).requires_grad_(False)
    module = Function(lambda frozen, head, x: head(frozen(x, x, x)[0]), attention, mlp(1))
    assert captured(module, rows(8)[None]).finding is None
    assert "inference" in captured(module.eval(), rows(8)[None]).finding


def through(backward, note=lambda module: 2.0):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, noted):
            ctx.noted = noted
            return x.clone()

    Custom.backward = staticmethod(backward)
    return Scaled(lambda module, hidden: Custom.apply(hidden, note(module)))


def test_a_custom_backward_may_read_only_what_it_was_handed():
    assert captured(through(lambda ctx, g: (torch.sin(g) * ctx.noted, None))).finding is None
    for module in (
        through(lambda ctx, g: (g * TASK.get(), None)),
        through(lambda ctx, g: (g * GAIN, None)),
        through(lambda ctx, g: (g * Box.shared, None)),
        through(lambda ctx, g: (g * ctx.noted.value, None), lambda module: BOX),
        through(lambda ctx, g: (g * ctx.noted.training, None), lambda module: module),
    ):
        assert captured(module).finding


def test_a_custom_backward_that_was_not_captured_is_reported():
    side = through(lambda ctx, g: (g * TASK.get(), None))
    module = Function(lambda a, b, x: {"loss": a(x).sum(), "other": b(x)}, mlp(1), side)
    assert "not captured" in captured(module).finding


def test_garbage_of_other_code_is_no_finding():
    def on_collection(phase, details):
        time.time()

    gc.callbacks.append(on_collection)
    try:
        assert captured(mlp()).finding is None and gc.isenabled()
    finally:
        gc.callbacks.remove(on_collection)


@pytest.mark.skipif(sys.gettrace() is not None, reason="it needs one of Python's hooks to be free")
def test_a_profiler_goes_on_working():
    with cProfile.Profile() as profiler:
        findings = captured(Scaled(COVERED["numbers"])).finding, captured(Scaled(imports)).finding
        helper()
    assert findings[0] is None and "imports" in findings[1]
    assert {"imports", "helper"} <= {name for _, _, name in pstats.Stats(profiler).stats}


def test_a_debugger_goes_on_working():
    names, before = set(), sys.gettrace()
    sys.settrace(tracer := lambda frame, event, argument: names.add(frame.f_code.co_name))
    try:
        assert "imports" in captured(Scaled(imports)).finding
        assert sys.gettrace() is tracer and sys.getprofile() is None
    finally:
        sys.settrace(before)
    assert "imports" in names
