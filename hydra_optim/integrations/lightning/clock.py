"""Keeps a scheduler in step with its own optimizer, and as long as the run."""

import abc
import functools
import warnings
from contextlib import AbstractContextManager
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch.optim import Optimizer

import hydra_optim
from hydra_optim.config.errors import ConfigError, OptimWarning, warn
from hydra_optim.integrations.lightning import progress
from hydra_optim.integrations.lightning.progress import Position
from hydra_optim.integrations.run import Run, config_of, holds, own_advice
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.schedules.lr_scheduler import Scheduler


class Length(NamedTuple):
    """The arguments of `Scheduler.set_length`."""

    total_steps: int | None
    steps_per_epoch: float | None = None
    epochs_done: float | None = None
    changes_ahead: tuple[tuple[int, int], ...] = ()


_ROOMY = Length(10**9, 10**3)
"""Stands in while the run's length is not settled, if the schedule does not fit the estimate."""


class Clock(abc.ABC):
    def __init__(self, trainer: Trainer, run: Run, total_steps: int | None, name: str) -> None:
        self.trainer, self.run, self.total_steps, self.name = trainer, run, total_steps, name
        self.length = Length(None)
        self._settings: object = None
        self._first_doubts: list[str] = []
        self._has_doubted = False

    @abc.abstractmethod
    def measure(self, position: Position) -> Length:
        """The run as it is now."""

    def build_scheduler(self, earlier: "Clock | None") -> None:
        """`earlier` served this model before, in a fit that this one goes on from.

        The length is an estimate: a checkpoint or a tuner may change it before training starts.
        So what depends on it is said by the first `lay_out`.
        """
        same_config = earlier is not None and config_of(earlier.run.cfg) == config_of(self.run.cfg)
        position = progress.position_between_batches(self.trainer)
        self.length = earlier.length if earlier and same_config else self.measure(position)
        build = functools.partial(hydra_optim.build_scheduler, self.run.optimizer, self.run.cfg)
        with self._own_advice(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OptimWarning)
            try:
                self.run.scheduler = build(*self.length[:2])
            except ConfigError as error:
                if self.length.total_steps is None or not self._fits(_ROOMY):
                    raise error from None
                self.run.scheduler, self.length = build(*_ROOMY[:2]), _ROOMY
        self._first_doubts = list(self.run.scheduler.group_schedules.warnings())
        for each in caught:
            if str(each.message) not in self._first_doubts:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    def lay_out(self, position: Position, anew: bool) -> None:
        """Unless `anew`, only if a setting has changed, such as the length of a reloaded loader."""
        settings = self._read_settings(position)
        if (settings == self._settings and not anew) or not self._follows_the_run():
            return
        length = self.measure(position)
        with self._own_advice():
            self.run.scheduler.set_length(*length)
        for doubt in self.run.scheduler.group_schedules.warnings():
            if doubt in self._first_doubts:  # the scheduler has given any other just now
                warn(doubt)
        self.length, self._settings, self._first_doubts = length, settings, []

    def _read_settings(self, position: Position) -> object:
        trainer = self.trainer
        limits = self.total_steps, trainer.max_steps, progress.max_epochs(trainer)
        return limits, trainer.num_training_batches, progress.accumulation(trainer, position.epoch)

    def catch_up(self) -> None:  # noqa: B027
        """Step the scheduler for each step of the optimizer that it has not had."""

    def lightning_steps(self) -> None:  # noqa: B027
        """In automatic optimization, Lightning asks for the scheduler's step."""

    def step_begins(self, optimizer: Optimizer) -> None:  # noqa: B027
        """Lightning is about to step this optimizer, which may be another's."""

    def check_pace(self, epoch_is_over: bool = False) -> None:
        """Warn if the optimizer does not step as often as the length assumes."""
        total = self.length.total_steps
        if self.total_steps or total is None or self._has_doubted or not self._follows_the_run():
            return
        missed, evidence = self._steps_missed(total, epoch_is_over) or (0, "")
        # A few steps more or less, such as those left out for a bad loss, do no harm.
        self._has_doubted = abs(missed) > max(1, 0.05 * total)
        if self._has_doubted and not self._fits(self.length._replace(total_steps=None)):
            self._warn_once(
                f"The schedule{self._of_model} is laid out for {total} steps, but its optimizer "
                f"{evidence}. Give use_optim total_steps, the number of steps that this optimizer "
                "takes in the whole run."
            )

    def _steps_missed(self, total: int, epoch_is_over: bool) -> tuple[float, str] | None:
        """How many so far, and the words for it. None if it is too early to tell."""
        return None

    def _follows_the_run(self) -> bool:
        """`fast_dev_run` stands for a longer run, so its few steps prove nothing of a schedule."""
        return self._is_listed() and not vars(self.trainer)["fast_dev_run"]

    def _is_listed(self) -> bool:
        """Not if a callback, such as StochasticWeightAveraging, has put its own in place."""
        configs = self.trainer.lr_scheduler_configs
        return any(config.scheduler is self.run.scheduler for config in configs)

    def _is_in_tuner(self) -> bool:
        """The batch size finder runs the loop with no callbacks, and then undoes its steps."""
        return not vars(self.trainer)["callbacks"]

    def _advance(self, steps: int) -> None:
        if self._is_listed():
            for _ in range(steps):
                if self._is_in_tuner():  # its trials may outlast the run, so they stay in place
                    self.run.scheduler.last_epoch -= 1
                Scheduler.step(self.run.scheduler)
        elif steps > 0 and self._is_forgotten():
            self._warn_once(
                f"configure_optimizers does not return the scheduler{self._of_model}, so it is "
                "neither stepped nor saved. Return the schedulers of "
                "super().configure_optimizers() with its optimizers."
            )

    def _is_forgotten(self) -> bool:
        optimizer = self.run.optimizer
        others = (config.scheduler.optimizer for config in self.trainer.lr_scheduler_configs)
        has_another = hasattr(optimizer.step, "_wrapped_by_lr_sched") or any(
            holds(other, optimizer) for other in others
        )
        swa = progress.callbacks_of(self.trainer, StochasticWeightAveraging)  # it takes ours out
        return not (has_another or swa or self.run.scheduler.last_epoch)

    @property
    def _of_model(self) -> str:
        return f" of {self.name}" if self.name else ""

    def _warn_once(self, message: str) -> None:
        """In place of what the optimizer would say later, of the same fault."""
        loop_of(self.run.optimizer).checks.schedule.warn_once(message)

    def _fits(self, length: Length) -> bool:
        return self.run.schedule_fits(*length[:2])

    _how_to_give_length = "Give the trainer max_steps, or use_optim total_steps"
    _why_no_epochs = "the training data has no length"

    def _own_advice(self) -> AbstractContextManager[None]:
        return own_advice(self._how_to_give_length, self._why_no_epochs)
