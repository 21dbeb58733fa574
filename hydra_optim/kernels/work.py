"""What a set of kernels is handed, and what it must do with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hydra_optim.kernels.rounding import Rounding


@dataclass(frozen=True)
class Extras:
    """What happens in the same pass as an update.

    Args:
        divisor: A scalar that the gradients are divided by as they are read. They are not changed.
        skip: A scalar. Unless it is 0, nothing is changed, not even `slow` or `averages`.
        slow: Lookahead's slow weights, on a step that syncs. They move `alpha` of the way to the
            new weights, which then take their value.
        averages: These move `average_weight` of the way to the weights as they are finally stored.
        rounding: For all that is stored in bf16 or fp16. None rounds to the nearest.
        masters: fp32 copies of bf16 or fp16 weights. The update, `slow` and `averages` then work on
            these, and each weight is stored as its master rounded to the nearest. A weight that
            was not its master rounded has been changed from outside, and replaces the master first.
    """

    divisor: Tensor | None = None
    skip: Tensor | None = None
    slow: Sequence[Tensor] = ()
    alpha: float = 0.0
    averages: Sequence[Tensor] = ()
    average_weight: float = 0.0
    rounding: Rounding | None = None
    masters: Sequence[Tensor] = ()


class Column(IntEnum):
    """A list of tensors, with one for each parameter. Its number is also its stream of noise."""

    PARAM = 0
    MOMENT = 1
    SQUARE = 2
    MAX_SQUARE = 3
    GRAD = 4
    SLOW = 5
    AVERAGE = 6
    MASTER = 7


class Pass(Enum):
    """One walk over the tensors.

    Each names its function in `reference`, `csrc/passes.c` and `triton_passes`. An elementwise
    algorithm goes on with the columns of its state, and then with one that it can do without.
    """

    NORM = "norm"
    MAX_NORM = "max_norm"
    LAMB_MOMENTS = "lamb_moments"
    LAMB_WEIGHTS = "lamb_weights"
    NOVOGRAD = "novograd"
    FINISH = "finish"
    ADAM = "adam", (Column.MOMENT, Column.SQUARE), Column.MAX_SQUARE
    SGD = "sgd", (), Column.MOMENT
    LION = "lion", (Column.MOMENT,)

    def __init__(
        self, function: str, state: tuple[Column, ...] | None = None, optional: Column | None = None
    ) -> None:
        self.function, self.state, self.optional = function, state, optional

    @cached_property
    def norm_count(self) -> int:
        """How many norms it gives for each tensor."""
        return {Pass.NORM: 1, Pass.MAX_NORM: 1, Pass.LAMB_MOMENTS: 2}.get(self, 0)


class Formula(NamedTuple):
    """The numbers in an update that all rows share. Each pass reads those that it needs."""

    sign: float = 1.0
    """-1 to maximize."""
    beta1: float = 0.0
    grad_weight: float = 1.0
    """The gradient's weight in the first moment."""
    beta2: float = 0.0
    eps: float = 0.0
    bias_correction: bool = False
    nesterov: bool = False
    normalize_first: bool = False
    """NovoGrad's norm divides the gradient, not the moment."""

    @property
    def log_betas(self) -> tuple[float, float]:
        """Each moment is corrected by `-expm1(step * this)`, which is exact also near beta 1."""
        first, second = (
            math.log(beta) if beta and self.bias_correction else -math.inf
            for beta in (self.beta1, self.beta2)
        )
        return first, second


@dataclass(frozen=True)
class Work:
    """The arguments of one step. A row is one parameter's tensor from each column."""

    columns: dict[Column, Sequence[Tensor]]
    formula: Formula
    rates: NDArray[np.float64]
    """For each row its lr, the weight decay that is added to the gradient, and the weight decay
    that bypasses the moments. So one pass serves all the groups of a layer decay."""
    steps: Tensor | None
    extras: Extras

    @property
    def params(self) -> Sequence[Tensor]:
        return self.columns[Column.PARAM]

    @cached_property
    def counters(self) -> NDArray[np.int32]:
        """For stochastic rounding, the counter of each row's first element."""
        assert self.extras.rounding is not None
        return self.extras.rounding.counters()

    def select(self, rows: Sequence[int], index: Tensor) -> "Work":
        """The work of only these rows. `index` lists the same rows on the device."""
        columns: dict[Column, Sequence[Tensor]] = {
            column: [tensors[row] for row in rows] for column, tensors in self.columns.items()
        }
        if rounding := self.extras.rounding:
            offsets = [rounding.offsets[row] for row in rows] if rounding.offsets else ()
            rounding = Rounding([rounding.keys[row] for row in rows], rounding.step, offsets)
        steps = None if self.steps is None else self.steps[index]
        extras = replace(self.extras, rounding=rounding)
        return Work(columns, self.formula, self.rates[list(rows)], steps, extras)

    def mark_changed(self, kind: Pass) -> None:
        """Tell autograd that a pass wrote to the weights, as an in-place operator would."""
        if not kind.norm_count and (kind != Pass.FINISH or Column.SLOW in self.columns):
            torch.autograd.graph.increment_version(self.params)


class Kernels(Protocol):
    """A set of kernels, made for one `Work`."""

    def run(self, kind: Pass, factors: Tensor | None = None) -> Tensor:
        """Make a pass, with a factor for each row if it takes one.

        Returns:
            Norms, in the shape `(kind.norm_count, rows)`.
        """


def on_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move a few numbers, and do not wait for a GPU to take them."""
    return tensor.to(device, dtype, non_blocking=device.type == "cuda")
