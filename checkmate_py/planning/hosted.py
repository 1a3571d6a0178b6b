"""What a plan and its report know of the training state that waits on the host."""

from dataclasses import dataclass

from ..budget import format_bytes


@dataclass(frozen=True)
class Hosted:
    """One choice of what waits there.

    Attributes:
        device_bytes: All that training may take of the device.
        step_bytes: What that leaves for a step.
        state_bytes, gradient_bytes, frozen_bytes: What waits.
        fetched_bytes, stored_bytes: The traffic of one update, which has so many `steps`.
        unhidden_ns: How long compute is predicted to wait for that.
        most_step_bytes: What a step would have if all waited that can.
    """

    device_bytes: int
    step_bytes: int
    state_bytes: int
    gradient_bytes: int
    frozen_bytes: int
    fetched_bytes: int
    stored_bytes: int
    steps: int
    unhidden_ns: int
    most_step_bytes: int

    @property
    def remark(self) -> str:
        """For an error that speaks of the step's budget, which the user never gave."""
        return (
            f"That budget is what the step has of {format_bytes(self.device_bytes)} for everything"
            " on the device, so raise this total by as much."
        )

    @property
    def host_bytes(self) -> int:
        return self.state_bytes + self.gradient_bytes + self.frozen_bytes
