"""What the other stages of a step hand to the update."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class DueCopies:
    """The copies that must follow their weights in this step.

    A kernel that moves some in its own pass takes them out, and the container moves the rest.
    """

    weights: list[Tensor] = field(default_factory=list)
    copies: dict[int, Tensor] = field(default_factory=dict)
    """Each due copy, by its weight's id."""
    share: float = 0.0
    """How far each moves towards its weight."""

    def __bool__(self) -> bool:
        return bool(self.copies)

    def left(self) -> list[Tensor]:
        return [weight for weight in self.weights if id(weight) in self.copies] if self else []


@dataclass
class StepInputs:
    skip: bool = False
    grad_scale: Tensor | None = None
    """The gradients are to be divided by this."""
    found_inf: Tensor | None = None
    """1 if the step must change nothing. It is used on a GPU, so that the host need not wait."""
    slow: DueCopies = field(default_factory=DueCopies)
    averages: DueCopies = field(default_factory=DueCopies)
    shared: set[int] = field(default_factory=set)
    """The ids of weights that share memory. Their copies must wait until all have been updated."""

    @property
    def has_work(self) -> bool:
        return self.grad_scale is not None or bool(self.slow or self.averages)
