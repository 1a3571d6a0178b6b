"""Follow the modules that a block calls off the tape. They need not be the measured ones."""

from torch import Tensor, nn

from .. import _torch
from .conditions import Conditions, moves_statistics

_BUFFERS = _torch.MODULE_REGISTRIES[1]


class Roll:
    """Make it just before the call, with the modules that its profile has.

    Attributes:
        new_weights: The weights and buffers of the other modules that it has called.
    """

    def __init__(self, conditions: Conditions, expected: list[nn.Module]) -> None:
        self._conditions, self._has_first_calls = conditions, False
        self._buffers: list[Tensor] = []
        self._versions: list[int] = []
        self.new_weights: list[Tensor] = []
        self._add(expected)

    def _add(self, modules: list[nn.Module]) -> list[Tensor]:
        self._conditions.add(modules)
        holders = [each for each in modules if vars(each)[_BUFFERS] and not moves_statistics(each)]
        buffers = [each for module in holders for each in module.buffers(recurse=False)]
        with _torch.function_modes_off():
            self._versions += _torch.versions(buffers)
        self._buffers += buffers
        return buffers

    def before_module(self, module: nn.Module) -> None:
        if module not in self._conditions:
            self.new_weights += [*self._add([module]), *module.parameters(recurse=False)]
            is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
            self._has_first_calls |= is_lazy or _torch.has_fsdp_hooks(module)

    def may_rerun(self) -> bool:
        """Whether a second run would do what the first did, and leave the same behind."""
        return not self._has_first_calls and _torch.versions(self._buffers) == self._versions
