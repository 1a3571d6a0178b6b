"""What a summary and a plot say of the training state that waits on the host."""

from ..budget import format_bytes
from ..planning.hosted import Hosted
from .offload import unhidden


def in_brief(hosted: Hosted) -> str:
    if not hosted.host_bytes:
        return "no weights, gradients or optimizer state"
    sizes = {
        "optimizer state": hosted.state_bytes,
        "gradients": hosted.gradient_bytes,
        "frozen weights": hosted.frozen_bytes,
    }
    kinds = ", ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.items() if size)
    steps = "one step" if hosted.steps == 1 else f"{hosted.steps} steps"
    return (
        f"{kinds}\nan update of {steps} copies {format_bytes(hosted.fetched_bytes)} in and"
        f" {format_bytes(hosted.stored_bytes)} out\nnot hidden: {unhidden(hosted.unhidden_ns)}"
    )


def budget(hosted: Hosted) -> str:
    rest = format_bytes(hosted.device_bytes - hosted.step_bytes)
    return (
        f"{format_bytes(hosted.device_bytes)} for everything on the device, less {rest}\nfor all"
        f" that stays there and for headroom, is {format_bytes(hosted.step_bytes)}"
    )
