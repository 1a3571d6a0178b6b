"""Name a model and its inputs on the command line."""

import argparse
import importlib
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..errors import InputError

_INPUT = re.compile(r"(\d{1,12}(?:x\d{1,12})*)(?::([a-z]+\d*))?(?::(\d{1,18}))?", re.ASCII)
_INPUT_HELP = (
    "SHAPE[:DTYPE[:HIGH]], such as 8x3x224x224, or 8x512:int64:50257 for integers below HIGH"
)
_MAX_INPUT_BYTES = 2**36


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="torchvision:NAME, or MODULE:FUNCTION for a function that returns the model"
    )
    parser.add_argument(
        "--input",
        action="append",
        required=True,
        metavar="SHAPE",
        help=f"{_INPUT_HELP}; once for each argument of forward",
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:N or meta")


def load_model(args: argparse.Namespace) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    device = _device(args.device)
    inputs = tuple(make_input(text, device) for text in args.input)
    build = _builder(args.model)
    with torch.device(device):
        model = build()
    if not isinstance(model, nn.Module):
        raise InputError(f"{args.model} gave a {type(model).__name__}, not a torch.nn.Module")
    return model.to(device), inputs


def make_input(text: str, device: torch.device) -> torch.Tensor:
    match = _INPUT.fullmatch(text.strip().lower().replace("×", "x"))
    if match is None:
        raise InputError(f"cannot read the input {text!r}: write {_INPUT_HELP}")
    shape = [int(size) for size in match[1].split("x")]
    dtype = torch.int64 if match[2] == "int" else getattr(torch, match[2] or "float32", None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"the input {text!r} has an unknown dtype: write {_INPUT_HELP}")
    if 0 in shape or math.prod(shape) * dtype.itemsize > _MAX_INPUT_BYTES:
        raise InputError(f"the input {text!r} must hold between one element and 64 GiB")
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, device=device)
    high = int(match[3] or 2)
    if not 0 < high <= (2 if dtype is torch.bool else torch.iinfo(dtype).max + 1):
        raise InputError(f"the input {text!r} has a HIGH that {dtype} cannot reach")
    return torch.randint(high, shape, dtype=dtype, device=device)


def _device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|meta|cuda(:\d{1,2})?", name):
        raise InputError(f"unknown device {name!r}: choose cpu, cuda, cuda:N or meta")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"this machine has no device {name}: use --device cpu, or meta")
    return device


def _builder(name: str) -> Callable[[], Any]:
    home, _, attribute = name.partition(":")
    if not home or not attribute or home.startswith("."):
        raise InputError(
            f"cannot read the model {name!r}: write torchvision:NAME or MODULE:FUNCTION"
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(home)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {home!r} for the model {name!r}: {error}") from None
    if home == "torchvision":
        if attribute not in module.models.list_models():
            raise InputError(f"torchvision has no model {attribute!r}: see its list_models()")
        return lambda: module.models.get_model(attribute)
    found = getattr(module, attribute, None)
    if not callable(found):
        raise InputError(f"{home!r} has no function {attribute!r} that returns a model")
    return (lambda: found) if isinstance(found, nn.Module) else found
