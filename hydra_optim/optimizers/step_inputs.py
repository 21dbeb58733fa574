"""What the other stages of a step hand to the update."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class StepInputs:
    skip: bool = False
    grad_scale: Tensor | None = None
    """The gradients are to be divided by this."""
    found_inf: Tensor | None = None
    """1 if the step must change nothing; for a GPU, which the host does not wait for."""

    # By weight, the copies that must follow it in this step. A kernel that moves them in its own
    # pass takes them out, and the container moves those that are left.
    slow: dict[Tensor, Tensor] = field(default_factory=dict)
    alpha: float = 0.0
    averages: dict[Tensor, Tensor] = field(default_factory=dict)
    average_weight: float = 0.0

    @property
    def has_work(self) -> bool:
        return self.grad_scale is not None or bool(self.slow or self.averages)
