"""The peak of a training step, found by running it on fake tensors and counting their storages."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..costs.kernel import Kernel
from ..costs.measure import Measurement, measure
from ..costs.memory import block_bytes
from ..ir import Layout, leaves, map_leaves, tensors_in
from ..ir.sizes import layout_of
from ..tracing.dry_run import DryRun, Example, new_tensors
from ..tracing.tensors import dense_tensors
from ..tracing.tree import loss_of

# Fake tensors hide two small allocations on the host: the tensor that wraps a Python number, with
# its cast, and the random state that each region keeps.
_NUMBER_BYTES = 16


class PeakCounter:
    """Counts what a step allocates. Each storage is known by its index in `sizes`."""

    def __init__(self) -> None:
        self.dry_run = DryRun(self._observe)
        self.sizes: list[int] = []
        self.held_bytes = self.peak_bytes = 0
        self._slack_bytes = 0
        self._indices: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )

    def run(self, module: nn.Module, example: Example, forward: Callable[..., Any]) -> int:
        """The peak of `forward`, which uses the weights of `module`, and of its backward."""
        with self.dry_run.of(module, example) as (args, _):
            result = forward(*args)
            outputs = [tensor for tensor in _differentiated(result) if tensor.requires_grad]
            trained = [x for x in self.dry_run.stand_ins if x.requires_grad]
            if outputs and trained:
                with _torch.autocast_off():
                    gradients = [torch.ones_like(output) for output in outputs]
                    torch.autograd.backward(outputs, gradients, inputs=trained)
        return self.peak_bytes + self._slack_bytes

    def index(self, tensor: Tensor) -> int | None:
        """None for a storage that is older than the step."""
        return self._indices.get(tensor.untyped_storage())

    def on_operator(self, kernel: Kernel, result: Any, in_use_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, in_use_bytes)

    def on_free(self, index: int) -> None:
        self.held_bytes -= self.sizes[index]

    def _observe(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return result
        kernel = Kernel.of(op, args, kwargs)
        workspace_bytes = 0
        if not self.dry_run.abstract and any(tensors_in(result)):
            measured = measure(kernel)
            workspace_bytes = measured.workspace_bytes
            result = _as_measured(result, new_tensors(args, kwargs, result), measured)
        for tensor in new_tensors(args, kwargs, result):
            storage = tensor.untyped_storage()
            self._indices[storage] = len(self.sizes)
            weakref.finalize(storage, self.on_free, len(self.sizes))
            self.sizes.append(block_bytes(storage.nbytes(), tensor.device))
            self.held_bytes += self.sizes[-1]
        if torch.Tag.pointwise in op.tags:
            numbers = sum(isinstance(leaf, (int, float, complex)) for leaf in leaves(args))
            self._slack_bytes += _NUMBER_BYTES * numbers
        self.on_operator(kernel, result, self.held_bytes + workspace_bytes)
        return result


def random_state_bytes(regions: int) -> int:
    """One state for each region, and the present one during a rerun."""
    return (regions + 1) * torch.get_rng_state().nbytes if regions else 0


def _differentiated(result: Any) -> list[Tensor]:
    """The `loss` if the result has one, and otherwise every output."""
    loss = loss_of(result)
    return [loss] if isinstance(loss, Tensor) else dense_tensors(result)


def _as_measured(result: Any, made: list[Tensor], measured: Measurement) -> Any:
    """Fake results can be wrong, as for BatchNorm's statistics under autocast, or an LSTM."""
    corrected: dict[int, Layout] = {}
    for path, tensor in tensors_in(result):
        if path in measured.outputs and any(tensor is each for each in made):
            real, fake = measured.outputs[path][0], layout_of(tensor)
            if real.dtype != fake.dtype or not real.same_order(fake):
                corrected[id(tensor)] = real

    def correct(leaf: Any) -> Any:
        if (real := corrected.get(id(leaf))) is None:
            return leaf
        return torch.empty_strided(real.shape, real.stride, dtype=real.dtype, device=real.device)

    return map_leaves(correct, result) if corrected else result
