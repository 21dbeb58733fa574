"""A clock steps a scheduler along with its optimizer, and keeps its schedule as long as the run.

There is one class for each way in which a module can step its optimizer. `clock_for` picks it.
"""

import abc
import functools
import math
import types
import warnings
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.optim import Optimizer

import hydra_optim
from hydra_optim.config.errors import ConfigError, OptimWarning, warn
from hydra_optim.integrations.lightning import progress
from hydra_optim.integrations.lightning.progress import Position
from hydra_optim.integrations.run import Run, advice_for_a_trainer, config_of, holds
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.groups import is_template_step
from hydra_optim.schedules.lr_scheduler import Scheduler


class Length(NamedTuple):
    """The arguments of `Scheduler.set_length`."""

    total_steps: int | None
    steps_per_epoch: float | None = None
    epochs_done: float | None = None
    changes_ahead: tuple[tuple[int, int], ...] = ()


_LONG_RUN = Length(10**9, 10**3)
"""Stands in while the run's length is not settled, if the schedule does not fit the estimate."""


class Clock(abc.ABC):
    """`total_steps` is what the user gave to `use_optim`. `name` is the model's, for messages."""

    _how_to_give_length = "Give the trainer max_steps, or use_optim total_steps"
    _why_no_epochs = "the training data has no length"

    def __init__(self, trainer: Trainer, run: Run, total_steps: int | None, name: str) -> None:
        self.trainer, self.run, self.total_steps, self.name = trainer, run, total_steps, name
        self.length = Length(None)
        self._settings: object = None
        self._held_back: list[str] = []
        """Warnings about the estimated length, which wait until the real one is known."""
        self._is_off_pace = False

    @abc.abstractmethod
    def measure(self, position: Position) -> Length:
        """The run's length, by the trainer's present settings."""

    def build_scheduler(self, earlier: "Clock | None") -> None:
        """`earlier` served this model before, in a fit that this one goes on from.

        The length is an estimate: a checkpoint or a tuner may change it before training starts.
        So what depends on it is said by the first `lay_out`.
        """
        same_config = earlier is not None and config_of(earlier.run.cfg) == config_of(self.run.cfg)
        position = progress.position_between_batches(self.trainer)
        self.length = earlier.length if earlier and same_config else self.measure(position)
        build = functools.partial(hydra_optim.build_scheduler, self.run.optimizer, self.run.cfg)
        with self._advice(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OptimWarning)
            try:
                self.run.scheduler = build(*self.length[:2])
            except ConfigError as error:
                if self.length.total_steps is None or not self._fits(_LONG_RUN):
                    raise error from None
                self.run.scheduler, self.length = build(*_LONG_RUN[:2]), _LONG_RUN
        self._held_back = list(self.run.scheduler.group_schedules.warnings())
        for each in caught:
            if str(each.message) not in self._held_back:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    def lay_out(self, position: Position, anew: bool) -> None:
        """Unless `anew`, only if a setting has changed, such as the length of a reloaded loader."""
        settings = self._read_settings(position)
        if (settings == self._settings and not anew) or not self._follows_the_run():
            return
        length = self.measure(position)
        with self._advice():
            self.run.scheduler.set_length(*length)
        for message in self.run.scheduler.group_schedules.warnings():
            if message in self._held_back:  # the scheduler has given any other just now
                warn(message)
        self.length, self._settings, self._held_back = length, settings, []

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
        if self.total_steps or total is None or self._is_off_pace or not self._follows_the_run():
            return
        missed, evidence = self._steps_missed(total, epoch_is_over) or (0, "")
        # A few steps more or less, such as those left out for a bad loss, do no harm.
        self._is_off_pace = abs(missed) > max(1, 0.05 * total)
        if self._is_off_pace and not self._fits(self.length._replace(total_steps=None)):
            self._warn_once(
                f"The schedule{self._of_model} is laid out for {total} steps, but its optimizer "
                f"{evidence}. Give use_optim total_steps, the number of steps that this optimizer "
                "takes in the whole run."
            )

    def _steps_missed(self, total: int, epoch_is_over: bool) -> tuple[float, str] | None:
        """How many steps are missing so far, and the words for a warning. None if too early."""
        return None

    def _follows_the_run(self) -> bool:
        """`fast_dev_run` stands for a longer run, so its few steps prove nothing of a schedule."""
        return self._is_listed() and not vars(self.trainer)["fast_dev_run"]

    def _is_listed(self) -> bool:
        """Whether Lightning has our scheduler. StochasticWeightAveraging replaces it."""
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
        """Warn now, and keep the optimizer from warning of the same fault later."""
        loop_of(self.run.optimizer).checks.schedule.warn_once(message)

    def _fits(self, length: Length) -> bool:
        return self.run.schedule_fits(*length[:2])

    def _advice(self) -> AbstractContextManager[None]:
        return advice_for_a_trainer(self._how_to_give_length, self._why_no_epochs)


class OwnClock(Clock):
    """With `schedule.own_clock`, the module steps the scheduler when it likes."""

    _how_to_give_length = "Give use_optim total_steps, the number of the scheduler's steps"
    _why_no_epochs = "with own_clock, durations count the scheduler's steps"

    def measure(self, position: Position) -> Length:
        return Length(self.total_steps)


class AutomaticClock(Clock):
    """There is one optimizer, so all the steps that Lightning counts are its own."""

    _was_stepped = False
    _left_out = 0
    """How often the module's own `optimizer_step` took no step."""

    def measure(self, position: Position) -> Length:
        trainer, done = self.trainer, self.trainer.global_step
        limits = [trainer.max_steps] if trainer.max_steps > 0 else []
        if (batches := progress.batches_per_epoch(trainer)) is None:
            return Length(self.total_steps or min(limits, default=None))
        per_epoch = max(1, progress.steps_in(trainer, position.epoch, batches))
        # A load may find the epoch beyond its new end. Lightning then gives it one more batch.
        in_epoch = min(
            position.batch // progress.accumulation(trainer, position.epoch), per_epoch - 1
        )
        if (epochs := position.epochs_left(trainer)) is not None:
            left = sum(progress.steps_in(trainer, epoch, batches) for epoch in epochs)
            limits.append(max(1, done + max(0, left - in_epoch)))
        epochs_done = position.epoch + in_epoch / per_epoch
        changes, step, epoch = [], done - in_epoch, position.epoch
        for later in progress.accumulation_changes(trainer, position):
            step, epoch = step + (later - epoch) * per_epoch, later
            changes.append((step, epoch))
            per_epoch = max(1, progress.steps_in(trainer, epoch, batches))
        total = self.total_steps or min(limits, default=None)
        return Length(total, per_epoch, epochs_done, tuple(changes))

    def catch_up(self) -> None:
        self._advance(self.trainer.global_step - self.run.scheduler.last_epoch)

    def step_begins(self, optimizer: Optimizer) -> None:
        self._was_stepped = True

    def _notice_left_out(self) -> None:
        was_stepped = self._was_stepped or loop_of(self.run.optimizer).link.rested
        done = self.run.scheduler.last_epoch
        self._left_out += self.trainer.global_step > done and not was_stepped
        self._was_stepped = False
        # A few, such as those left out for a bad loss, do no harm.
        if self._left_out > 10 + (done - self._left_out) / 20:
            self._warn_once(
                f"optimizer_step has left out {self._left_out} steps, and the schedule has counted "
                "them. To count only those that are taken, give use_optim total_steps, their "
                "number in the whole run."
            )

    def lightning_steps(self) -> None:
        # It also asks after a batch that was skipped to end the epoch, and a tuner counts anew.
        if self._is_in_tuner():
            self._advance(1)
        else:
            self._notice_left_out()
            self.catch_up()

    def _steps_missed(self, total: int, epoch_is_over: bool) -> tuple[float, str] | None:
        """A module may end each epoch early, or take several batches from the loader at once."""
        trainer = self.trainer
        if not epoch_is_over or trainer.should_stop:
            return None
        next_epoch = Position(progress.epochs_counted(trainer), 0)
        at_most = self.measure(next_epoch).total_steps or total
        return max(0, total - at_most), f"will take {at_most} at most, since an epoch was short"


class ManualClock(Clock):
    """The module steps its optimizers when it likes. The length assumes once a batch for each."""

    def __init__(self, trainer: Trainer, run: Run, total_steps: int | None, name: str) -> None:
        super().__init__(trainer, run, total_steps, name)
        self._unfinished = 0
        """Steps that Lightning began and we did not see, such as those that loss scaling skips."""
        self._measured_pace: float | None = None
        self._batches: int | None = None

    def build_scheduler(self, earlier: Clock | None) -> None:
        super().build_scheduler(earlier)
        scheduler, optimizer = self.run.scheduler, self.run.optimizer
        done = earlier.run.scheduler.last_epoch if earlier else self.even_share_of_steps()
        for _ in range(done):
            scheduler.step()
        # The module may step the scheduler too, as Lightning's manual tells it to.
        vars(scheduler)["step"] = functools.partial(_take_only_metrics, scheduler)
        if not isinstance(self.trainer.strategy, DeepSpeedStrategy):  # it steps piece by piece
            self._follow(optimizer)

    def _follow(self, optimizer: Optimizer) -> None:
        """Around its step, so that all hooks see the lr that was used."""
        own_step = optimizer.step

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            counts = not is_template_step(optimizer)
            loss = own_step(*args, **kwargs)
            if counts:
                self._unfinished = 0
                self._advance(1)
            return loss

        vars(optimizer)["step"] = types.MethodType(step, optimizer)

    def even_share_of_steps(self) -> int:
        return self.trainer.global_step // max(1, len(self.trainer.optimizers))

    def take_over_steps(self) -> None:
        """After a load of a checkpoint that was written without the adapter."""
        self._advance(self.even_share_of_steps() - self.run.scheduler.last_epoch)

    def keep_own_share(self) -> None:
        """After a load of a scheduler that has counted the steps of all optimizers."""
        scheduler, share = self.run.scheduler, self.even_share_of_steps()
        if (saved := scheduler.last_epoch) != self.trainer.global_step:
            return
        metrics = [(min(step, share), metric) for step, metric in scheduler.state_dict()["metrics"]]
        scheduler.load_state_dict({"last_epoch": share, "metrics": metrics})
        loop_of(self.run.optimizer).checks.jumps.allow_all()
        if scheduler.group_schedules.counts_steps():
            warn(
                f"The checkpoint's schedule has counted the steps of all optimizers, and so ran "
                f"too fast. It goes back from step {saved} to step {share}, so the lr jumps. "
                "For a run without this jump, start again."
            )

    def step_begins(self, optimizer: Optimizer) -> None:
        self._unfinished += holds(optimizer, self.run.optimizer)

    def catch_up(self) -> None:
        steps, self._unfinished = self._unfinished, 0
        self._advance(steps)

    def _batches_in_run(self, position: Position) -> int | None:
        batches = progress.batches_per_epoch(self.trainer)
        if batches is None or (epochs := position.epochs_left(self.trainer)) is None:
            return None
        left = len(epochs) * batches - min(position.batch, batches - 1)
        return max(1, progress.batches_done(self.trainer) + max(0, left))

    def measure(self, position: Position) -> Length:
        trainer = self.trainer
        self._batches = self._batches_in_run(position)
        limits = [self._batches] if self._batches else []
        if trainer.max_steps > 0:  # which counts the steps of all optimizers
            limits.append(math.ceil(trainer.max_steps / max(1, len(trainer.optimizers))))
        total = self.total_steps or min(limits, default=None)
        if (batches := progress.batches_per_epoch(trainer)) is None:
            return Length(total)
        per_epoch = batches * self._pace(position)
        epochs_done = position.epoch + min(position.batch, batches - 1) / batches
        is_even = not epochs_done or _is_near(self._done, epochs_done * per_epoch)
        return Length(total, per_epoch, None if is_even or not self._done else epochs_done)

    @property
    def _done(self) -> int:
        scheduler = getattr(self.run, "scheduler", None)
        return scheduler.last_epoch if scheduler else 0

    def _pace(self, position: Position) -> float:
        """Steps for each batch: as the length implies, until the steps that were taken differ."""
        in_run, batches = self._batches_in_run(position), progress.batches_done(self.trainer)
        implied = self.total_steps / in_run if self.total_steps and in_run else 1.0
        pace = self._measured_pace or implied
        if batches and self._done and not _is_near(self._done, batches * pace):
            self._measured_pace = pace = self._done / batches
        return pace

    def _read_settings(self, position: Position) -> object:
        return super()._read_settings(position), round(self._pace(position), 6)

    def _steps_missed(self, total: int, epoch_is_over: bool) -> tuple[float, str] | None:
        trainer, done = self.trainer, self._done
        batches = progress.batches_done(trainer)
        share = max(batches / (self._batches or math.inf), trainer.global_step / trainer.max_steps)
        share = min(share, 1)  # the last batch may go past max_steps
        if not share or not (epoch_is_over or batches >= 100 or done >= total / 2):
            return None
        evidence = f"has taken {done} in {batches} batches, and at that pace will take "
        return share * total - done, f"{evidence}{round(done / share)}"


def clock_for(trainer: Trainer, run: Run, total_steps: int | None, name: str) -> Clock:
    schedule = config_of(run.cfg).schedule  # a mapping names one of torch's schedulers
    if schedule.get("own_clock") if isinstance(schedule, dict) else schedule and schedule.own_clock:
        return OwnClock(trainer, run, total_steps, name)
    module = trainer.lightning_module
    # With its own optimizer_step, a module decides when to step, as in manual optimization.
    decides = type(module).optimizer_step is not LightningModule.optimizer_step
    counts_own = decides and total_steps and not isinstance(trainer.strategy, DeepSpeedStrategy)
    automatic = module.automatic_optimization and not counts_own
    return (AutomaticClock if automatic else ManualClock)(trainer, run, total_steps, name)


def _is_near(steps: int, expected: float) -> bool:
    return abs(steps - expected) <= max(1, 0.02 * steps)


def _take_only_metrics(scheduler: Scheduler, metric: float | torch.Tensor | None = None) -> None:
    if metric is not None:
        Scheduler.step(scheduler, metric)
