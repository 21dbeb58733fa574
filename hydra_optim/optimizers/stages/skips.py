"""Counts the skipped steps, warns of them, and stops a run that only skips."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import warn
from hydra_optim.optimizers.groups import SCHEDULED_STEP, Notes

_TAKEN = -1.0
"""What a GPU reports in place of the norm, for a step that it has taken."""
_LAG = 8
"""Steps after which every rank has surely heard from its GPU."""
_FIRST_WARNINGS = 10
_ADVICE = "Check the data, or resume from an earlier checkpoint with a lower lr."
_ADVICE_ON_SPIKES = "If the rise is expected, raise or unset grad_clip.skip_above_sigma."


class Count(NamedTuple):
    total: int = 0
    in_a_row: int = 0
    """The length of the run of skips that ends at `last_skip`."""
    last_skip: int = 0

    def with_skip(self, step: int) -> "Count":
        if step == self.last_skip:  # ZeRO steps piece by piece
            return self
        in_a_row = self.in_a_row + 1 if step == self.last_skip + 1 else 1
        return Count(self.total + 1, in_a_row, step)


class _Report(NamedTuple):
    step: int
    norm: Tensor
    """The norm of a skipped step, or `_TAKEN`. It is on the host, and valid after `arrival`."""
    arrival: torch.cuda.Event


class Skips:
    def __init__(self, count: Count | None = None, step: int = 0) -> None:
        self.step = self._present = step
        """The number of the last step that was taken or skipped. A refused one does not count."""
        self._count, self._streaks = count or Count(), 0
        self._reports: deque[_Report] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Skips, (self.count(), self.step)  # an event cannot be copied

    def begin_step(self) -> None:
        self._present = self.step + 1

    def end_step(self) -> None:
        self.step = self._present

    def count(self) -> Count:
        """The skips so far. This waits for a GPU, so a step on a GPU must not call it."""
        count = self._count
        for report in self._reports:
            if not report.arrival.query():
                report.arrival.synchronize()
            count = count if report.norm.item() == _TAKEN else count.with_skip(report.step)
        return count

    def saved(self) -> Notes:
        return {"step": self.step, **self.count()._asdict()}

    @classmethod
    def loaded(cls, saved: Notes | None, optimizer: Optimizer) -> "Skips":
        if saved is None:
            return cls(step=_steps_taken(optimizer))
        return cls(Count(*map(saved.__getitem__, Count._fields)), saved["step"])

    def add(self, norm: float, max_skips: int | None) -> None:
        """The present step is skipped.

        Raises:
            FloatingPointError: If that makes `max_skips` in a row.
        """
        self._count = self.count()
        self._reports.clear()
        self.end_step()
        self._skipped(self.step, norm, max_skips)

    def add_from_device(self, is_taken: Tensor, norm: Tensor, max_skips: int | None) -> None:
        """Ask the GPU for the present step's outcome, and act on those that have arrived."""
        outcome = norm.masked_fill(is_taken, _TAKEN).to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(norm.device).record_event()
        self._reports.append(_Report(self._present, outcome, arrival))
        # All ranks must raise in the same step, however soon each one hears.
        newest = self._present - (_LAG if max_skips and _has_peers() else 1)
        while self._reports[0].step <= newest and self._reports[0].arrival.query():
            report = self._reports.popleft()
            if (skipped_norm := report.norm.item()) != _TAKEN:
                self._skipped(report.step, skipped_norm, max_skips)

    def _skipped(self, step: int, norm: float, max_skips: int | None) -> None:
        before, self._count = self._count, self._count.with_skip(step)
        if self._count == before:
            return
        total, in_a_row = self._count.total, self._count.in_a_row
        is_spike = math.isfinite(norm)
        cause = f"{norm:.3g}, far above those of the steps before" if is_spike else "not finite"
        streak = (
            f"{in_a_row} optimizer steps in a row were skipped, up to step {step}. The gradient "
            f"norm is {cause}."
        )
        advice = _ADVICE_ON_SPIKES if is_spike else _ADVICE
        if max_skips and in_a_row >= max_skips:
            raise FloatingPointError(f"grad_clip.max_skips={max_skips}: {streak} {advice}")
        if _is_power_of_ten(in_a_row):
            stop = "" if max_skips else " To stop such a run, set grad_clip.max_skips."
            warn(f"{streak} The model is not training. {advice}{stop}")
        elif in_a_row == 1:
            self._streaks += 1
            if self._streaks <= _FIRST_WARNINGS or _is_power_of_ten(self._streaks):
                warn(
                    f"The gradient norm is {cause}, so an optimizer step was skipped: step {step}. "
                    f"optimizer.skipped_steps is now {total}."
                )


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_power_of_ten(number: int) -> bool:
    return number >= 10 and str(number).rstrip("0") == "1"


def _steps_taken(optimizer: Optimizer) -> int:
    """An estimate of the steps taken, for a state that has no count of ours."""
    group = optimizer.param_groups[0]
    entries = (optimizer.state.get(weight, {}) for weight in group["params"][:1])
    counts = (group.get(SCHEDULED_STEP), *(each.get("step") for each in (group, *entries)))
    return next((int(count) for count in counts if count is not None), 0)
